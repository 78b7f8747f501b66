"""Work that is done once in a step, for all layers."""

import sys
from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import nn
from vllm.utils.math_utils import cdiv, round_up

from longcat_ascend.maths.rope import angles
from longcat_ascend.model.attention.paged_cache import PagedBatch, Size
from longcat_ascend.model.attention.readers import SharedWindowReader, SparseReader, densest_reader
from longcat_ascend.model.attention.rope import Rotation
from longcat_ascend.model.attention.selection import SelectionPlan, SelectionPlanner
from longcat_ascend.model.attention.sharded_cache import CacheShard, FusedCacheShard
from longcat_ascend.model.attention.sharded_spread import ByPages, ByTokensAndPages
from longcat_ascend.model.attention.spread import KEYS_AT_ONCE, ByHeads, ByKeys, ByTokens, ReaderFor
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import TokenLayout
from longcat_ascend.spec.limits import PAGE
from longcat_ascend.spec.speed import window_group

_FEWEST_CORES = 20  # A2 and A3 devices have 20 or 24 cube cores


@dataclass(frozen=True)
class Step:
    spread: ByHeads
    # For all T tokens, whose keys every rank writes:
    slots: torch.Tensor  # int64, -1 where the KV cache is not to be written
    indexer_slots: torch.Tensor
    key_rope: Rotation
    # For the tokens whose queries this rank has:
    query_rope: Rotation
    indexer_rope: Rotation
    selection: SelectionPlan


class StepPlanner(nn.Module):
    def __init__(self, context: LoadContext) -> None:
        super().__init__()
        config, self.engine = context.config, context.engine
        self.dtype, self.device, self.kernels = context.dtype, context.device, context.kernels
        self.heads = config.num_attention_heads
        self.longest = self.engine.max_model_len or config.max_position_embeddings
        sharing = self.engine.decode_context_parallel_size
        shard_class = FusedCacheShard if self.kernels.dcp_kernels else CacheShard
        self.cache_shard = shard_class(config, context.tp_shard, self.engine.chunk) if sharing > 1 else None
        may_be_dense = self.kernels.dense_window and not self.engine.int8_kv_cache  # the dense op reads no int8 rows
        self.reader_for: ReaderFor = partial(densest_reader, config) if may_be_dense else SparseReader
        # Angles are formed in each step: a table for 983,040 positions would take 0.7 GiB.
        per_position = angles(config, torch.ones(1, device="cpu"))[0]
        self.frequencies = per_position.repeat(2).to(context.device)
        # A frequency of zero leaves a lane as it is, so one op turns a whole index head.
        still_lanes = config.index_head_dim - config.qk_rope_head_dim
        self.index_frequencies = F.pad(per_position.repeat_interleave(2), (0, still_lanes)).to(context.device)
        self.selection = SelectionPlanner(config, context.kernels.page_shift, context.device, sharing)

    def forward(self, batch: PagedBatch | None, positions: torch.Tensor | None, tokens: TokenLayout) -> Step:
        """`batch` is None while vLLM measures memory. Without `positions`, they follow from the batch."""
        batch = batch or self._largest_batch(tokens.count)
        positions = _positions(batch, tokens.count) if positions is None else positions
        slots = batch.slots[: tokens.count].long()
        if missing := tokens.count - len(slots):  # after a prefill graph, the drafter's padding rows have no slots
            slots = F.pad(slots, (0, missing), value=-1)
        spread = self._spread(batch, positions, tokens)
        own, rope = spread.own(positions), self._rotation(positions, self.frequencies)
        return Step(
            spread,
            slots,
            indexer_slots=self.cache_shard.indexer_slots(slots) if self.cache_shard else slots,
            key_rope=rope,
            query_rope=Rotation(*map(spread.own, rope)),
            indexer_rope=self._rotation(own, self.index_frequencies),
            selection=self.selection(spread.batch, own),
        )

    def _spread(self, batch: PagedBatch, positions: torch.Tensor, tokens: TokenLayout) -> ByHeads:
        by_tokens = tokens.is_split and self.kernels.split_tokens
        if self.cache_shard and by_tokens:
            return ByTokensAndPages(batch, tokens, self.cache_shard, self.reader_for)
        if self.cache_shard:
            return ByPages(batch, tokens, self.cache_shard)
        if by_tokens:
            return ByTokens(batch, tokens, self._reader(batch, tokens.own(positions), self.heads))
        parts = self._key_parts(tokens.count) if self.kernels.split_keys and batch.longest > KEYS_AT_ONCE else 1
        if parts > 1:
            return ByKeys(batch, tokens, parts)
        return ByHeads(batch, tokens, self._reader(batch, positions, self.heads // tokens.tp.count))

    def _reader(self, batch: PagedBatch, own_positions: torch.Tensor, heads: int) -> ReaderFor:
        group = window_group(batch.queries_each, len(own_positions), heads)
        if self.kernels.shared_window and group > 1:
            return partial(SharedWindowReader, keys=self.selection.share(own_positions, group))
        return self.reader_for

    def _key_parts(self, queries: int) -> int:
        """As many as leave a core for each, and fill the op's runs of keys."""
        fitting = (n for n in (4, 2) if n * queries <= _FEWEST_CORES and self.selection.topk % (n * KEYS_AT_ONCE) == 0)
        return next(fitting, 1)

    def _rotation(self, positions: torch.Tensor, frequencies: torch.Tensor) -> Rotation:
        turns = positions.float()[:, None] * frequencies
        return Rotation(turns.cos().to(self.dtype), turns.sin().to(self.dtype))

    def _largest_batch(self, count: int) -> PagedBatch:
        """Takes as much memory as any real batch of `count` tokens, but reads no key and writes none."""
        requests, sharing = self.engine.max_num_seqs, self.engine.decode_context_parallel_size
        sent = count // sharing  # a whole run of queries is sent round, and the rest fetch all that they may
        held = requests * round_up(self.longest, PAGE * sharing)
        fetched = min(self.cache_shard.most_fetched, held) if self.cache_shard else 0
        sizes = [Size(sent, sys.maxsize), *[Size(0, 0)] * requests, Size(count - sent, fetched)]

        def filled(value: int, *shape: int) -> torch.Tensor:
            return torch.full(shape, value, dtype=torch.int32, device=self.device)

        query_ends = F.pad(filled(sent, len(sizes) - 1), (0, 1), value=count)
        table = filled(0, len(sizes), cdiv(max(self.longest, fetched), PAGE * sharing))
        return PagedBatch(query_ends, filled(0, len(sizes)), table, filled(-1, count), self.longest, sizes)


def _positions(batch: PagedBatch, count: int) -> torch.Tensor:
    """Each row's position as the attention op sees it.

    After a rejection vLLM leaves stale positions in the drafter's unused rows, and a selection made from those would
    point past the end of the request.
    """
    rows = torch.arange(count, dtype=torch.int32, device=batch.query_ends.device)
    request = (rows[:, None] >= batch.query_ends[:-1]).sum(1, dtype=torch.int32)  # searchsorted needs the AI CPU
    return (rows + (batch.key_lengths - batch.query_ends).index_select(0, request)).clamp(min=0)
