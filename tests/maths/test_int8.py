import pytest
import torch

from longcat_ascend.maths.int8 import quantize_rows


@pytest.mark.parametrize("seed", range(5))
def test_every_weight_is_within_half_a_step_at_any_magnitude(seed):
    magnitudes = torch.tensor([0, *(10.0**power for power in range(-30, 31, 3))])[:, None]
    weight = torch.randn(len(magnitudes), 300, generator=torch.Generator().manual_seed(seed)) * magnitudes
    integers, scale = quantize_rows(weight)
    assert ((integers * scale - weight).abs() <= 0.501 * scale).all()
    assert (integers[1:].abs().amax(dim=1) >= 126).all()
    assert torch.equal(scale.bfloat16().float(), scale)
    assert (scale > 0).all()
