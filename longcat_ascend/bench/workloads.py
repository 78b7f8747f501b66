"""What users ask of an engine, and the few traced steps that stand for it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

from longcat_ascend.bench import stock
from longcat_ascend.bench.cost import StepTime, step_time
from longcat_ascend.bench.tracing import Point, TracedEngine, trace
from longcat_ascend.bench.work import Op, ops_of
from longcat_ascend.emulator.trace import Event
from longcat_ascend.errors import UserError
from longcat_ascend.spec import op_times
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.routing import Routing

_SAMPLED_CHUNKS = 4  # beside the first. Between them, a chunk's time grows nearly in a straight line


@dataclass(frozen=True)
class Workload:
    """`batch` requests in the whole engine, which each hold `context` tokens.

    They decode one step or, if `prefill` is given, compute that many of their last tokens.
    """

    batch: int = 1
    context: int = 4096
    prefill: int = 0

    def points(self, engine: TracedEngine) -> dict[Point, float]:
        """In order, each with the number of steps that it stands for."""
        requests, chunk = math.ceil(self.batch / engine.spec.data_parallel_size), engine.spec.chunk
        if not self.prefill:
            return {Point(requests, self.context): 1}
        if self.prefill <= chunk:
            together = min(requests, chunk // self.prefill)
            counts = {together: requests // together, requests % together: 1}
            return {Point(batch, self.context, self.prefill): steps for batch, steps in counts.items() if batch}
        whole, rest = divmod(self.prefill, chunk)
        start = self.context - self.prefill
        points = {Point(1, start + (n + 1) * chunk, chunk): steps * requests for n, steps in _samples(whole).items()}
        return points | ({Point(1, self.context, rest): requests} if rest else {})

    def returning(self, engine: TracedEngine) -> "Workload":
        """One of its conversations, sent again. A prefix cache holds all of it but the last block."""
        return Workload(1, self.context, (self.context - 1) % engine.budget.block_tokens() + 1)

    def check(self, engine: TracedEngine) -> None:
        """All that can be refused without waiting for an engine."""
        longest, spec = engine.config.max_position_embeddings, engine.spec
        if self.context > longest:
            raise UserError(f"A context of {self.context} is past this model's {longest} positions. Shorten it.")
        if self.prefill > self.context:
            raise UserError(f"A prompt of {self.prefill} tokens is longer than its context. Raise --context.")
        if self.batch > spec.max_num_seqs * spec.data_parallel_size:
            raise UserError(
                f"{self.batch} requests are more than --max-num-seqs {spec.max_num_seqs} on each of "
                f"{spec.data_parallel_size} data-parallel ranks. Lower --batch."
            )
        held = min(engine.max_model_len, engine.budget.longest_context())
        if (needed := max(self.context, engine.max_model_len)) > held:
            raise UserError(
                f"This engine holds a context of {held:,} tokens, not {needed:,}. "
                "See what `longcat-ascend plan` suggests."
            )
        if self.batch > (room := engine.budget.requests_at_once(self.context)):
            raise UserError(
                f"{self.batch} requests of {self.context:,} tokens do not fit: this engine holds {room}. "
                "Lower --batch or --context, or see what `longcat-ascend plan` suggests."
            )


def _samples(count: int) -> dict[int, float]:
    """Some of `count` chunks, weighted so that those between them are interpolated."""
    spread = (1 + round(n * (count - 2) / (_SAMPLED_CHUNKS - 1)) for n in range(_SAMPLED_CHUNKS))
    weights = dict.fromkeys(sorted({0, *(number for number in spread if number < count)}), 1.0)
    for before, after in pairwise(weights):
        weights[before] += (after - before - 1) / 2
        weights[after] += (after - before - 1) / 2
    return weights


@dataclass(frozen=True)
class TracedStep:
    ops: list[Op]
    repeats: float = 1
    events: Sequence[Event] = ()  # that `ops` were priced from

    @cached_property
    def time(self) -> StepTime:
        return step_time(self.ops)


@dataclass(frozen=True)
class Profile:
    engine: TracedEngine
    workload: Workload
    steps: list[TracedStep]

    @property
    def step_count(self) -> int:
        return round(sum(step.repeats for step in self.steps))

    def total_ms(self, figure: str = "step_ms") -> float:
        return sum(step.repeats * getattr(step.time, figure) for step in self.steps)

    @property
    def ttft_ms(self) -> float:
        """Until the last request's first token. Nothing hides the host's work for the first chunk."""
        return self.total_ms() + self.steps[0].time.alone_ms - self.steps[0].time.step_ms

    @property
    def ttft_from_host_cache_ms(self) -> float:
        """With the cached prefix in host memory. The scheduler spends an empty step on starting the copy."""
        cached = self.workload.context - self.workload.prefill
        empty_step = 1e3 * op_times.python_seconds(1, bool(self.engine.spec.draft_tokens))
        return empty_step + self.engine.estimate.reload_ms(cached) + self.ttft_ms

    def tokens_per_second(self, tokens_per_step: float) -> float:
        return 1e3 * self.workload.batch * tokens_per_step / self.total_ms()


def profile(engine: TracedEngine, workloads: Sequence[Workload]) -> dict[Workload, Profile]:
    """One engine is started for them all."""
    for workload in workloads:
        workload.check(engine)
    traces = trace(engine, [point for workload in workloads for point in workload.points(engine)])
    routing = stock.routing(engine.config) if engine.stock else Routing.of(engine.config)

    def step(point: Point, repeats: float) -> TracedStep:
        python = op_times.python_seconds(point.batch, has_drafts=bool(engine.spec.draft_tokens))
        first = Op("python", "vLLM's scheduler and runner", "vllm.python", host_seconds=python)
        return TracedStep([first, *ops_of(traces[point], routing, CHIPS[engine.chip])], repeats, traces[point])

    return {each: Profile(engine, each, [step(*item) for item in each.points(engine).items()]) for each in workloads}
