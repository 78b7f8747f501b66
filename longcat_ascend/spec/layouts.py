"""The ways to spread the model over some devices, compared for a load."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import product
from typing import Any

from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import Chip
from longcat_ascend.spec.limits import check_sizes
from longcat_ascend.spec.memory import MemoryBudget
from longcat_ascend.spec.speed import SpeedEstimate

TENSOR_PARALLEL, SHARDED, DATA_PARALLEL, REPLICAS = "tensor parallel", "sharded KV cache", "data parallel", "replicas"
GIVES_UP = {
    TENSOR_PARALLEL: "Every device holds the whole KV cache, so it holds the fewest conversations.",
    SHARDED: "Each attention needs two more exchanges between devices, and the indexer cache stays whole.",
    DATA_PARALLEL: "A prompt prefills on fewer devices and stalls the other ranks. Each rank has its own prefix cache.",
    REPLICAS: "Each replica repeats the weights and prefills on fewer devices. They need a balancer in front.",
}
_MAX_NUM_SEQS = 512  # with three drafts each, they fill a default step
_WIDEST = 16  # tensor parallel beyond this leaves a node of any chip


@dataclass(frozen=True)
class Load:
    requests: int  # at once
    context: int  # tokens in each


@dataclass(frozen=True)
class Layout:
    """`replicas` servers, each one engine, under a load."""

    budget: MemoryBudget
    replicas: int
    load: Load
    chip: Chip

    @property
    def kind(self) -> str:
        engine = self.budget.engine
        if self.replicas > 1:
            return REPLICAS
        if engine.data_parallel_size > 1:
            return DATA_PARALLEL
        return SHARDED if engine.decode_context_parallel_size > 1 else TENSOR_PARALLEL

    @property
    def holds(self) -> int:
        return self.replicas * self.budget.requests_at_once(self.load.context)

    @property
    def running(self) -> int:
        """In each replica: its part of the load, or as much of that as fits."""
        return math.ceil(min(self.load.requests, self.holds) / self.replicas)

    @cached_property
    def speed(self) -> SpeedEstimate:
        return SpeedEstimate(self.budget, self.chip)

    @cached_property
    def tokens_per_second(self) -> float:
        busy = min(self.load.requests, self.holds) / self.running
        return busy * self.speed.tokens_per_second(self.running, self.load.context)

    def merit(self) -> tuple[float, ...]:
        """Holding the load comes first, then decode speed, then the first token. Else the most that is held."""
        first_token = self.speed.prefill_ms(self.load.context)
        return min(self.holds, self.load.requests), round(self.tokens_per_second, -1), -first_token


def compare(asked: MemoryBudget, given: Mapping[str, Any], devices: int, chip: Chip, load: Load) -> list[Layout]:
    """The best layout of each kind that holds a request at all, best first. `given` settings are kept."""
    best: dict[str, Layout] = {}
    for layout in sorted(_layouts(asked, given, devices, chip, load), key=Layout.merit, reverse=True):
        best.setdefault(layout.kind, layout)
    return list(best.values())


def _layouts(asked: MemoryBudget, given: Mapping[str, Any], devices: int, chip: Chip, load: Load) -> Iterator[Layout]:
    sizes = [1 << power for power in range(devices.bit_length())]
    for tensor, data, is_sharded in product(sizes, sizes, (False, True)):
        if tensor * data > devices or tensor > min(_WIDEST, chip.devices_in_a_node) or (is_sharded and tensor == 1):
            continue
        replicas = devices // (tensor * data)
        shape = {
            "tensor_parallel_size": tensor,
            "data_parallel_size": data,
            "decode_context_parallel_size": tensor if is_sharded else 1,
        }
        if any(given.get(name, size) != size for name, size in shape.items()):
            continue
        budget = asked.changed(**shape, enable_expert_parallel=data > 1)
        needed = min(math.ceil(load.requests / (replicas * data)), _MAX_NUM_SEQS, budget.engine.chunk)
        budgets = [budget]  # more slots take memory from the cache, so they do not always help
        if needed > budget.engine.max_num_seqs and "max_num_seqs" not in given:
            budgets.insert(0, budget.changed(max_num_seqs=needed))
        with suppress(UserError):
            check_sizes(budget.config, budget.engine)
            choices = (Layout(one, replicas, load, chip) for each in budgets for one in _ever_roomier(each, given))
            if (layout := max(choices, key=lambda layout: min(layout.holds, load.requests))).holds:
                yield layout


def _ever_roomier(budget: MemoryBudget, given: Mapping[str, Any]) -> Iterator[MemoryBudget]:
    """The fastest first. Then the tables move to the host, and then the full context displaces the token split."""
    yield budget.placed()
    if budget.engine.ngram_tables == "auto":
        budget = budget.changed(ngram_tables="host")
        yield budget.placed()
    longest = budget.changed(max_model_len=given.get("max_model_len", budget.config.max_position_embeddings)).placed()
    if not longest.may_split_tokens:
        yield longest
