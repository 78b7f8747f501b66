"""Sparse attention in MLA's absorbed form, where the cached latent is both key and value.

As in the A2 and A3 kernel, a query that may see n keys reads only its first n indices, stops at a negative one, and
counts a duplicate twice. A query that sees no key gives zeros.
Only vllm-ascend's builds return the softmax's maximum and sum from a paged cache.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from .cache import PACKED_ROW, TILE, unpack_rows
from .contract import (
    FLOATS,
    HEAD_COUNTS,
    LATENT,
    PAGE_SIZES,
    ROPE,
    UNBOUNDED,
    expect,
    forbidden,
    mode,
    op,
    poison,
    require,
)
from .paging import Batch, Request

_GATHER_COST = 24  # fetching a key costs about as much as attending to it with this many heads
_MASKED_SCORE = -2e38  # the kernel's SOFTMAX_MIN_NUM
_INT8_MODES = {
    "key_quant_mode": 2,
    "value_quant_mode": 2,
    "attention_mode": 2,
    "quant_scale_repo_mode": 1,
    "tile_size": TILE,
    "rope_head_dim": ROPE,
}


@op("torch_npu-npu_sparse_flash_attention.md")
def npu_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 0,
    return_softmax_lse: bool = False,
    sinks: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    batch = Batch(*lengths, block_table, layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens)
    require(not return_softmax_lse, "return_softmax_lse is not available with a paged cache")
    forbidden(sinks=sinks)
    tensors = query, query_rope, key, key_rope, value, sparse_indices
    return _attend_to_floats(batch, *tensors, scale_value, attention_mode, sparse_block_size, with_statistics=False)


@op("vllm-ascend's ascendc/sparse_flash_attention_vllm", "_C_ascend::npu_sparse_flash_attention")
def vllm_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 2,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """vllm-ascend's own build of the kernel, to which it also passes transposed queries (sfa_v1.py)."""
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    batch = Batch(*lengths, block_table, layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens)
    query_rope = None if query_rope is None else query_rope.contiguous()
    tensors = query.contiguous(), query_rope, key, key_rope, value, sparse_indices
    return _attend_to_floats(batch, *tensors, scale_value, attention_mode, sparse_block_size, return_softmax_lse)


def _attend_to_floats(
    batch: Batch,
    query: Tensor,
    query_rope: Tensor | None,
    key: Tensor,
    key_rope: Tensor | None,
    value: Tensor | None,
    sparse_indices: Tensor,
    scale: float,
    attention_mode: int,
    sparse_block_size: int,
    with_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    mode("attention_mode", attention_mode, (2,))
    mode("sparse_block_size", sparse_block_size, (1,), (2, 4, 8, 16, 32, 64, 128))
    expect("query", query, FLOATS, (None, HEAD_COUNTS, LATENT))
    expect("key", key, query.dtype, (None, PAGE_SIZES, 1, LATENT))
    expect("value", value, query.dtype, key.shape)
    query_rope = expect("query_rope", query_rope, query.dtype, (*query.shape[:2], ROPE))
    rope_cache = expect("key_rope", key_rope, query.dtype, (*key.shape[:3], ROPE))

    def read(request: Request, positions: Tensor) -> tuple[Tensor, Tensor]:
        return request.read(key, positions).float(), request.read(rope_cache, positions).float()

    return _attend(batch, query, query_rope, key, read, sparse_indices, scale, with_statistics)


@op("torch_npu-npu_kv_quant_sparse_flash_attention.md")
def npu_kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    key_quant_mode: int,
    value_quant_mode: int,
    *,
    key_dequant_scale: Tensor | None = None,
    value_dequant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 0,
    quant_scale_repo_mode: int = 1,
    tile_size: int = TILE,
    rope_head_dim: int = ROPE,
    key_dtype: int | None = None,
    value_dtype: int | None = None,
) -> Tensor:
    """The output is 512 wide, as in torch_npu's meta kernel and in vllm-ascend; the page says 576."""
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    batch = Batch(*lengths, block_table, layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens)
    forbidden(key_dtype=key_dtype, value_dtype=value_dtype)
    forbidden(key_dequant_scale=key_dequant_scale, value_dequant_scale=value_dequant_scale)
    modes = key_quant_mode, value_quant_mode, attention_mode, quant_scale_repo_mode, tile_size, rope_head_dim
    return _attend_to_codes(batch, query, key, value, sparse_indices, scale_value, modes, sparse_block_size, False)[0]


