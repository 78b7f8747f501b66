"""The project's speed targets, at the published sizes on 8 A3 devices in bfloat16, and whether each is met."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Any

from longcat_ascend.bench import summary
from longcat_ascend.bench.answer import CAUTIOUS_TOKENS_PER_STEP, PAPER_TOKENS_PER_STEP, beside_the_recipe
from longcat_ascend.bench.tracing import Point, TracedEngine, on_emulator
from longcat_ascend.bench.work import ops_of
from longcat_ascend.bench.workloads import Profile, TracedStep, Workload, profile
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.spec import op_times
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.routing import Routing

PLAIN = TracedEngine(PUBLISHED, EngineSpec(tensor_parallel_size=8))
MTP = replace(PLAIN, spec=replace(PLAIN.spec, draft_tokens=3))
DATA_PARALLEL = replace(PLAIN, spec=EngineSpec(data_parallel_size=8, enable_expert_parallel=True, draft_tokens=3))
SHARDED = replace(MTP, spec=replace(MTP.spec, decode_context_parallel_size=8))

_4K, _32K, _128K = 4096, 32_768, 131_072
_ONE, _SHORT_PROMPT, _LONG_PROMPT = Workload(1, _4K), Workload(1, _4K, _4K), Workload(1, _128K, _128K)
_SLOWEST_MS_A_TOKEN = 20  # throughput counts only while each user gets tokens this fast
_ROUND_BATCH = 64
_HOST_POINTS = (Point(1, 1024), Point(32, 1024))


@dataclass(frozen=True)
class Target:
    what: str
    unit: str
    target: float
    result: float
    is_floor: bool = False
    cautious: float | None = None  # at 2.0 tokens a step
    recipe: dict[str, float | None] = field(default_factory=dict)
    device_ms: dict[str, float] | None = None  # by kind of op, each alone: the profile that bounds the result

    @property
    def is_met(self) -> bool:
        return self.result >= self.target if self.is_floor else self.result <= self.target


def fullest(engine: TracedEngine, context: int) -> Workload:
    """As many requests as the engine holds, up to 256."""
    return Workload(min(engine.budget.requests_at_once(context), 256), context)


def judge() -> dict[str, Any]:
    plain = profile(PLAIN, [_ONE, _SHORT_PROMPT, _LONG_PROMPT])
    mtp = profile(MTP, [_ONE, _LONG_PROMPT, _LONG_PROMPT.returning(MTP)])
    many = _fastest(DATA_PARALLEL, (_4K, _32K, _128K))
    sharded = profile(SHARDED, [fullest(SHARDED, _128K), _LONG_PROMPT])
    (step, by_prefill, returning), (full, sharded_prompt) = mtp.values(), sharded.values()
    token, cautious = (step.total_ms() / tokens for tokens in (PAPER_TOKENS_PER_STEP, CAUTIOUS_TOKENS_PER_STEP))
    later, sooner = sharded_prompt.ttft_ms / by_prefill.ttft_ms, by_prefill.ttft_ms / returning.ttft_from_host_cache_ms
    targets = [
        _latency("One request at 4K, a plain step", 6.0, plain[_ONE]),
        replace(_latency("The same, a token with MTP", 2.5, step), result=token, cautious=cautious),
        *map(_throughput, ["data parallel"] * 3, (24_000, 18_000, 6_000), many),
        _latency("First token of a 4K prompt", 70, plain[_SHORT_PROMPT]),
        _latency("First token of a 128K prompt", 3500, plain[_LONG_PROMPT]),
        Target(
            "Conversations of 128K in a sharded cache (counted)", "requests", 36, full.workload.batch, is_floor=True
        ),
        _throughput("sharded cache", 4500, full),
        Target("First token at 128K, sharded over unsharded", "times", 1.25, later),
        Target("First token at 128K, by prefill over from the host cache", "times", 10, sooner, is_floor=True),
    ]
    return {
        "all_met": all(target.is_met for target in targets),
        "targets": [asdict(target) | {"verdict": "met" if target.is_met else "missed"} for target in targets],
    }


def _fastest(engine: TracedEngine, contexts: Sequence[int]) -> list[Profile]:
    """At each context, the engine full, or with a few requests less if they would need a larger graph."""
    loads = [fullest(engine, context) for context in contexts]
    pairs = [(load, replace(load, batch=load.batch // _ROUND_BATCH * _ROUND_BATCH or load.batch)) for load in loads]
    profiles = profile(engine, [load for pair in pairs for load in pair])
    return [max((profiles[load] for load in pair), key=lambda each: each.tokens_per_second(1)) for pair in pairs]


def _latency(what: str, most: float, ours: Profile) -> Target:
    result = ours.ttft_ms if ours.workload.prefill else ours.total_ms()
    return Target(what, "ms", most, result, recipe=beside_the_recipe(ours), device_ms=_by_kind(ours))


def _throughput(layout: str, least: float, ours: Profile) -> Target:
    def speed(tokens_per_step: float) -> float:
        is_prompt = ours.total_ms() / tokens_per_step <= _SLOWEST_MS_A_TOKEN
        return ours.tokens_per_second(tokens_per_step) if is_prompt else 0

    what = f"{ours.workload.batch} requests at {ours.workload.context // 1024}K, MTP, {layout}"
    cautious = ours.tokens_per_second(CAUTIOUS_TOKENS_PER_STEP)
    return Target(
        what,
        "tokens/s",
        least,
        speed(PAPER_TOKENS_PER_STEP),
        is_floor=True,
        cautious=cautious,
        device_ms=_by_kind(ours),
    )


def _by_kind(ours: Profile) -> dict[str, float]:
    """Without core limits, so that the figures do not depend on how the streams divide the device."""
    routing, chip = Routing.of(ours.engine.config), CHIPS[ours.engine.chip]
    steps = [
        TracedStep(ops_of((replace(event, cores=None) for event in step.events), routing, chip), step.repeats)
        for step in ours.steps
    ]
    return {row.name: row.modelled_ms for row in summary.rows(steps, summary.kind)}


def host_time() -> list[dict[str, Any]]:
    """A decode step replays a graph, so its Python time does not depend on the number of layers."""
    return [
        {
            "drafts": engine.spec.draft_tokens,
            "batch": point.batch,
            "measured_ms": 1e3 * seconds,
            "modelled_ms": 1e3 * op_times.python_seconds(point.batch, bool(engine.spec.draft_tokens)),
        }
        for engine in (PLAIN, MTP)
        for point, seconds in on_emulator(replace(engine, traced_layers=1), "time_python", _HOST_POINTS).items()
    ]
