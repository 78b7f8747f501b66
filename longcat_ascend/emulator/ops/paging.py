"""Packed queries over a paged cache ("TND" and "PA_BSND"), as the indexer and attention both read them."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

from .contract import UNBOUNDED, expect, mode, require, within

_SCORES_AT_ONCE = 1 << 21  # bounds a kernel's memory, however many tokens and keys there are


@dataclass(frozen=True)
class Request:
    first_row: int
    visible: Tensor  # for each of its queries, how many leading keys it may see
    pages: Tensor

    def read(self, cache: Tensor, positions: Tensor) -> Tensor:
        page_size = cache.shape[1]
        pages = self.pages[positions // page_size].long()
        within("block_table", pages, 0, len(cache) - 1)
        if cache.is_contiguous():  # several times faster
            return cache.flatten(0, 2).index_select(0, pages * page_size + positions % page_size)
        return cache[pages, positions % page_size, 0]

    @property
    def keys(self) -> int:
        return int(self.visible[-1])

    def chunks(self, heads: int, row_by_row: bool = False) -> Iterator[tuple[slice, Tensor]]:
        """Rows of the batch and their `visible`, a few at a time. Queries that see no key are left out."""
        step = 1 if row_by_row else max(1, _SCORES_AT_ONCE // (heads * max(self.keys, 1)))
        for start in range(int((self.visible <= 0).sum()), len(self.visible), step):
            visible = self.visible[start : start + step]
            yield slice(self.first_row + start, self.first_row + start + len(visible)), visible


class Batch:
    """Checks the arguments that describe a batch: their shapes when built, their values when iterated."""

    def __init__(
        self,
        query_ends: Tensor | None,
        key_lengths: Tensor | None,
        block_table: Tensor | None,
        layout_query: str,
        layout_key: str,
        sparse_mode: int,
        pre_tokens: int,
        next_tokens: int,
    ) -> None:
        mode("the query layout", layout_query, ("TND",), ("BSND",))
        mode("the key layout", layout_key, ("PA_BSND",), ("BSND", "TND"))
        mode("sparse_mode", sparse_mode, (0, 3))
        mode("pre_tokens", pre_tokens, (UNBOUNDED,))
        mode("next_tokens", next_tokens, (UNBOUNDED,))
        self.query_ends = expect("the query lengths", query_ends, torch.int32, (None,), strided=True)
        self.key_lengths = expect("the key lengths", key_lengths, torch.int32, self.query_ends.shape, strided=True)
        self.block_table = expect("block_table", block_table, torch.int32, (len(self.query_ends), None), strided=True)
        self.causal = sparse_mode == 3

    def requests(self, query: Tensor, cache: Tensor) -> Iterator[Request]:
        within("the query lengths", self.query_ends, 0, len(query))
        within("the key lengths", self.key_lengths, 0, self.block_table.shape[1] * cache.shape[1])
        start = 0
        for end, keys, pages in zip(self.query_ends.tolist(), self.key_lengths.tolist(), self.block_table, strict=True):
            require(end >= start, "the query lengths must be cumulative")
            if rows := end - start:
                # The causal mask is aligned at the end: the last query sees every key.
                visible = torch.arange(keys - rows + 1, keys + 1) if self.causal else torch.full((rows,), keys)
                yield Request(start, visible, pages)
            start = end

    def covered_rows(self) -> slice:
        return slice(0, max(self.query_ends.tolist(), default=0))
