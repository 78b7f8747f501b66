"""The SwiGLU activation, alone and fused with the int8 steps on either side of it."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from longcat_ascend.emulator.formats import FRACTAL_NZ

from .contract import FLOATS, as_dtype, expect, forbidden, mode, op, poison, require, unemulated
from .matmul import groups, product
from .quantization import quantize, quantized_outputs


def _swiglu(x: Tensor, dim: int = -1) -> Tensor:
    gate, up = x.float().chunk(2, dim)
    return F.silu(gate) * up


@op("torch_npu-npu_swiglu.md")
def npu_swiglu(input: Tensor, dim: int = -1) -> Tensor:
    """The page lists only A2; vllm-ascend calls it on A3 too."""
    expect("input", input, FLOATS)
    require(input.numel() > 0, "input must not be empty")
    require(input.shape[dim] % 2 == 0, "the size that is split must be even")
    if input.is_meta:
        return poison(input, input.chunk(2, dim)[0].shape)
    return _swiglu(input, dim).to(input.dtype)


@op("torch_npu-npu_clipped_swiglu.md")
def npu_clipped_swiglu(
    x: Tensor,
    *,
    group_index: Tensor | None = None,
    dim: int = -1,
    alpha: float = 1.702,
    limit: float = 7.0,
    bias: float = 1.0,
    interleaved: bool = True,
) -> Tensor:
    """With `group_index`, a list of counts, only that many rows are computed."""
    unemulated(more_than_two_axes=x.dim() > 2 or None, dim=None if dim in (-1, 1) else dim)
    rows, width = expect("x", x, FLOATS, (None, range(2, 2**31, 2))).shape
    if group_index is not None:
        expect("group_index", group_index, torch.int64, (None,))
    out = poison(x, (rows, width // 2))
    if x.is_meta:
        return out
    used = x[: rows if group_index is None else int(group_index.sum())].float()
    gate, up = (used[:, ::2], used[:, 1::2]) if interleaved else used.chunk(2, 1)
    gate = gate.clamp(max=limit)
    out[: len(used)] = gate * (alpha * gate).sigmoid() * (up.clamp(-limit, limit) + bias)
    return out


@op("torch_npu-npu_dequant_swiglu_quant.md")
def npu_dequant_swiglu_quant(
    x: Tensor,
    *,
    weight_scale: Tensor | None = None,
    activation_scale: Tensor | None = None,
    bias: Tensor | None = None,
    quant_scale: Tensor | None = None,
    quant_offset: Tensor | None = None,
    group_index: Tensor | None = None,
    activate_left: bool = False,
    quant_mode: int = 0,
    dst_type: int | None = None,
    round_mode: int | None = None,
    activate_dim: int | None = None,
    swiglu_mode: int = 0,
    clamp_limit: float = 7.0,
    glu_alpha: float = 1.702,
    glu_bias: float = 1.0,
) -> tuple[Tensor, Tensor]:
    mode("quant_mode", quant_mode, (1,), (0,))
    mode("swiglu_mode", swiglu_mode, (0,), (1, 2))
    mode("dst_type", as_dtype(dst_type, torch.int8), (torch.int8,))
    unemulated(bias=bias, quant_scale=quant_scale, quant_offset=quant_offset)
    unemulated(round_mode=round_mode, activate_dim=activate_dim)
    rows, width = expect("x", x, (torch.int32, *FLOATS), (None, range(2, 2**31, 2)), strided=True).shape
    if group_index is not None:
        expect("group_index", group_index, torch.int64, (None,), strided=True)
        require(width // 2 in range(64, 10497, 64), "with groups, half the width must be a multiple of 64, up to 10496")
    # The page wants both scales 2-D; vllm-ascend passes them flat to its own build of this kernel.
    if x.dtype == torch.int32:
        weight_scale = torch.atleast_2d(expect("weight_scale", weight_scale, torch.float32))
        expect("weight_scale", weight_scale, torch.float32, (1 if group_index is None else len(group_index), width))
        activation_scale = expect("activation_scale", activation_scale, torch.float32)
        require(activation_scale.shape in ((rows,), (rows, 1)), "activation_scale must have one value for each row")
    else:
        forbidden(activation_scale=activation_scale)
        unemulated(weight_scale=weight_scale)
    codes, scales = quantized_outputs(x, (rows, width // 2))
    if x.is_meta:
        return codes, scales
    for group, span in groups(torch.tensor([rows]) if group_index is None else group_index, False, rows):
        values = x[span].float()
        if weight_scale is not None and activation_scale is not None:
            values = values * weight_scale[group] * activation_scale[span].reshape(-1, 1)
        codes[span], scales[span] = quantize(_swiglu(values if activate_left else values.roll(width // 2, 1)))
    return codes, scales


@op("torch_npu-npu_grouped_matmul_swiglu_quant_v2.md")
def npu_grouped_matmul_swiglu_quant_v2(
    x: Tensor,
    weight: Sequence[Tensor],
    weight_scale: Sequence[Tensor],
    x_scale: Tensor,
    group_list: Tensor,
    *,
    smooth_scale: Tensor | None = None,
    weight_assist_matrix: Sequence[Tensor] | None = None,
    bias: Tensor | None = None,
    dequant_mode: int | None = 0,
    dequant_dtype: int | None = 6,
    quant_mode: int | None = 0,
    quant_dtype: int | None = 1,
    group_list_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    weight_scale_dtype: int | None = None,
    x_scale_dtype: int | None = None,
) -> tuple[Tensor, Tensor]:
    mode("dequant_mode", dequant_mode, (0,))
    mode("dequant_dtype", as_dtype(dequant_dtype, torch.float32), (torch.float32,))
    mode("quant_mode", quant_mode, (0,))
    mode("quant_dtype", as_dtype(quant_dtype, torch.int8), (torch.int8,))
    group_list_type = group_list_type or 0
    mode("group_list_type", group_list_type, (0, 1))
    forbidden(smooth_scale=smooth_scale, weight_assist_matrix=weight_assist_matrix, bias=bias, x_dtype=x_dtype)
    forbidden(weight_dtype=weight_dtype, weight_scale_dtype=weight_scale_dtype, x_scale_dtype=x_scale_dtype)
    require(len(weight) == len(weight_scale) == 1, "weight and weight_scale must each hold one tensor")
    # The page gives the weight's shape as whole NZ tiles, of 16 rows by 32 columns.
    rows, depth = expect("x", x, torch.int8, (range(1, 2**31), range(16, 65536, 16)), strided=True).shape
    shape = (range(1, 1025), depth, range(32, 10241, 32))
    experts, _, width = expect("weight", weight[0], torch.int8, shape, layout=FRACTAL_NZ).shape
    expect("weight_scale", weight_scale[0], FLOATS, (experts, width), strided=True)
    expect("x_scale", x_scale, torch.float32, (rows,), strided=True)
    expect("group_list", group_list, torch.int64, (experts,), strided=True)
    codes, scales = quantized_outputs(x, (rows, width // 2))
    if not x.is_meta:
        for expert, span in groups(group_list, group_list_type == 0, rows):
            values = product(x[span], weight[0][expert], x_scale[span], weight_scale[0][expert])
            codes[span], scales[span] = quantize(_swiglu(values))
    return codes, scales


@op("vllm-ascend's w8a8_dynamic.py", "_C_ascend::grouped_matmul_swiglu_quant_weight_nz")
def grouped_matmul_swiglu_quant_weight_nz(
    x: Tensor,
    weight: Tensor,
    weight_scale: Tensor,
    x_scale: Tensor,
    group_list: Tensor,
    *,
    bias: Tensor | None = None,
    offset: Tensor | None = None,
    swiglu_limit: float = 0.0,
) -> tuple[Tensor, Tensor, Tensor]:
    """vllm-ascend's own build of the op above, with a cumulative list. The third output is never written."""
    unemulated(bias=bias, offset=offset, swiglu_limit=swiglu_limit or None)
    codes, scales = npu_grouped_matmul_swiglu_quant_v2(x, [weight], [weight_scale], x_scale, group_list)
    return codes, scales, poison(scales, [])
