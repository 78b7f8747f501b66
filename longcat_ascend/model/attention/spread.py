"""The ways to spread a step's attention over ranks and cores, where every rank holds the whole KV cache.

The sparse attention op gives each query to one core, and is bound by fetching that query's keys, which all heads share.
"""

from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from torch import Tensor
from vllm_ascend.ops.triton.dcp.sfa_dcp_merge import fused_merge

from longcat_ascend.model.attention.kv_cache import KVCache, Query
from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.attention.readers import SparseReader
from longcat_ascend.model.parallel import TokenLayout

KEYS_AT_ONCE = 512  # the op fetches a query's keys in runs of this many
ReaderFor = Callable[[PagedBatch], SparseReader]


class Selection(NamedTuple):
    """The indexer's choice, for both attentions of a layer. int32 [queries, 1, n], each row ending in -1."""

    positions: Tensor
    on_this_rank: Tensor | None = None  # with a sharded KV cache, those that this rank holds, as it numbers them


class ByHeads:
    """Each rank attends for every token with its own heads."""

    has_all_heads = False

    def __init__(self, batch: PagedBatch, tokens: TokenLayout, reader_for: ReaderFor = SparseReader) -> None:
        self.tokens, self.reader = tokens, reader_for(batch)
        self.batch = batch  # the requests of this rank's queries

    def enter(self, held: Tensor) -> Tensor:
        """This rank's query rows, from the rows that it holds between blocks."""
        return self.tokens.gather(held)[: self.tokens.count]

    def leave(self, output: Tensor) -> Tensor:
        return self.tokens.reduce(output)

    def own(self, rows: Tensor) -> Tensor:
        """This rank's query rows, out of all."""
        return rows

    def gather(self, own: Tensor) -> Tensor:
        return own

    def select(self, positions: Tensor) -> Selection:
        return Selection(positions)

    def attend(self, cache: KVCache, query: Query, selection: Selection) -> Tensor:
        return self.reader.attend(cache, query, selection.positions, cache.pages)


class ByKeys(ByHeads):
    """A few queries would leave most cores idle, so each is asked several times, for a part of its keys."""

    def __init__(self, batch: PagedBatch, tokens: TokenLayout, parts: int) -> None:
        super().__init__(batch, tokens)
        self.parts, self.repeated = parts, replace(batch, query_ends=batch.query_ends * parts)

    def attend(self, cache: KVCache, query: Query, selection: Selection) -> Tensor:
        repeated = Query(*(x[:, None].expand(-1, self.parts, -1, -1).contiguous().flatten(0, 1) for x in query))
        positions = selection.positions.view(len(repeated.absorbed), 1, -1)
        part = cache.attend_in_part(repeated, positions, self.repeated, cache.pages)
        mixed, weights = (x.unflatten(0, (-1, self.parts)).transpose(0, 1) for x in (part.mixed, part.log_sum_exp()))
        return fused_merge(mixed, weights, token_dim=1).to(mixed.dtype)


class ByTokens(ByHeads):
    """Each rank attends for its own run of the tokens with all heads. Only the new cache rows pass between ranks."""

    has_all_heads = True

    def __init__(self, batch: PagedBatch, tokens: TokenLayout, reader_for: ReaderFor = SparseReader) -> None:
        super().__init__(batch.of_rows(tokens.held), tokens, reader_for)

    def enter(self, held: Tensor) -> Tensor:
        return held

    def leave(self, output: Tensor) -> Tensor:
        return output

    def own(self, rows: Tensor) -> Tensor:
        return self.tokens.own(rows)

    def gather(self, own: Tensor) -> Tensor:
        return self.tokens.gather(own)[: self.tokens.count]
