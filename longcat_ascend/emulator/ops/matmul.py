"""Batched, grouped and int8 matrix products."""

from collections.abc import Iterator, Sequence

import torch
from torch import Tensor

from .contract import BFLOAT16, FLOATS, as_dtype, expect, forbidden, mode, op, poison, require, unemulated

_AXIS = range(1, 65536)
_EXACT_DEPTH = 1024  # float32 holds a sum of this many int8 products exactly


def product(x: Tensor, weight: Tensor, row_scale: Tensor | None = None, column_scale: Tensor | None = None) -> Tensor:
    """x @ weight in float32; for int8 operands in exact int32, unless there is a scale to apply."""
    if x.dtype != torch.int8:
        return x.float() @ weight.float()
    total = x.new_zeros((*x.shape[:-1], weight.shape[1]), dtype=torch.int32)
    for left, right in zip(x.split(_EXACT_DEPTH, -1), weight.split(_EXACT_DEPTH), strict=True):
        total += (left.float() @ right.float()).int()
    if column_scale is not None:
        total = total * column_scale.float()
    return total if row_scale is None else total * row_scale.reshape(-1, 1)


def groups(group_list: Tensor, cumulative: bool, rows: int) -> Iterator[tuple[int, slice]]:
    """Each group that has rows, and its rows.

    The page wants the groups to cover every row. vllm-ascend's expert-parallel path leaves some over, undefined.
    """
    start = 0
    for group, end in enumerate((group_list if cumulative else group_list.cumsum(0)).tolist()):
        require(start <= end <= rows, f"the groups must have no negative size, and at most {rows} rows in all")
        if end > start:
            yield group, slice(start, end)
        start = end


def _single(name: str, tensors: Sequence[Tensor] | None) -> Tensor | None:
    if tensors and len(tensors) > 1:
        raise NotImplementedError(f"more than one tensor in {name} is not emulated")
    return tensors[0] if tensors else None


@op("torch_npu-npu_transpose_batchmatmul.md")
def npu_transpose_batchmatmul(
    input: Tensor,
    weight: Tensor,
    *,
    bias: Tensor | None = None,
    scale: Tensor | None = None,
    perm_x1: Sequence[int] | None = None,
    perm_x2: Sequence[int] | None = None,
    perm_y: Sequence[int] | None = None,
    batch_split_factor: int | None = 1,
) -> Tensor:
    forbidden(bias=bias)
    unemulated(scale=scale, batch_split_factor=None if batch_split_factor == 1 else batch_split_factor)
    order = tuple(perm_x1 or (0, 1, 2))
    mode("perm_x1", order, ((0, 1, 2), (1, 0, 2)))
    mode("perm_x2", tuple(perm_x2 or (0, 1, 2)), ((0, 1, 2),))
    mode("perm_y", tuple(perm_y or (1, 0, 2)), ((1, 0, 2),))
    aligned = range(16, 65536, 16)
    batch, rows, depth = expect("input", input, FLOATS, (None, None, aligned), strided=True).permute(order).shape
    # The page says ND; vllm-ascend passes NZ when weight_nz_mode is 2.
    expect("weight", weight, input.dtype, (batch, depth, aligned), strided=True, layout=None)
    require((batch * depth if order[0] else batch) in _AXIS, "the batch (times K, if transposed) must be below 65536")
    out = poison(input, (rows, batch, weight.shape[2]))
    return out if input.is_meta else out.copy_(product(input.permute(order), weight).transpose(0, 1))


@op("torch_npu-npu_quant_matmul.md")
def npu_quant_matmul(
    x1: Tensor,
    x2: Tensor,
    scale: Tensor,
    *,
    offset: Tensor | None = None,
    pertoken_scale: Tensor | None = None,
    bias: Tensor | None = None,
    output_dtype: int | None = None,
    x1_dtype: int | None = None,
    x2_dtype: int | None = None,
    pertoken_scale_dtype: int | None = None,
    scale_dtype: int | None = None,
    group_sizes: Sequence[int] | None = None,
    y_scale: Tensor | None = None,
) -> Tensor:
    """An int32 output needs a scale but does not apply it: vllm-ascend applies it afterwards (shared_experts.py)."""
    dtype = as_dtype(output_dtype, torch.int8)
    mode("output_dtype", dtype, (*FLOATS, torch.int32), (torch.int8,))
    forbidden(offset=offset)
    unemulated(bias=bias, x1_dtype=x1_dtype, x2_dtype=x2_dtype, group_sizes=group_sizes, y_scale=y_scale)
    unemulated(pertoken_scale_dtype=pertoken_scale_dtype, scale_dtype=scale_dtype)
    unemulated(a_batch_axis=max(x1.dim(), x2.dim()) > 2 or None)
    rows, depth = expect("x1", x1, torch.int8, (range(1, 2**31), _AXIS), strided=True).shape
    width = expect("x2", x2, torch.int8, (depth, _AXIS), strided=True, layout=None).shape[1]
    expect("scale", scale, torch.float32 if dtype == torch.float16 else BFLOAT16, ((1, width),), strided=True)
    if dtype == torch.int32:
        forbidden(pertoken_scale=pertoken_scale)
    elif pertoken_scale is not None:
        expect("pertoken_scale", pertoken_scale, torch.float32, (rows,), strided=True)
    if x1.is_meta:
        return poison(x1, (rows, width), dtype)
    return product(x1, x2, pertoken_scale, None if dtype == torch.int32 else scale).to(dtype)


