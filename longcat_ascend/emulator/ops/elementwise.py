"""Norms, the activation and rotary embeddings."""

import torch
import torch.nn.functional as F
from torch import Tensor

from .contract import FLOATS, ROPE, expect, mode, op, poison, require, unemulated, within


def rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    """The normalised rows and the factor that normalised them, both in float32."""
    x = x.float()
    rstd = (x.square().mean(tuple(range(-gamma.dim(), 0)), keepdim=True) + epsilon).rsqrt()
    return x * rstd * gamma, rstd


def swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.float().chunk(2, dim)
    return F.silu(gate) * up


def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Pairs are neighbours on the way in, and half a head apart on the way out."""
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin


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


@op("vllm-ascend's csrc/moe/add_rms_norm_bias", "_C_ascend::npu_add_rms_norm_bias")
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


@op("torch_npu-npu_swiglu.md")
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """The page lists only A2; vllm-ascend calls it on A3 too."""
    expect("input", input, FLOATS)
    require(input.numel() > 0, "input must not be empty")
    require(input.shape[dim] % 2 == 0, "the size that is split must be even")
    if input.is_meta:
        return poison(input, input.chunk(2, dim)[0].shape)
    return swiglu(input, dim).to(input.dtype)


@op("torch_npu-npu_interleave_rope.md")
def npu_interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    # The page wants x contiguous; vllm-ascend passes a slice of each head (sfa_v1.py, rope_single).
    expect("x", x, FLOATS, (None, None, None, ROPE), strided=True)
    expect("cos", cos, x.dtype, (x.shape[0], 1, (1, x.shape[2]), ROPE))
    expect("sin", sin, x.dtype, cos.shape)
    if x.is_meta:
        return poison(x, x.shape)
    return interleave_rope(x, cos, sin).to(x.dtype).contiguous()


@op("torch_npu-npu_rotary_mul.md")
def npu_rotary_mul(
    input: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str = "half", rotate: Tensor | None = None
) -> Tensor:
    mode("rotary_mode", rotary_mode, ("half", "interleave"))
    unemulated(rotate=rotate)
    require(input.dim() in (3, 4), "input must have 3 or 4 dimensions")
    *outer, width = input.shape
    expect("input", input, FLOATS, (*outer, range(2, 896, 2)), strided=True)
    expect("r1", r1, input.dtype, (*((1, size) for size in outer), width), strided=True)
    expect("r2", r2, input.dtype, r1.shape, strided=True)
    # The layout is not an argument, so the call is legal if any axis can be the sequence.
    require(
        any(_is_sequence_axis(axis, outer, r1, rotary_mode) for axis in range(3 if len(outer) == 3 else 1)),
        "r1 must span the sequence (and nothing else when interleaved), and batch and heads must stay below 1000",
    )
    if input.is_meta:
        return poison(input, input.shape)
    within("r1 and r2", torch.stack([r1, r2]).nan_to_num(), -1, 1)
    x = input.float()
    if rotary_mode == "half":
        first, second = x.chunk(2, -1)
        turned = torch.cat([-second, first], -1)
    else:
        turned = torch.stack([-x[..., 1::2], x[..., 0::2]], -1).flatten(-2)
    return (x * r1 + turned * r2).to(input.dtype).contiguous()


def _is_sequence_axis(axis: int, outer: list[int], cos: Tensor, rotary_mode: str) -> bool:
    others = torch.Size(outer[:axis] + outer[axis + 1 :])
    if cos.shape[axis] != outer[axis]:
        return False
    if rotary_mode == "half":
        return max(others) < 1000
    return others.numel() < 1000 and cos.shape[:-1].numel() == outer[axis]