@op("vllm-ascend's ascendc/kv_quant_sparse_flash_attention_vllm", "_C_ascend::npu_kv_quant_sparse_flash_attention_vllm")
def vllm_kv_quant_sparse_flash_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale_value: float,
    *,
    key_quant_mode: int = 1,
    value_quant_mode: int = 1,
    key_dequant_scale: Tensor | None = None,
    value_dequant_scale: Tensor | None = None,
    block_table: Tensor | None = None,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_kv: Tensor | None = None,
    sparse_block_size: int = 1,
    layout_query: str = "BSND",
    layout_kv: str = "BSND",
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    attention_mode: int = 2,
    quant_scale_repo_mode: int = 1,
    tile_size: int = TILE,
    rope_head_dim: int = ROPE,
    return_softmax_lse: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    lengths = actual_seq_lengths_query, actual_seq_lengths_kv
    batch = Batch(*lengths, block_table, layout_query, layout_kv, sparse_mode, pre_tokens, next_tokens)
    forbidden(key_dequant_scale=key_dequant_scale, value_dequant_scale=value_dequant_scale)
    modes = key_quant_mode, value_quant_mode, attention_mode, quant_scale_repo_mode, tile_size, rope_head_dim
    tensors = query, key, value, sparse_indices
    return _attend_to_codes(batch, *tensors, scale_value, modes, sparse_block_size, return_softmax_lse)


def _attend_to_codes(
    batch: Batch,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    sparse_indices: Tensor,
    scale: float,
    modes: tuple[int, ...],
    sparse_block_size: int,
    with_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    for (name, legal), given in zip(_INT8_MODES.items(), modes, strict=True):
        mode(name, given, (legal,))
    mode("sparse_block_size", sparse_block_size, (1,), (2, 4, 8, 16))
    expect("query", query, FLOATS, (None, HEAD_COUNTS, LATENT + ROPE))
    expect("key", key, torch.int8, (None, PAGE_SIZES, 1, PACKED_ROW))
    expect("value", value, torch.int8, (*key.shape[:3], None), strided=True)

    def read(request: Request, positions: Tensor) -> tuple[Tensor, Tensor]:
        return unpack_rows(request.read(key, positions), query.dtype)

    return _attend(batch, query[..., :LATENT], query[..., LATENT:], key, read, sparse_indices, scale, with_statistics)


def _attend(
    batch: Batch,
    query: Tensor,
    query_rope: Tensor,
    cache: Tensor,
    read: Callable[[Request, Tensor], tuple[Tensor, Tensor]],
    sparse_indices: Tensor,
    scale: float,
    with_statistics: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each chunk of queries attends densely, under a mask, to the keys that any of them names."""
    expect("sparse_indices", sparse_indices, torch.int32, (len(query), 1, range(1, 2**31)))
    heads, count = query.shape[1], sparse_indices.shape[2]
    out = poison(query, query.shape)
    maxima, sums = (poison(query, (1, len(query), heads) if with_statistics else [0], torch.float32) for _ in range(2))
    if query.is_meta:
        return out, maxima, sums
    out[batch.covered_rows()] = 0
    if with_statistics:
        maxima[0, batch.covered_rows()] = sums[0, batch.covered_rows()] = 0
    for request in batch.requests(query, cache):
        gathering_is_cheaper = count * (heads + _GATHER_COST) < int(request.visible.float().mean()) * heads
        for rows, visible in request.chunks(heads, row_by_row=gathering_is_cheaper):
            positions, times = _named_keys(sparse_indices[rows, 0], visible)
            latent, rope = read(request, positions)
            # An unwritten key must spoil only the queries that name it, but 0 x NaN is NaN.
            unwritten = (~(latent.sum(1) + rope.sum(1)).isfinite()).nonzero()[:, 0]
            latent[unwritten], rope[unwritten] = 0, 0
            scores = query[rows].flatten(0, 1).float() @ latent.T
            scores.addmm_(query_rope[rows].flatten(0, 1).float(), rope.T, beta=scale, alpha=scale)
            scores = scores.unflatten(0, (len(visible), heads)).add_(times.log()[:, None])
            names_none = (times.sum(1) == 0)[:, None, None]
            # The kernel fills such a query's keys with zeros. Only with the statistics does anyone rely on that.
            mixed = (scores.softmax(-1) @ latent).masked_fill_(names_none, 0 if with_statistics else torch.nan)
            out[rows] = mixed.masked_fill_(times[:, unwritten].any(1)[:, None, None], torch.nan)
            if with_statistics:
                maxima[0, rows], sums[0, rows] = _statistics(scores)
    return out, maxima, sums


def _statistics(scores: Tensor) -> tuple[Tensor, Tensor]:
    """The softmax's maximum and sum. A masked score is finite, as in the kernel."""
    scores = torch.nn.functional.pad(scores, (0, 1), value=_MASKED_SCORE)
    maxima = scores.amax(-1)
    return maxima, (scores - maxima[..., None]).exp().sum(-1)


def _named_keys(indices: Tensor, visible: Tensor) -> tuple[Tensor, Tensor]:
    """The positions that any row reads, and how many times each row reads each of them."""
    seen = int(visible[-1])
    indices, visible = indices[:, :seen].long(), visible[:, None]
    before_hole = (indices < 0).cumsum(1) == 0
    counted = before_hole & (torch.arange(indices.shape[1]) < visible) & (indices < visible)
    times = torch.zeros(len(indices), seen, dtype=torch.float32)
    times.scatter_add_(1, indices.clamp(0, seen - 1), counted.float())
    positions = times.sum(0).nonzero()[:, 0]
    return positions, times.index_select(1, positions)
