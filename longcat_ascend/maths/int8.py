"""Symmetric int8, with one scale for each row: a weight's output channel, or a token's activations."""

import torch
from torch import Tensor

_LARGEST = 127


def quantize_rows(weight: Tensor) -> tuple[Tensor, Tensor]:
    """int8 [out, in] and float32 [out, 1], whose product is nearest to `weight`."""
    weight = weight.float()
    # vllm-ascend's own layers hold scales in bfloat16, so choose ones that lose nothing there.
    scale = (weight.abs().amax(dim=1, keepdim=True) / _LARGEST).bfloat16().float()
    scale[scale == 0] = 1
    return (weight / scale).round_().clamp_(-_LARGEST, _LARGEST).to(torch.int8), scale


def through_int8(x: Tensor, width: int | None = None) -> Tensor:
    """What is left of `x` when each row, or each run of `width` lanes, is rounded to int8."""
    codes, scales = quantize_rows(x.reshape(-1, width or x.shape[-1]))
    return (codes * scales).view(x.shape).to(x.dtype)
