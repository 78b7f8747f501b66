"""Symmetric int8 with one scale per row."""

import torch
from torch import Tensor


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes and a float32 scale for each row. A row of zeros has scale 0; a row with NaN, scale NaN."""
    x = x.float()
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).nan_to_num_().round_().clamp_(-127, 127).to(torch.int8).contiguous(), scale
