"""Rotary position embeddings, for attention's heads and for the indexer's."""

from typing import NamedTuple

import torch
import torch_npu


class Rotation(NamedTuple):
    """[T, lanes] each."""

    cos: torch.Tensor
    sin: torch.Tensor


def rotate(heads: torch.Tensor, rope: Rotation) -> torch.Tensor:
    """[T, heads, 64], in the lane order that the prolog uses too."""
    cos, sin = (part[:, None, None] for part in rope)
    return torch_npu.npu_interleave_rope(heads.contiguous()[:, :, None], cos, sin)[:, :, 0]


def rotate_pairs(heads: torch.Tensor, rope: Rotation) -> torch.Tensor:
    """[T, heads, lanes], with neighbours turning together. CANN's older tiling takes only four dimensions."""
    cos, sin = (part[None, :, None] for part in rope)
    return torch_npu.npu_rotary_mul(heads[None], cos, sin, "interleave")[0]


def rotate_pairs_plainly(heads: torch.Tensor, rope: Rotation) -> torch.Tensor:
    x = heads.float()
    turned = torch.stack([-x[..., 1::2], x[..., 0::2]], dim=-1).flatten(-2)
    return (x * rope.cos[:, None] + turned * rope.sin[:, None]).to(heads.dtype)
