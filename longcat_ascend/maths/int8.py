"""Symmetric int8, one scale per output channel. Activations are scaled per token at run time, so no calibration."""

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
