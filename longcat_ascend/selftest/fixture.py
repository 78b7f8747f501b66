"""What one block needs to run outside an engine: seeded weights, caches, and steps like the runner's."""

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
from longcat_ascend.model.attention.paged_cache import PagedBatch, PagedCache
from longcat_ascend.model.attention.step import Step, StepPlanner
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import Shard
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions
from longcat_ascend.spec.limits import PAGE

Built = TypeVar("Built", bound=nn.Module)
_DECODED = 4  # tokens of each request in the second step, as with three drafts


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
    """A model of one layer with some `sizes` changed, and requests of the given `lengths`."""

    def __init__(self, setup: TrialSetup, lengths: list[int], **sizes: Any) -> None:
        precision, self.lengths = setup.precision, lengths
        self.config = replace(setup.config, num_layers=1, **sizes)
        checkpoint = SeededCheckpoint(self.config, precision.weight_format)
        engine = EngineSpec(
            int8_kv_cache=precision.int8_kv_cache,
            int8_indexer_cache=precision.int8_indexer_cache,
            max_num_batched_tokens=sum(lengths),
        )
        self.context = LoadContext(checkpoint, setup.device, precision.dtype, setup.kernels, Shard(), Shard(), engine)
        self.judge = Judge(checkpoint, precision)
        self._generator = torch.Generator().manual_seed(0)
        # Pages in descending order. Nobody owns the first or the last; the table's last row is the padding's.
        pages = -(-max(lengths) // PAGE)
        width = max(pages, self.config.max_position_embeddings // PAGE if setup.thorough else 0) + 1
        self._pages = len(lengths) * pages + 2
        self._table = torch.zeros(len(lengths) + 1, width, dtype=torch.int32)
        self._table[:-1, :pages] = torch.arange(self._pages - 2, 0, -1).view(-1, pages)
        self._request = torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))
        self.positions = positions(lengths)
        self._is_decoded = self.positions >= (torch.tensor(lengths) - _DECODED)[self._request]
        self._slots = self._table[self._request, self.positions // PAGE] * PAGE + self.positions % PAGE
        self._caches: list[Tensor] = []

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
            if isinstance(cache, PagedCache):  # with a spare page in front, where slot -1 could land
                memory = torch.zeros(
                    1 + self._pages, PAGE, 1, cache.width, dtype=cache.dtype, device=self.context.device
                )
                cache.kv_cache = (memory[1:],)
                self._caches.append(memory)
        return module

    def steps(self) -> Iterator[tuple[Step, Tensor]]:
        """Every request's first chunk, then a decode step with padding. With each, the tokens that its rows hold."""
        planner, lengths, is_decoded = StepPlanner(self.context), torch.tensor(self.lengths), self._is_decoded
        for wanted, known, padding in ((~is_decoded, lengths - _DECODED, 0), (is_decoded, lengths, _DECODED)):
            rows = wanted.nonzero()[:, 0]
            counts = [*self._request[rows].bincount().tolist(), *[padding] * bool(padding)]
            parts = (
                torch.tensor(counts).cumsum(0),
                torch.tensor([*known.tolist(), 0][: len(counts)]),
                self._table[: len(counts)],
                torch.cat([self._slots[rows], torch.full((padding,), -1)]),
            )
            ends, key_lengths, table, slots = (self.on_device(part.int()) for part in parts)
            if self.context.kernels.split_tokens:  # a rank then sees requests whose queries are all on other ranks
                ends, key_lengths, table = (torch.cat([torch.zeros_like(x[:1]), x]) for x in (ends, key_lengths, table))
            rows = torch.cat([rows, rows.new_zeros(padding)])
            batch = PagedBatch(ends, key_lengths, table, slots, longest=max(self.lengths))
            yield planner(batch, self.on_device(self.positions[rows])), rows

    def in_order(self, first: Tensor, second: Tensor) -> Tensor:
        """The two steps' results, as whole sequences on the CPU."""
        rows = torch.cat([first.cpu(), second.cpu()[:-_DECODED]])
        rows = rows[self._is_decoded.int().argsort(stable=True).argsort()]
        return rows.float() if rows.is_floating_point() else rows

    def stray_writes(self, block: str) -> Measure:
        unused = torch.ones((1 + self._pages) * PAGE, dtype=torch.bool).index_fill_(0, PAGE + self._slots, False)
        strays = sum(int(memory.cpu().flatten(0, 2)[unused].count_nonzero()) for memory in self._caches)
        symptom = "padding, which has slot -1, was written to the cache"
        errors = torch.tensor([torch.inf if strays else 0.0])
        return Measure(block, "cache", errors, self.judge.floored(torch.zeros(1)), symptom)
