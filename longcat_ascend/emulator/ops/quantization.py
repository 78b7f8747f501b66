"""Symmetric int8 with one scale per row."""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from .contract import FLOATS, as_dtype, expect, mode, op, poison, require, unemulated
from .norm import check_add_rms_norm, rms_norm


def quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    """int8 codes and a float32 scale for each row. A row of zeros has scale 0; a row with NaN, scale NaN."""
    x = x.float()
    scale = x.abs().amax(-1) / 127
    return (x / scale[..., None]).nan_to_num_().round_().clamp_(-127, 127).to(torch.int8).contiguous(), scale


def quantized_outputs(like: Tensor, shape: Sequence[int]) -> tuple[Tensor, Tensor]:
    return poison(like, shape, torch.int8), poison(like, shape[:-1], torch.float32)


@op("torch_npu-npu_dynamic_quant.md")
def npu_dynamic_quant(
    input: Tensor,
    *,
    smooth_scales: Tensor | None = None,
    group_index: Tensor | None = None,
    dst_type: int | None = None,
    quant_mode: str = "pertoken",
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    mode("dst_type", as_dtype(dst_type, torch.int8), (torch.int8,), (torch.quint4x2,))
    mode("quant_mode", quant_mode, ("pertoken",))
    mode("dst_type_max", dst_type_max, (0,))
    unemulated(smooth_scales=smooth_scales, group_index=group_index)
    require(expect("input", input, FLOATS, strided=True).dim() > 1, "input must have at least 2 dimensions")
    return quantized_outputs(input, input.shape) if input.is_meta else quantize(input)


@op("torch_npu-npu_dynamic_block_quant.md")
def npu_dynamic_block_quant(
    x: Tensor,
    *,
    min_scale: float = 0.0,
    round_mode: str = "rint",
    dst_type: int = 1,
    row_block_size: int = 1,
    col_block_size: int = 128,
    dst_type_max: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The page inverts the scale. vllm-ascend stores it as the factor that restores the values, so that it is."""
    mode("round_mode", round_mode, ("rint",))
    mode("dst_type", as_dtype(dst_type, torch.int8), (torch.int8,))
    mode("row_block_size", row_block_size, (1,))
    mode("col_block_size", col_block_size, (128,))
    mode("dst_type_max", dst_type_max, (0,))
    require(expect("x", x, FLOATS, strided=True).dim() in (2, 3), "x must have 2 or 3 dimensions")
    unemulated(min_scale=min_scale or None, a_partial_block=x.shape[-1] % col_block_size or None)
    blocks = x.unflatten(-1, (-1, col_block_size))
    codes, scales = quantized_outputs(x, blocks.shape) if x.is_meta else quantize(blocks)
    return codes.flatten(-2), scales


@op("torch_npu-npu_add_rms_norm_dynamic_quant.md")
def npu_add_rms_norm_dynamic_quant(
    x1: Tensor,
    x2: Tensor,
    gamma: Tensor,
    *,
    smooth_scale1: Tensor | None = None,
    smooth_scale2: Tensor | None = None,
    beta: Tensor | None = None,
    epsilon: float = 1e-6,
    output_mask: Annotated[Sequence[bool] | None, "bool[2]?"] = None,
    y_dtype: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns codes, second codes (empty), x1 + x2, scales and second scales (empty)."""
    mode("output_mask", tuple(output_mask or (True, False)), ((True, False),), ((True, True), (False, True)))
    mode("y_dtype", as_dtype(y_dtype, torch.int8), (torch.int8,), (torch.quint4x2,))
    unemulated(smooth_scale1=smooth_scale1, smooth_scale2=smooth_scale2, beta=beta)
    check_add_rms_norm(x1, x2, gamma)
    require(x1.dim() >= 2 and gamma.dim() == 1, "x1 must have at least 2 dimensions, and gamma 1")
    if x1.is_meta:
        total, (codes, scales) = poison(x1, x1.shape), quantized_outputs(x1, x1.shape)
    else:
        total = (x1.float() + x2).contiguous()
        codes, scales = quantize(rms_norm(total, gamma, epsilon)[0])
    return codes, poison(codes, [0]), total.to(x1.dtype), scales, poison(scales, [0])
