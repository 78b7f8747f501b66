import pytest
import torch

from tests.emulator.ops.calls import bf16, close, fp16, limits, nz, randn, refuses, rms, run, strided


def test_rms_norm():
    x, gamma = randn(3, 5, 48), randn(48)
    y, rstd = run("npu_rms_norm", strided(x), gamma, 0.1)
    close(y, rms(x, gamma, 0.1))
    close(x * rstd * gamma, y)


def test_bfloat16_is_rounded_once():
    x1, x2, gamma = randn(9, 64, dtype=bf16), randn(9, 64, dtype=bf16), randn(64, dtype=bf16)
    exact = run("npu_add_rms_norm", x1.float(), x2.float(), gamma.float())[0]
    assert torch.equal(run("npu_add_rms_norm", x1, x2, gamma)[0], exact.to(bf16))


@pytest.mark.parametrize("name", ["npu_add_rms_norm", "_C_ascend::npu_add_rms_norm_bias"])
def test_add_rms_norm(name):
    x1, x2, gamma = randn(5, 48), randn(5, 48), randn(48)
    bias = {"beta": randn(48)} if "bias" in name else {}
    y, _, total = run(name, x1, x2, gamma, epsilon=0.1, **bias)
    close(y, rms(x1 + x2, gamma, 0.1) + bias.get("beta", 0))
    close(total, x1 + x2)


@limits(
    ({"input": torch.Tensor.double}, "input must be"),
    ({"input": lambda x: x[0]}, "2 to 8 dimensions"),
    ({"input": nz}, "format ND"),
    ({"gamma": lambda gamma: gamma.to(fp16)}, "gamma must be"),
    ({"gamma": lambda gamma: gamma[:8]}, "gamma must have shape"),
)
def test_rms_norm_limits(changes, message):
    refuses("npu_rms_norm", {"input": randn(2, 16, dtype=bf16), "gamma": randn(16)}, changes, message)


@limits(
    ({"gamma": torch.Tensor.float}, "gamma must be"),
    ({"x2": torch.Tensor.float}, "x2 must be"),
    ({"x2": lambda x: x[:1]}, "x2 must have shape"),
    ({"x1": lambda x: x[:0], "x2": lambda x: x[:0]}, "empty"),
)
def test_add_rms_norm_limits(changes, message):
    x = randn(2, 16, dtype=bf16)
    refuses("npu_add_rms_norm", {"x1": x, "x2": x, "gamma": x[0]}, changes, message)