@op("torch_npu-npu_grouped_matmul.md")
def npu_grouped_matmul(
    x: Sequence[Tensor],
    weight: Sequence[Tensor],
    *,
    bias: Sequence[Tensor] | None = None,
    scale: Sequence[Tensor] | None = None,
    offset: Sequence[Tensor] | None = None,
    antiquant_scale: Sequence[Tensor] | None = None,
    antiquant_offset: Sequence[Tensor] | None = None,
    per_token_scale: Sequence[Tensor] | None = None,
    group_list: Tensor | None = None,
    activation_input: Sequence[Tensor] | None = None,
    activation_quant_scale: Sequence[Tensor] | None = None,
    activation_quant_offset: Sequence[Tensor] | None = None,
    split_item: int | None = 0,
    group_type: int | None = None,
    group_list_type: int | None = 0,
    act_type: int | None = 0,
    tuning_config: Sequence[int] | None = None,
    output_dtype: int | None = None,
    x_dtype: int | None = None,
    weight_dtype: int | None = None,
    scale_dtype: int | None = None,
    per_token_scale_dtype: int | None = None,
) -> list[Tensor]:
    mode("split_item", split_item, (2, 3), (0, 1))
    mode("group_type", group_type, (0,), (-1, 2))
    group_list_type = group_list_type or 0  # op-plugin reads None as the default
    mode("group_list_type", group_list_type, (0, 1), (2,))
    mode("act_type", act_type, (0,), (1, 2, 4, 5))
    unemulated(bias=bias, antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
    unemulated(x_dtype=x_dtype, weight_dtype=weight_dtype)
    unemulated(scale_dtype=scale_dtype, per_token_scale_dtype=per_token_scale_dtype)
    forbidden(offset=offset, activation_input=activation_input)
    forbidden(activation_quant_scale=activation_quant_scale, activation_quant_offset=activation_quant_offset)
    rows = expect("x", _single("x", x), (*FLOATS, torch.int8), (None, _AXIS), strided=True)
    require(rows.stride(1) == 1, "x must not be transposed")
    shape = (range(1, 1025), rows.shape[1], _AXIS)
    experts = expect("weight", _single("weight", weight), rows.dtype, shape, strided=True, layout=None)
    group_list = expect("group_list", group_list, torch.int64, (len(experts),), strided=True)
    require(group_list_type == 0 or len(group_list) > 1, "a list of counts must be longer than 1")

    dtype = as_dtype(output_dtype, rows.dtype)
    column_scale, row_scale = _single("scale", scale), _single("per_token_scale", per_token_scale)
    if rows.dtype == torch.int8:
        mode("output_dtype", dtype, (*FLOATS, torch.int32), (torch.int8,))
    else:
        mode("output_dtype", dtype, (rows.dtype,))
    if rows.dtype == torch.int8 and dtype != torch.int32:
        wanted = torch.bfloat16 if dtype == torch.bfloat16 else torch.float32
        expect(f"scale, for an output of {dtype},", column_scale, wanted, (len(experts), experts.shape[2]))
        if row_scale is not None:
            expect("per_token_scale", row_scale, torch.float32, (len(rows),))
    else:
        forbidden(scale=column_scale, per_token_scale=row_scale)

    out = poison(rows, (len(rows), experts.shape[2]), dtype)
    if not rows.is_meta:
        for expert, span in groups(group_list, group_list_type == 0, len(rows)):
            out[span] = product(
                rows[span],
                experts[expert],
                None if row_scale is None else row_scale[span],
                None if column_scale is None else column_scale[expert],
            )
    return [out]
