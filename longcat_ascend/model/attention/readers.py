"""How a rank's queries read a whole KV cache.

The sparse op fetches every key anew for each query, yet neighbouring queries share nearly all of their local window. In
a prefill, the dense op reads it once. That op takes its lengths from the host, so no graph can hold it. In a decode
graph, a token and its drafts read the window as one query with all their heads.
"""

import functools
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate

import torch
import torch_npu
from torch import Tensor
from vllm.utils.math_utils import cdiv

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.model.attention.kv_cache import KVCache, Part, Query
from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.attention.selection import SharedKeys
from longcat_ascend.spec.limits import PAGE

_FEWEST_DENSE_QUERIES = 96  # with fewer, the further ops cost more than they save
_CAUSAL, _BAND = 3, 4  # the dense op's sparse_mode
_NO_KEYS = -1e38  # a finite log-sum-exp
_MASK_SIZE = 2048  # the op takes this one, however long the requests are


class SparseReader:
    def __init__(self, batch: PagedBatch) -> None:
        self.batch = batch

    def attend(self, cache: KVCache, query: Query, positions: Tensor, pages: Sequence[Tensor]) -> Tensor:
        return cache.attend(query, positions, self.batch, pages)


class SharedWindowReader(SparseReader):
    """For a step in which each request's rows fall into whole groups."""

    def __init__(self, batch: PagedBatch, keys: SharedKeys) -> None:
        super().__init__(batch)
        self.keys, self.group = keys, len(keys.fixed) // len(keys.shared)
        self.groups = replace(batch, query_ends=batch.query_ends // self.group)

    def attend(self, cache: KVCache, query: Query, positions: Tensor, pages: Sequence[Tensor]) -> Tensor:
        together = Query(*(x.unflatten(0, (-1, self.group)).flatten(1, 2) for x in query))
        near = cache.attend_in_part(together, self.keys.shared, self.groups, pages)
        far = cache.attend_in_part(query, self.keys.rest(positions), self.batch, pages)
        weight = near.log_sum_exp().clamp(min=_NO_KEYS)  # padding has none in either part, and must not become NaN
        return _merged(near.mixed.view_as(far.mixed), weight.view(len(positions), -1, 1), far)


class DenseReader(SparseReader):
    """For a run of prefills that see all of their keys. Any requests before them go to the sparse op."""

    def __init__(self, batch: PagedBatch, prefills: slice) -> None:
        super().__init__(batch.of_requests(slice(prefills.start)))
        sizes, start = batch.sizes[prefills], sum(size.queries for size in batch.sizes[: prefills.start])
        ends, lengths = [*accumulate(size.queries for size in sizes)], [size.keys for size in sizes]
        self.rows = slice(start, start + ends[-1])
        self.requests = {
            "block_table": batch.block_table[prefills, : cdiv(max(lengths), PAGE)].contiguous(),
            "actual_seq_lengths": ends,
            "actual_seq_lengths_kv": lengths,
            "atten_mask": _later_keys(batch.block_table.device),
        }

    def attend(self, cache: KVCache, query: Query, positions: Tensor, pages: Sequence[Tensor]) -> Tensor:
        parts = [self._prefill(cache, query.rows(self.rows), positions[self.rows], pages)]
        if earlier := self.rows.start:
            parts.insert(0, super().attend(cache, query.rows(slice(earlier)), positions[:earlier], pages))
        if len(positions) > self.rows.stop:
            parts.append(torch.zeros_like(query.absorbed[self.rows.stop :]))  # padding
        return torch.cat(parts) if len(parts) > 1 else parts[0]

    def _prefill(self, cache: KVCache, query: Query, positions: Tensor, pages: Sequence[Tensor]) -> Tensor:
        return self._dense(cache, query, pages, sparse_mode=_CAUSAL)[0]

    def _dense(self, cache: KVCache, query: Query, pages: Sequence[Tensor], **options: int) -> tuple[Tensor, Tensor]:
        rows, rotary_keys = (part.view(len(part), 1, PAGE, -1) for part in pages)
        return torch_npu.npu_fused_infer_attention_score(
            *(query.absorbed, rows, rows),
            query_rope=query.rotary,
            key_rope=rotary_keys,
            num_heads=query.absorbed.shape[1],
            num_key_value_heads=1,
            scale=cache.softmax_scale,
            input_layout="TND",
            block_size=PAGE,
            **self.requests,
            **options,
        )


class WindowReader(DenseReader):
    """For longer prefills. The sparse op is shown requests that end before the window, and reads the rest."""

    def __init__(self, batch: PagedBatch, prefills: slice, window: int) -> None:
        super().__init__(batch, prefills)
        self.window, own = window, batch.of_requests(prefills)
        query_ends, key_lengths = own.query_ends - self.rows.start, (own.key_lengths - window).clamp(min=0)
        self.shortened = replace(own, query_ends=query_ends, key_lengths=key_lengths)

    def _prefill(self, cache: KVCache, query: Query, positions: Tensor, pages: Sequence[Tensor]) -> Tensor:
        band = {"sparse_mode": _BAND, "pre_tokens": self.window - 1, "next_tokens": 0}
        near, near_weight = self._dense(cache, query, pages, **band, softmax_lse_flag=True)
        before_window = positions[..., : -self.window].contiguous()
        far = cache.attend_in_part(query, before_window, self.shortened, pages, is_causal=True)
        return _merged(near, near_weight, far)


def _merged(near: Tensor, near_log_sum_exp: Tensor, far: Part) -> Tensor:
    return near.lerp_(far.mixed, (far.log_sum_exp()[..., None] - near_log_sum_exp).sigmoid().to(near.dtype))


def densest_reader(config: LongcatConfig, batch: PagedBatch) -> SparseReader:
    with_queries = [number for number, size in enumerate(batch.sizes) if size.queries]
    start = max((number + 1 for number in with_queries if not batch.sizes[number].is_exact), default=0)
    dense = [number for number in with_queries if number >= start]
    if sum(batch.sizes[number].queries for number in dense) < _FEWEST_DENSE_QUERIES:
        return SparseReader(batch)
    prefills = slice(dense[0], dense[-1] + 1)
    if all(size.keys <= config.index_topk for size in batch.sizes[prefills]):
        return DenseReader(batch, prefills)
    return WindowReader(batch, prefills, config.index_local_tokens)


@functools.cache
def _later_keys(device: torch.device) -> Tensor:
    return torch.ones(_MASK_SIZE, _MASK_SIZE, dtype=torch.int8, device="cpu").triu(1).to(device)
