import pytest
import torch

from tests.emulator.ops.calls import bf16, close, cos_sin, halves, int32, limits, randn, refuses, rms, rotated, run

NAME = "npu_kv_rmsnorm_rope_cache"
ANGLES = torch.linspace(-3, 3, 96).view(3, 1, 1, 32)


def arguments(dtype=torch.float32):
    cos, sin = cos_sin(ANGLES, dtype)
    caches = {"k_cache": torch.zeros(2, 16, 1, 64, dtype=dtype), "ckv_cache": torch.zeros(2, 16, 1, 512, dtype=dtype)}
    inputs = {"kv": randn(3, 1, 1, 576, dtype=dtype), "gamma": randn(512, dtype=dtype), "cos": cos, "sin": sin}
    return inputs | caches | {"index": torch.tensor([17, -1, 2]), "cache_mode": "PA", "epsilon": 0.1}


def test_rows_go_to_their_slots_and_padding_nowhere():
    call = arguments()
    _, _, rope, latent = run(NAME, **call, is_output_kv=True)
    close(latent, rms(call["kv"][..., :512], call["gamma"], 0.1))
    close(rope, halves(rotated(call["kv"][..., 512:], ANGLES)))
    for cache, rows in ((call["k_cache"], rope), (call["ckv_cache"], latent)):
        expected = torch.zeros_like(cache)
        expected[1, 1], expected[0, 2] = rows[0, 0], rows[2, 0]
        assert torch.equal(cache, expected)


def test_rows_that_were_not_asked_for_are_poison():
    assert all(rows.isnan().all() for rows in run(NAME, **arguments())[2:])


@limits(
    ({"cache_mode": "Norm"}, "not emulated"),
    ({"cache_mode": "PA_BSND"}, "cache_mode must be"),
    ({"k_rope_offset": torch.ones(64)}, "k_rope_offset must be None"),
    ({"gamma": torch.Tensor.float}, "gamma must be"),
    ({"kv": lambda kv: kv[..., :512]}, "kv must have shape"),
    ({"kv": lambda kv: kv[:0]}, "empty"),
    ({"index": torch.Tensor.int}, "index must be"),
    ({"index": torch.tensor([1, 1, 2])}, "twice"),
    ({"index": torch.tensor([1, 32, 2])}, "must lie in [-1, 31]"),
    ({"k_cache": lambda cache: cache[:, :8]}, "k_cache must have shape"),
    ({"ckv_cache": torch.Tensor.float}, "ckv_cache must be"),
)
def test_limits(changes, message):
    refuses(NAME, arguments(bf16), changes, message)


@pytest.mark.parametrize("name", ["npu_scatter_nd_update_", "_C_ascend::npu_scatter_nd_update_sk"])
def test_scatter_skips_negative_indices(name):
    target, updates = torch.zeros(4, 3, 8), randn(3, 8)
    expected = target.clone()
    expected[2, 1], expected[0, 2] = updates[0], updates[2]
    run(name, target, int32([2, 1], [-1, 0], [0, 2]), updates)
    assert torch.equal(target, expected)


@limits(
    ({"input": torch.Tensor.int}, "input must be"),
    ({"indices": torch.flatten}, "indices must be [..."),
    ({"indices": int32([4])}, "must lie in [0, 3]"),
    ({"updates": torch.Tensor.half}, "updates must be"),
    ({"updates": torch.flatten}, "updates must have shape"),
)
def test_scatter_limits(changes, message):
    legal = {"input": randn(4, 8), "indices": int32([1]), "updates": randn(1, 8)}
    refuses("npu_scatter_nd_update_", legal, changes, message)
