import torch

from tests.emulator.ops.calls import bf16, close, limits, randn, refuses, restores, rms, run, strided


def test_one_scale_for_each_row():
    x = randn(3, 5, 48, dtype=bf16)
    restores(*run("npu_dynamic_quant", strided(x), dst_type=torch.int8), x.double())


def test_zeros_stay_zeros_and_poison_stays_poison():
    codes, scales = run("npu_dynamic_quant", torch.tensor([[0.0, 0.0], [1.0, torch.nan]]))
    restored = codes * scales[:, None]
    assert not restored[0].any()
    assert restored[1].isnan().all()


def test_one_scale_for_each_block():
    x = randn(3, 1, 512)
    codes, scales = run("npu_dynamic_block_quant", x, dst_type=torch.int8)
    restores(codes.view(3, 1, 4, 128), scales, x.view(3, 1, 4, 128))


def test_add_rms_norm_dynamic_quant():
    x1, x2, gamma = randn(5, 48), randn(5, 48), randn(48)
    codes, _, total, scales, _ = run("npu_add_rms_norm_dynamic_quant", x1, x2, gamma, epsilon=0.1)
    restores(codes, scales, rms(x1 + x2, gamma, 0.1))
    close(total, x1 + x2)


@limits(
    ({"input": torch.flatten}, "at least 2 dimensions"),
    ({"input": torch.Tensor.int}, "input must be"),
    ({"dst_type": torch.float8_e4m3fn}, "dst_type must be"),
    ({"dst_type": torch.quint4x2}, "not emulated"),
)
def test_limits(changes, message):
    refuses("npu_dynamic_quant", {"input": randn(2, 8)}, changes, message)


@limits(({"col_block_size": 64}, "col_block_size must be"), ({"x": torch.flatten}, "2 or 3 dimensions"))
def test_block_limits(changes, message):
    refuses("npu_dynamic_block_quant", {"x": randn(2, 128)}, changes, message)


@limits(
    ({"gamma": torch.Tensor.float}, "gamma must be"),
    ({"output_mask": [False, False]}, "output_mask must be"),
    ({"output_mask": [True, True]}, "not emulated"),
)
def test_add_rms_norm_dynamic_quant_limits(changes, message):
    x = randn(2, 16, dtype=bf16)
    refuses("npu_add_rms_norm_dynamic_quant", {"x1": x, "x2": x, "gamma": x[0]}, changes, message)
