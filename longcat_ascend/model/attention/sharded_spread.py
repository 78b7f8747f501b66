"""The ways to spread a step's attention where the KV cache is sharded: queries go to the pages, or pages to queries."""

from collections.abc import Sequence
from dataclasses import replace

import numpy
import torch
import torch.nn.functional as F
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm.utils.math_utils import cdiv
from vllm.utils.torch_utils import async_tensor_h2d

from longcat_ascend.model.attention.kv_cache import KVCache, Part, Query
from longcat_ascend.model.attention.paged_cache import PagedBatch, Size
from longcat_ascend.model.attention.sharded_cache import CacheShard
from longcat_ascend.model.attention.spread import ByHeads, ByTokens, ReaderFor, Selection
from longcat_ascend.model.parallel import TokenLayout

_FETCHED_FOR_A_QUERY = 256  # fetching this many keys costs about as much as sending one query round


class ByPages(ByHeads):
    """Each rank attends for every token and every head to the keys that it holds."""

    def __init__(self, batch: PagedBatch, tokens: TokenLayout, shard: CacheShard) -> None:
        super().__init__(batch, tokens)
        self.shard, self.local = shard, replace(batch, key_lengths=shard.lengths(batch.key_lengths))

    def select(self, positions: Tensor) -> Selection:
        return Selection(positions, self.shard.held(positions))

    def attend(self, cache: KVCache, query: Query, selection: Selection) -> Tensor:
        assert selection.on_this_rank is not None
        all_heads = _all_gather(query, dim=1)
        return self.shard.merge(cache.attend_in_part(all_heads, selection.on_this_rank, self.local, cache.pages))


class ByTokensAndPages(ByTokens):
    """Each rank has its own tokens. Prefills fetch their pages from all ranks; the other requests send their queries.

    vLLM puts a batch's shortest requests first, so those that send are the first rows.
    """

    def __init__(self, batch: PagedBatch, tokens: TokenLayout, shard: CacheShard, reader_for: ReaderFor) -> None:
        super().__init__(batch, tokens)
        fetching = count_fetching(batch.sizes, shard.most_fetched, shard.block)
        senders = batch.of_requests(slice(len(batch.query_ends) - fetching))
        self.shard, self.local = shard, replace(senders, key_lengths=shard.lengths(senders.key_lengths))
        self.fetched = FetchedPages(batch, self.batch, fetching, shard, reader_for) if fetching else None
        sent = sum(size.queries for size in senders.sizes) if fetching else tokens.padded
        run = tokens.padded // shard.ranks
        self.sent_by_each = min(sent, run)  # if that is less than a run, only the first rank's are needed
        self.own_sent = min(max(sent - tokens.held.start, 0), run)

    def select(self, positions: Tensor) -> Selection:
        if not self.sent_by_each:
            return Selection(positions)
        return Selection(positions, self.shard.held(get_tp_group().all_gather(positions[: self.sent_by_each], dim=0)))

    def attend(self, cache: KVCache, query: Query, selection: Selection) -> Tensor:
        if self.fetched is None:
            return self._send(cache, query, selection)
        mixed = self.fetched.attend(cache, query, selection.positions)
        if self.sent_by_each:
            mixed[: self.own_sent] = self._send(cache, query, selection)[: self.own_sent]
        return mixed

    def _send(self, cache: KVCache, query: Query, selection: Selection) -> Tensor:
        assert selection.on_this_rank is not None
        own = query.rows(slice(self.sent_by_each))
        part = cache.attend_in_part(_all_gather(own, dim=0), selection.on_this_rank, self.local, cache.pages)
        part = Part(self._as_heads(part.mixed), *(self._as_heads(x[0])[None] for x in (part.maximum, part.total)))
        return self.shard.merge(part)

    def _as_heads(self, x: Tensor) -> Tensor:
        """The merge deals out heads, so each rank's run of tokens poses as its heads."""
        return x.unflatten(0, (self.shard.ranks, -1)).transpose(0, 1).flatten(1, 2)


class FetchedPages:
    """Copies of every rank's pages, for the last `count` requests. The earlier ones see no keys here."""

    def __init__(
        self, whole: PagedBatch, own: PagedBatch, count: int, shard: CacheShard, reader_for: ReaderFor
    ) -> None:
        first = len(whole.sizes) - count
        tables = [whole.block_table[r, : cdiv(whole.sizes[r].keys, shard.block)] for r in range(first, first + count)]
        self.blocks = torch.cat(tables)
        counts = numpy.array([0] * first + [len(table) for table in tables])
        block, rank = numpy.divmod(numpy.arange(counts.max() * shard.ranks), shard.ranks)
        pages = rank * len(self.blocks) + (counts.cumsum() - counts)[:, None] + block
        table = async_tensor_h2d(numpy.where(block < counts[:, None], pages, 0), self.blocks.device, torch.int32)
        sizes = [*(Size(size.queries, 0) for size in own.sizes[:first]), *own.sizes[first:]]
        key_lengths = F.pad(own.key_lengths[first:], (first, 0))
        self.reader = reader_for(replace(own, block_table=table, key_lengths=key_lengths, sizes=sizes))

    def attend(self, cache: KVCache, query: Query, positions: Tensor) -> Tensor:
        pages = [get_tp_group().all_gather(part.index_select(0, self.blocks), dim=0) for part in cache.pages]
        return self.reader.attend(cache, query, positions, pages)


def count_fetching(sizes: Sequence[Size], room: int, block: int) -> int:
    """How many of a batch's last requests are better off fetching their pages, and have room for whole blocks."""
    blocks = cdiv(room, block)
    for count, size in enumerate(reversed(sizes)):
        blocks -= cdiv(size.keys, block)
        if blocks < 0 or size.keys > size.queries * _FETCHED_FOR_A_QUERY:
            return count
    return len(sizes)


def _all_gather(query: Query, dim: int) -> Query:
    """In one collective. The op takes the two parts as views, as vllm-ascend passes them."""
    whole = get_tp_group().all_gather(torch.cat(query, dim=-1), dim=dim)
    return Query(*whole.split([x.shape[-1] for x in query], dim=-1))
