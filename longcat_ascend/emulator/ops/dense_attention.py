"""Dense attention in MLA's absorbed form, for packed queries over a paged cache. The lengths are on the host."""

from collections.abc import Sequence

import torch
from torch import SymInt, Tensor

from .contract import FLOATS, HEAD_COUNTS, LATENT, PAGE_SIZES, ROPE, expect, forbidden, mode, op, poison, require
from .paging import Request

_ANY = 2**31 - 1
_CAUSAL, _BAND = 3, 4
_MASK_SIZE = 2048


@op("torch_npu-npu_fused_infer_attention_score.md")
def npu_fused_infer_attention_score(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    *,
    pse_shift: Tensor | None = None,
    atten_mask: Tensor | None = None,
    actual_seq_lengths: Sequence[SymInt] | None = None,
    actual_seq_lengths_kv: Sequence[SymInt] | None = None,
    dequant_scale1: Tensor | None = None,
    quant_scale1: Tensor | None = None,
    dequant_scale2: Tensor | None = None,
    quant_scale2: Tensor | None = None,
    quant_offset2: Tensor | None = None,
    antiquant_scale: Tensor | None = None,
    antiquant_offset: Tensor | None = None,
    key_antiquant_scale: Tensor | None = None,
    key_antiquant_offset: Tensor | None = None,
    value_antiquant_scale: Tensor | None = None,
    value_antiquant_offset: Tensor | None = None,
    block_table: Tensor | None = None,
    query_padding_size: Tensor | None = None,
    kv_padding_size: Tensor | None = None,
    key_shared_prefix: Tensor | None = None,
    value_shared_prefix: Tensor | None = None,
    actual_shared_prefix_len: Sequence[SymInt] | None = None,
    query_rope: Tensor | None = None,
    key_rope: Tensor | None = None,
    key_rope_antiquant_scale: Tensor | None = None,
    num_heads: int = 1,
    scale: float = 1.0,
    pre_tokens: int = _ANY,
    next_tokens: int = _ANY,
    input_layout: str = "BSH",
    num_key_value_heads: int = 0,
    sparse_mode: int = 0,
    inner_precise: int = 0,
    block_size: int = 0,
    antiquant_mode: int = 0,
    key_antiquant_mode: int = 0,
    value_antiquant_mode: int = 0,
    softmax_lse_flag: bool = False,
) -> tuple[Tensor, Tensor]:
    """The page's MLA section rules the log-sum-exp out and its TND section does not; vllm-ascend's DCP asks for it."""
    mode("input_layout", input_layout, ("TND",), ("TND_NTD", "BSH", "BSND", "BNSD"))
    mode("sparse_mode", sparse_mode, (_CAUSAL, _BAND), (0,))
    mode("num_key_value_heads", num_key_value_heads, (1,))
    mode("inner_precise", inner_precise, (0,), (1, 2, 3))
    mode("the antiquant modes", (antiquant_mode, key_antiquant_mode, value_antiquant_mode), ((0, 0, 0),))
    forbidden(pse_shift=pse_shift, query_padding_size=query_padding_size, kv_padding_size=kv_padding_size)
    forbidden(key_shared_prefix=key_shared_prefix, value_shared_prefix=value_shared_prefix)
    forbidden(actual_shared_prefix_len=actual_shared_prefix_len, key_rope_antiquant_scale=key_rope_antiquant_scale)
    forbidden(dequant_scale1=dequant_scale1, quant_scale1=quant_scale1, dequant_scale2=dequant_scale2)
    forbidden(quant_scale2=quant_scale2, quant_offset2=quant_offset2)
    forbidden(antiquant_scale=antiquant_scale, antiquant_offset=antiquant_offset)
    forbidden(key_antiquant_scale=key_antiquant_scale, key_antiquant_offset=key_antiquant_offset)
    forbidden(value_antiquant_scale=value_antiquant_scale, value_antiquant_offset=value_antiquant_offset)
    require(num_heads in HEAD_COUNTS and block_size in PAGE_SIZES, "num_heads or block_size is not one that MLA takes")
    expect("query", query, FLOATS, (None, num_heads, LATENT))
    expect("key", key, query.dtype, (None, 1, block_size, LATENT))
    expect("value", value, query.dtype, key.shape)
    query_rope = expect("query_rope", query_rope, query.dtype, (*query.shape[:2], ROPE))
    key_rope = expect("key_rope", key_rope, query.dtype, (*key.shape[:3], ROPE))
    mask = expect("atten_mask", atten_mask, (torch.bool, torch.int8, torch.uint8), (_MASK_SIZE, _MASK_SIZE))
    ends, lengths = [int(n) for n in actual_seq_lengths or ()], [int(n) for n in actual_seq_lengths_kv or ()]
    require(ends == sorted(ends) and ends[-1:] == [len(query)], "actual_seq_lengths must run up to the query's rows")
    require(len(lengths) == len(ends) <= 4096, "actual_seq_lengths_kv must have one length for each request")
    pages = [-(-length // block_size) for length in lengths]
    block_table = expect("block_table", block_table, torch.int32, (len(ends), range(max(pages), _ANY)))
    require(sum(pages) <= len(key), "the cache must have at least as many pages as the requests fill")
    require(sparse_mode == _CAUSAL or next_tokens == 0, "only a band that ends at the query is emulated")

    out = poison(query, query.shape)
    lse = poison(query, (*query.shape[:2], 1) if softmax_lse_flag else (1,), torch.float32)
    if query.is_meta:
        return out, lse
    require(
        mask.bool().equal(torch.ones_like(mask).triu(1).bool()), "atten_mask must fit the causal rule: 1 hides a key"
    )
    caches, reach = (key.transpose(1, 2), key_rope.transpose(1, 2)), pre_tokens if sparse_mode == _BAND else _ANY
    for start, end, length, table in zip([0, *ends], ends, lengths, block_table, strict=False):
        require(end - start <= length, "a request must have a key for each of its queries")
        request = Request(start, torch.arange(length - (end - start), length) + 1, table)
        for rows, visible in request.chunks(num_heads) if end > start else ():
            positions = torch.arange(max(int(visible[0]) - 1 - reach, 0), int(visible[-1]))
            latent, rope = (request.read(cache, positions).float() for cache in caches)
            behind = (visible[:, None] - 1 - positions)[:, None]
            scores = scale * (query[rows].float() @ latent.T + query_rope[rows].float() @ rope.T)
            scores.masked_fill_((behind < 0) | (behind > reach), -torch.inf)
            out[rows] = scores.softmax(-1) @ latent
            if softmax_lse_flag:
                lse[rows] = scores.logsumexp(-1, keepdim=True)
    return out, lse
