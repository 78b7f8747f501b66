"""RMS norm, alone and after a residual add."""

import torch
from torch import Tensor

from .contract import FLOATS, expect, op, poison, require


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The normalised rows and the factor that normalised them, both in float32."""
    x = x.float()
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def _norm_outputs(x: Tensor, gamma: Tensor) -> tuple[Tensor, Tensor]:
    return poison(x, x.shape), poison(x, [*x.shape[: -gamma.dim()], *[1] * gamma.dim()], torch.float32)


def check_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor) -> None:
    expect("x1", x1, FLOATS, strided=True)
    expect("x2", x2, x1.dtype, x1.shape, strided=True)
    expect("gamma", gamma, x1.dtype, x1.shape[-gamma.dim() :], strided=True)
    require(x1.numel() > 0, "x1 must not be empty")


@op("torch_npu-npu_rms_norm.md")
def npu_rms_norm(input: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor]:
    expect("input", input, FLOATS, strided=True)
    require(2 <= input.dim() <= 8, "input must have 2 to 8 dimensions")
    expect("gamma", gamma, (input.dtype, torch.float32), input.shape[-gamma.dim() :], strided=True)
    if input.is_meta:
        return _norm_outputs(input, gamma)
    y, rstd = rms_norm(input.contiguous(), gamma, epsilon)
    return y.to(input.dtype), rstd


@op("torch_npu-npu_add_rms_norm.md")
def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float = 1e-6) -> tuple[Tensor, Tensor, Tensor]:
    return _add_rms_norm(x1, x2, gamma, None, epsilon)


@op("vllm-ascend's ascendc/add_rms_norm_bias", "_C_ascend::npu_add_rms_norm_bias")
def npu_add_rms_norm_bias(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None = None, epsilon: float = 1e-6
) -> tuple[Tensor, Tensor, Tensor]:
    return _add_rms_norm(x1, x2, gamma, beta, epsilon)


def _add_rms_norm(
    x1: Tensor, x2: Tensor, gamma: Tensor, beta: Tensor | None, epsilon: float
) -> tuple[Tensor, Tensor, Tensor]:
    check_add_rms_norm(x1, x2, gamma)
    if beta is not None:
        expect("beta", beta, gamma.dtype, gamma.shape, strided=True)
    if x1.is_meta:
        return *_norm_outputs(x1, gamma), poison(x1, x1.shape)
    total = (x1.float() + x2).contiguous()
    y, rstd = rms_norm(total, gamma, epsilon)
    return (y if beta is None else y + beta).to(x1.dtype), rstd, total.to(x1.dtype)
