"""Sparse attention in MLA's absorbed form, where the cached latent is both key and value.

As in the A2 and A3 kernel, a query that may see n keys reads only its first n indices, stops at a negative one, and
counts a duplicate twice. A query that sees no key gives zeros.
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
    unemulated,
)
from .paging import Batch, Request

_GATHER_COST = 24  # fetching a key costs about as much as attending to it with this many heads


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
    mode("attention_mode", attention_mode, (2,))
    mode("sparse_block_size", sparse_block_size, (1,), (2, 4, 8, 16, 32, 64, 128))
    require(not return_softmax_lse, "return_softmax_lse is not available with a paged cache")
    forbidden(sinks=sinks)
    expect("query", query, FLOATS, (None, HEAD_COUNTS, LATENT))
    expect("key", key, query.dtype, (None, PAGE_SIZES, 1, LATENT))
    expect("value", value, query.dtype, key.shape)
    query_rope = expect("query_rope", query_rope, query.dtype, (*query.shape[:2], ROPE))
    rope_cache = expect("key_rope", key_rope, query.dtype, (*key.shape[:3], ROPE))

    def read(request: Request, positions: Tensor) -> tuple[Tensor, Tensor]:
        return request.read(key, positions).float(), request.read(rope_cache, positions).float()

    out = _attend(batch, query, query_rope, key, read, sparse_indices, scale_value)
    return out, poison(query, [0], torch.float32), poison(query, [0], torch.float32)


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
    unemulated(return_softmax_lse=return_softmax_lse or None)
    return npu_sparse_flash_attention(
        query.contiguous(),
        key,
        value,
        sparse_indices,
        scale_value,
        block_table=block_table,
        actual_seq_lengths_query=actual_seq_lengths_query,
        actual_seq_lengths_kv=actual_seq_lengths_kv,
        query_rope=query_rope,
        key_rope=key_rope,
        sparse_block_size=sparse_block_size,
        layout_query=layout_query,
        layout_kv=layout_kv,
        sparse_mode=sparse_mode,
        pre_tokens=pre_tokens,
        next_tokens=next_tokens,
        attention_mode=attention_mode,
    )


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
    mode("key_quant_mode", key_quant_mode, (2,))
    mode("value_quant_mode", value_quant_mode, (2,))
    mode("attention_mode", attention_mode, (2,))
    mode("quant_scale_repo_mode", quant_scale_repo_mode, (1,))
    mode("tile_size", tile_size, (TILE,))
    mode("rope_head_dim", rope_head_dim, (ROPE,))
    mode("sparse_block_size", sparse_block_size, (1,), (2, 4, 8, 16))
    forbidden(key_dequant_scale=key_dequant_scale, value_dequant_scale=value_dequant_scale)
    forbidden(key_dtype=key_dtype, value_dtype=value_dtype)
    expect("query", query, FLOATS, (None, HEAD_COUNTS, LATENT + ROPE))
    expect("key", key, torch.int8, (None, PAGE_SIZES, 1, PACKED_ROW))
    expect("value", value, torch.int8, (*key.shape[:3], None), strided=True)

    def read(request: Request, positions: Tensor) -> tuple[Tensor, Tensor]:
        return unpack_rows(request.read(key, positions), query.dtype)

    return _attend(batch, query[..., :LATENT], query[..., LATENT:], key, read, sparse_indices, scale_value)


def _attend(
    batch: Batch,
    query: Tensor,
    query_rope: Tensor,
    cache: Tensor,
    read: Callable[[Request, Tensor], tuple[Tensor, Tensor]],
    sparse_indices: Tensor,
    scale: float,
) -> Tensor:
    """Each chunk of queries attends densely, under a mask, to the keys that any of them names."""
    expect("sparse_indices", sparse_indices, torch.int32, (len(query), 1, range(1, 2**31)))
    out = poison(query, query.shape)
    if query.is_meta:
        return out
    out[batch.covered_rows()] = 0
    heads, count = query.shape[1], sparse_indices.shape[2]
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
            weights = scores.unflatten(0, (len(visible), heads)).add_(times.log()[:, None]).softmax(-1)
            undefined = times[:, unwritten].any(1) | (times.sum(1) == 0)
            out[rows] = (weights @ latent).masked_fill_(undefined[:, None, None], torch.nan)
    return out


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
