"""Rotary position embeddings."""

import torch
from torch import Tensor

from .contract import FLOATS, ROPE, expect, mode, op, poison, require, unemulated, within


def interleave_rope(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Pairs are neighbours on the way in, and half a head apart on the way out."""
    even, odd = x[..., 0::2].float(), x[..., 1::2].float()
    return torch.cat([even, odd], -1) * cos + torch.cat([-odd, even], -1) * sin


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
    # The page allows 3; ops-transformer's rope_interleaved_tiling.cpp of November 2025 does not.
    require(input.dim() == 4 or rotary_mode == "half", "input must have 4 dimensions when interleaved")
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
