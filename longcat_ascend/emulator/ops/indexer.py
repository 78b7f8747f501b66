"""The lightning indexer. As in the A2 and A3 kernel, a row holds the best positions, best first, and then -1."""

import torch
from torch import Tensor

from .contract import FLOATS, PAGE_SIZES, UNBOUNDED, as_dtype, expect, mode, op, poison, require
from .paging import Batch

_WIDTH = 128
_HEAD_COUNTS = range(1, 65)


@op("torch_npu-npu_lightning_indexer.md")
def npu_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    return_value: bool = False,
) -> tuple[Tensor, Tensor]:
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    batch = Batch(*lengths, block_table, layout_query, layout_key, sparse_mode, pre_tokens, next_tokens)
    expect("query", query, FLOATS, (None, _HEAD_COUNTS, _WIDTH))
    expect("key", key, query.dtype, (None, PAGE_SIZES, 1, _WIDTH))
    # The page wants the weights contiguous; vllm-ascend passes columns of a wider projection (attention/indexer.py).
    expect("weights", weights, (query.dtype, torch.float32), query.shape[:2], strided=True)
    require(
        1 <= sparse_count <= 2048 or sparse_count in range(3072, 8193, 1024),
        "sparse_count must be 1 to 2048, or a multiple of 1024 up to 8192",
    )
    require(not return_value, "return_value is not available with a paged cache")
    return _select(batch, query, key, weights, sparse_count), poison(query, [0])


@op("torch_npu-npu_quant_lightning_indexer.md")
def npu_quant_lightning_indexer(
    query: Tensor,
    key: Tensor,
    weights: Tensor,
    query_dequant_scale: Tensor,
    key_dequant_scale: Tensor,
    query_quant_mode: int,
    key_quant_mode: int,
    *,
    actual_seq_lengths_query: Tensor | None = None,
    actual_seq_lengths_key: Tensor | None = None,
    block_table: Tensor | None = None,
    layout_query: str = "BSND",
    layout_key: str = "BSND",
    sparse_count: int = 2048,
    sparse_mode: int = 3,
    pre_tokens: int = UNBOUNDED,
    next_tokens: int = UNBOUNDED,
    query_dtype: int | None = None,
    key_dtype: int | None = None,
) -> Tensor:
    """The page lists A2 but gives dtypes only for A3; vllm-ascend passes the same on both."""
    lengths = actual_seq_lengths_query, actual_seq_lengths_key
    batch = Batch(*lengths, block_table, layout_query, layout_key, sparse_mode, pre_tokens, next_tokens)
    mode("query_quant_mode", query_quant_mode, (0,))
    mode("key_quant_mode", key_quant_mode, (0,))
    mode("query_dtype", as_dtype(query_dtype, torch.int8), (torch.int8,))
    mode("key_dtype", as_dtype(key_dtype, torch.int8), (torch.int8,))
    expect("query", query, torch.int8, (None, _HEAD_COUNTS, _WIDTH))
    expect("key", key, torch.int8, (None, PAGE_SIZES, 1, _WIDTH), strided=True)
    expect("weights", weights, torch.float16, query.shape[:2])
    expect("query_dequant_scale", query_dequant_scale, torch.float16, query.shape[:2])
    expect("key_dequant_scale", key_dequant_scale, torch.float16, key.shape[:3], strided=True)
    require(
        key[:1].is_contiguous() and key_dequant_scale[:1].is_contiguous(),
        "key and key_dequant_scale must be contiguous within a page",
    )
    require(1 <= sparse_count <= 2048, "sparse_count must be 1 to 2048")
    if not query.is_meta:
        weights = weights * query_dequant_scale  # in float16, as on a card: a tiny product is lost
        require(not weights[batch.covered_rows()].isinf().any(), "weights times query_dequant_scale must fit float16")
    return _select(batch, query, key, weights, sparse_count, key_dequant_scale)


def _select(
    batch: Batch, query: Tensor, key: Tensor, weights: Tensor, count: int, key_scale: Tensor | None = None
) -> Tensor:
    chosen = poison(query, (len(query), 1, count), torch.int32)
    if query.is_meta:
        return chosen
    chosen[batch.covered_rows()] = -1
    for request in batch.requests(query, key):
        positions = torch.arange(request.keys)
        keys = request.read(key, positions).float()
        if key_scale is not None:
            keys *= request.read(key_scale, positions)[:, None]
        for rows, visible in request.chunks(heads=query.shape[1]):
            seen = int(visible[-1])
            per_head = (query[rows].float() @ keys[:seen].T).relu_()
            scores = (weights[rows, None].float() @ per_head)[:, 0].nan_to_num_()
            hidden = positions[:seen] >= visible[:, None]
            best = scores.masked_fill_(hidden, -torch.inf).topk(min(count, seen)).indices
            chosen[rows, 0, : best.shape[1]] = best.masked_fill_(hidden[:, :count], -1)
    return chosen
