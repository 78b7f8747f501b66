"""What one block needs to run outside an engine: seeded weights, caches, and steps like the runner's."""

import sys
import zlib
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import Any, TypeVar

import numpy
import torch
from torch import Tensor, nn
from vllm.config import get_current_vllm_config

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.layout import tensor_specs
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import random_tensor
from longcat_ascend.checkpoint.weight_format import WeightFormat
from longcat_ascend.comparison import Judge, Measure, Precision
from longcat_ascend.comparison.judge import positions
from longcat_ascend.maths.int8 import quantize_rows
from longcat_ascend.model.attention.paged_cache import IndexerCache, PagedBatch, PagedCache, Size
from longcat_ascend.model.attention.step import Step, StepPlanner
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import Shard, TokenLayout
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions
from longcat_ascend.spec.limits import PAGE

Built = TypeVar("Built", bound=nn.Module)
_DECODED = 4  # tokens of each request in the second step, as with three drafts
_ALONE = Shard()


@dataclass(frozen=True)
class TrialSetup:
    config: LongcatConfig
    device: torch.device
    precision: Precision
    kernels: KernelOptions
    ranks: int = 1
    thorough: bool = False  # for `check`, which may take seconds
    engine: EngineSpec = EngineSpec()


class SeededCheckpoint(Checkpoint):
    """Draws each tensor when it is first asked for."""

    def __init__(self, config: LongcatConfig, weight_format: WeightFormat) -> None:
        self.config, self.weight_format, self.stored = config, weight_format, {}
        self._specs, self._drawn = tensor_specs(config), dict[str, Tensor]()

    def tensor(self, name: str) -> Tensor:
        weight = name.removesuffix("_scale")
        if weight not in self._drawn:
            drawn = random_tensor(weight, self._specs[weight], numpy.random.default_rng(zlib.crc32(weight.encode())))
            if self.weight_format.is_int8(weight.removesuffix(".weight")):
                drawn, self._drawn[f"{weight}_scale"] = quantize_rows(drawn)
            self._drawn[weight] = drawn
        return self._drawn[name]


