import torch

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.maths.rope import angles

CONFIG = LongcatConfig.from_dict(PUBLISHED)


def test_published_angles_ramp_from_pair_8_to_pair_17():
    positions = torch.tensor([0, 1, 8191, 983039])
    pairs = torch.arange(32, dtype=torch.float64)
    ramp = ((pairs - 8) / 9).clamp(0, 1)
    expected = positions[:, None] * 1e6 ** (-pairs / 32) * (1 - ramp + ramp / 120)
    torch.testing.assert_close(angles(CONFIG, positions), expected.float(), rtol=1e-6, atol=0)


def test_angles_stay_float32_on_the_device_of_the_positions():
    torch.set_default_dtype(torch.bfloat16)  # as while vLLM builds a model
    try:
        with torch.device("meta"):
            result = angles(CONFIG, torch.arange(3))
    finally:
        torch.set_default_dtype(torch.float32)
    assert (result.dtype, result.device.type, result.shape) == (torch.float32, "meta", (3, 32))
