"""Routing tokens to experts and back."""

from collections.abc import Sequence
from typing import Annotated

import torch
from torch import Tensor

from .contract import FLOATS, expect, forbidden, mode, op, poison, require, unemulated, within
from .quantization import quantize


def _best(scores: Tensor, count: int) -> Tensor:
    """Unlike topk, this gives a tie to the lower index, as the page's reference code does."""
    return scores.argsort(dim=-1, descending=True, stable=True)[:, :count]


@op("torch_npu-npu_moe_gating_top_k.md")
def npu_moe_gating_top_k(
    x: Tensor,
    k: int,
    *,
    bias: Tensor | None = None,
    input_ids: Tensor | None = None,
    tid2eid: Tensor | None = None,
    k_group: int = 1,
    group_count: int = 1,
    group_select_mode: int = 0,
    renorm: int = 0,
    norm_type: int = 0,
    out_flag: bool = False,
    routed_scaling_factor: float = 1.0,
    eps: float = 1e-20,
) -> tuple[Tensor, Tensor, Tensor]:
    unemulated(input_ids=input_ids, tid2eid=tid2eid)
    mode("group_select_mode", group_select_mode, (0, 1))
    mode("renorm", renorm, (0, 1))  # the page allows only 0; vllm-ascend's router passes 1
    mode("norm_type", norm_type, (0, 1))
    tokens, experts = expect("x", x, FLOATS, (None, range(1, 2049)), strided=True).shape
    if bias is not None:
        expect("bias", bias, x.dtype, (experts,), strided=True)
    require(1 <= k_group <= group_count, "k_group must be 1 to group_count")
    size, rest = divmod(experts, group_count)
    require(rest == 0 and size > 2, "group_count must divide the experts into groups of more than 2")
    require(-(-size // 32) * 32 * group_count <= 2048, "the groups, each padded to 32, must hold at most 2048 experts")
    require(1 <= k <= size * k_group, "k must be 1 to the number of experts in the chosen groups")
    if x.is_meta:
        return poison(x, (tokens, k)), poison(x, (tokens, k), torch.int32), poison(x, x.shape, torch.float32)

    scores = x.float().sigmoid() if norm_type == 1 else x.float().softmax(-1)
    merit = scores if bias is None else scores + bias
    if group_count > 1:
        grouped = merit.unflatten(1, (group_count, size))
        chosen = _best(grouped.topk(1 + group_select_mode).values.sum(-1), k_group)
        shut = torch.ones(tokens, group_count, dtype=torch.bool).scatter_(1, chosen, False)
        merit = grouped.masked_fill(shut[..., None], -torch.inf).flatten(1)
    ids = _best(merit, k)
    weights = scores.gather(1, ids)
    if norm_type == 1 or renorm:
        weights /= weights.sum(1, keepdim=True) + eps
    weights = (weights * routed_scaling_factor).to(x.dtype)
    return weights, ids.int(), scores if out_flag else poison(scores, x.shape)


@op("torch_npu-npu_moe_init_routing_v2.md")
def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    *,
    scale: Tensor | None = None,
    offset: Tensor | None = None,
    active_num: int = -1,
    expert_capacity: int = -1,
    expert_num: int = -1,
    drop_pad_mode: int = 0,
    expert_tokens_num_type: int = 0,
    expert_tokens_num_flag: bool = False,
    quant_mode: int = -1,
    active_expert_range: Annotated[Sequence[int], "int[2]"] = (),
    row_idx_type: int = 0,
    x_dtype: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Returns the rows sorted by expert, each choice's row (-1 if inactive), the rows per expert, and row scales."""
    mode("drop_pad_mode", drop_pad_mode, (0,), (1,))
    mode("expert_tokens_num_type", expert_tokens_num_type, (0, 1), (2,))
    mode("quant_mode", quant_mode, (-1, 1), (0,))
    mode("row_idx_type", row_idx_type, (0,), (1,))
    forbidden(offset=offset)
    unemulated(x_dtype=x_dtype, scale=scale if quant_mode == 1 else None)
    expect("x", x, FLOATS if quant_mode == 1 else (*FLOATS, torch.int8), (None, None), strided=True)
    expect("expert_idx", expert_idx, torch.int32, (len(x), None), strided=True)
    if scale is not None:
        expect("scale", scale, torch.float32, (len(x),), strided=True)
    choices = expert_idx.numel()
    require(active_num >= -1, "active_num must be at least -1")
    unemulated(dropping_rows_by_active_num=0 < active_num < choices or None)
    first, last = active_expert_range or (0, expert_num)
    require(0 <= first < last <= expert_num <= 10240, "active_expert_range must lie within expert_num, at most 10240")

    rows = poison(x, (choices, x.shape[1]), torch.int8 if quant_mode == 1 else x.dtype)
    row_of = poison(x, [choices], torch.int32)
    counts = poison(x, [last - first], torch.int64)
    row_scales = poison(x, [choices], torch.float32)
    if x.is_meta:
        return rows, row_of, counts, row_scales

    experts = expert_idx.flatten()
    within("expert_idx", experts, -1, expert_num - 1)
    active = ((experts >= first) & (experts < last)).nonzero()[:, 0]
    order = active[experts[active].argsort(stable=True)]
    tokens = order // expert_idx.shape[1]
    if quant_mode == 1:
        x, scale = quantize(x)
    torch.index_select(x, 0, tokens, out=rows[: len(order)])
    row_of.fill_(-1)[order] = torch.arange(len(order), dtype=torch.int32)
    if scale is not None:
        row_scales[: len(order)] = scale[tokens]
    if expert_tokens_num_flag:
        counts = torch.bincount(experts[active] - first, minlength=last - first)
        counts = counts.cumsum(0) if expert_tokens_num_type == 0 else counts
    return rows, row_of, counts, row_scales


@op("its docstring in torch_npu/_op_plugin_docs.py")
def npu_moe_token_unpermute(
    permuted_tokens: Tensor,
    sorted_indices: Tensor,
    probs: Tensor | None = None,
    padded_mode: bool = False,
    restore_shape: Sequence[int] | None = None,
) -> Tensor:
    """The docstring forbids repeated indices. vllm-ascend repeats one, with weight 0, for every inactive choice.

    That is safe even if the row is undefined: CANN's kernel (moe_token_unpermute.h) skips a row whose weight is 0.
    """
    mode("padded_mode", padded_mode, (False,))
    choices, width = expect("permuted_tokens", permuted_tokens, FLOATS, (None, None), strided=True).shape
    expect("sorted_indices", sorted_indices, torch.int32, (choices,), strided=True)
    if probs is None:
        probs = permuted_tokens.new_ones(choices, 1)
    tokens, top_k = expect("probs", probs, FLOATS, (None, range(1, 513)), strided=True).shape
    require(tokens * top_k == choices, "probs must have one weight for each row")
    if permuted_tokens.is_meta:
        return poison(permuted_tokens, (tokens, width))
    within("sorted_indices", sorted_indices, 0, choices - 1)
    total = torch.zeros(tokens, width, dtype=torch.float32)
    for rows, weights in zip(sorted_indices.reshape(tokens, top_k).T, probs.float().T, strict=True):
        picked = permuted_tokens.index_select(0, rows).index_fill_(0, (weights == 0).nonzero()[:, 0], 0)
        total.addcmul_(picked, weights[:, None])
    return total.to(permuted_tokens.dtype)