class Fixture:
    """A model of one layer with some `sizes` changed, and requests of the given `lengths`.

    The `last` tokens of each request come in a second step.
    With a `shard`, every tensor-parallel rank must run it at once, and the KV cache is sharded if the engine's is.
    """

    def __init__(
        self, setup: TrialSetup, lengths: list[int], shard: Shard = _ALONE, last: int = _DECODED, /, **sizes: Any
    ) -> None:
        precision, self.lengths, self._last = setup.precision, lengths, last
        self.longest, self.queries_each = max(lengths), _DECODED  # what the steps' batches promise
        self._sharing = min(shard.count, setup.engine.decode_context_parallel_size)
        self.config = replace(setup.config, num_layers=1, **sizes)
        checkpoint = SeededCheckpoint(self.config, precision.weight_format)
        engine = EngineSpec(
            decode_context_parallel_size=self._sharing,
            int8_kv_cache=precision.int8_kv_cache,
            int8_indexer_cache=precision.int8_indexer_cache,
            max_num_batched_tokens=sum(lengths),
        )
        self.context = LoadContext(checkpoint, setup.device, precision.dtype, setup.kernels, shard, Shard(), engine)
        self.judge = Judge(checkpoint, precision)
        self._generator = torch.Generator().manual_seed(0)
        # Blocks in descending order, in a table of the full width. Nobody owns the first block or the last.
        block = PAGE * self._sharing
        blocks = -(-max(lengths) // block)
        self._blocks = len(lengths) * blocks + 2
        width = max(blocks, self.config.max_position_embeddings // block) + 1
        self._table = torch.zeros(len(lengths) + 1, width, dtype=torch.int32)  # the last row is the padding's
        self._table[:-1, :blocks] = torch.arange(self._blocks - 2, 0, -1).view(-1, blocks)
        self._request = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        self.positions = positions(lengths)
        self.is_decoded = self.positions >= (torch.tensor(lengths) - last)[self._request]
        of_token = self._table[self._request, self.positions // block]
        is_here = self.positions // PAGE % self._sharing == shard.rank % self._sharing
        self._slots = torch.where(is_here, of_token * PAGE + self.positions % PAGE, -1)
        self._indexer_slots = of_token * block + self.positions % block
        self._caches: list[tuple[Tensor, Tensor]] = []  # each one's memory, and the slots that may be written

    def random(self, width: int) -> Tensor:
        """A row for each token, exact in the model's dtype."""
        return self.judge.precision.round(torch.randn(sum(self.lengths), width, generator=self._generator))

    def on_device(self, x: Tensor) -> Tensor:
        return x.to(self.context.dtype if x.is_floating_point() else x.dtype).to(self.context.device)

    def build(self, kind: Callable[..., Built], block: str, **options: Any) -> Built:
        registered = get_current_vllm_config().compilation_config.static_forward_context
        before = dict(registered)
        try:
            module = kind(self.context, f"model.{block}", **options)
        finally:  # else vLLM would allocate these caches too
            registered.clear()
            registered.update(before)
        for cache in module.modules():
            if isinstance(cache, PagedCache):
                self._allocate(cache)
        return module

    def _allocate(self, cache: PagedCache) -> None:
        """With a spare page in front, where slot -1 could land."""
        per_block, slots = (self._sharing, self._indexer_slots) if isinstance(cache, IndexerCache) else (1, self._slots)
        shape = 1 + self._blocks * per_block, PAGE, 1, cache.width
        memory = torch.zeros(shape, dtype=cache.dtype, device=self.context.device)
        cache.kv_cache = (memory[1:],)
        self._caches.append((memory, slots[slots >= 0]))

    def steps(self, split: tuple[bool, bool] = (False, False)) -> Iterator[tuple[Step, Tensor]]:
        """Every request's first chunk, then the rest with padding. With each, the tokens that its rows hold."""
        planner, lengths, shard = StepPlanner(self.context), torch.tensor(self.lengths), self.context.tp_shard
        for is_decode, is_split in zip((False, True), split, strict=True):
            rows, padding = (self.is_decoded == is_decode).nonzero()[:, 0], _DECODED * is_decode
            batch = self._batch(rows, lengths if is_decode else lengths - self._last, padding)
            rows = torch.cat([rows, rows.new_zeros(padding)])
            tokens = TokenLayout(len(rows), shard, is_split)
            yield planner(batch, self.on_device(self.positions[rows]), tokens), rows

    def _batch(self, rows: Tensor, known: Tensor, padding: int) -> PagedBatch:
        counts = self._request[rows].bincount().tolist()
        sizes = [Size(queries, keys, is_exact=True) for queries, keys in zip(counts, known.tolist(), strict=True)]
        as_in_a_graph = padding and self._last == _DECODED
        sizes += [Size(padding, 0)] * bool(as_in_a_graph)
        table, first = self._table[: len(sizes)], 0
        if self.context.kernels.split_tokens and self.context.tp_shard.count == 1:
            # As a rank sees a request whose queries are all on other ranks.
            sizes, table, first = [Size(0, 0), *sizes], torch.cat([torch.zeros_like(table[:1]), table]), 1
        counts, lengths = [size.queries for size in sizes], [size.keys for size in sizes]
        if not padding:  # the first request seems to be decoding, and too long to fetch its pages
            sizes[first] = Size(counts[first], sys.maxsize)
        slots = torch.cat([self._slots[rows], torch.full((padding,), -1)])
        parts = torch.tensor(counts).cumsum(0), torch.tensor(lengths), table, slots
        ends, key_lengths, table, slots = (self.on_device(part.int()) for part in parts)
        batch = PagedBatch(ends, key_lengths, table, slots, self.longest)
        return replace(batch, queries_each=self.queries_each) if as_in_a_graph else replace(batch, sizes=sizes)

    def in_order(self, first: Tensor, second: Tensor) -> Tensor:
        """The two steps' results, as whole sequences on the CPU."""
        rows = torch.cat([first.cpu(), second.cpu()[:-_DECODED]])
        rows = rows[self.is_decoded.int().argsort(stable=True).argsort()]
        return rows.float() if rows.is_floating_point() else rows

    def stray_writes(self, block: str) -> Measure:
        strays = any(m.cpu().flatten(0, 2).index_fill(0, PAGE + slots, 0).any() for m, slots in self._caches)
        symptom = "padding, which has slot -1, was written to the cache"
        errors = torch.tensor([torch.inf if strays else 0.0])
        return Measure(block, "cache", errors, self.judge.floored(torch.zeros(1)), symptom)
