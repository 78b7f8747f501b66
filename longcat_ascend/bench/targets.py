"""The project's speed targets, at the published sizes on 8 A3 devices, and whether each is met."""

from dataclasses import asdict, dataclass, replace
from typing import Any

from longcat_ascend.bench import reference as benchmark
from longcat_ascend.bench.cost import StepTime
from longcat_ascend.bench.report import MTP_TOKENS_PER_STEP, Step, trace_step
from longcat_ascend.bench.summary import Counts
from longcat_ascend.bench.tracing import Deployment, Point, on_emulator, trace
from longcat_ascend.checkpoint.presets import PUBLISHED

_DECODE, _LONG, _PREFILL = Point(), Point(context=131072), Point(context=1024, prefill=1024)
_HOST_POINTS = (Point(256, 1024), Point(256, 16384))
_FLAT = 1.25  # what the word allows, as it does for the decode step
_MODELING_FILE_MS = 325  # a token of the wide preset, past 2,048 tokens


@dataclass(frozen=True)
class Target:
    what: str
    how: str
    at_most: float
    result: float | None
    host_ahead: float | None = None

    @property
    def verdict(self) -> str:
        if self.result is None:
            return "not run"
        if self.result <= self.at_most:
            return "met"
        only_ahead = self.host_ahead is not None and self.host_ahead <= self.at_most
        return "missed; met only with the host ahead" if only_ahead else "missed"


def counted(plain: Counts, mtp: Counts) -> list[Target]:
    syncs = max(plain.host_syncs_per_step, mtp.host_syncs_per_step)
    outside = max(plain.our_ops_outside_graph, mtp.our_ops_outside_graph)
    return [
        Target("Launches in a layer", "counted", 45, plain.ops_per_layer),
        Target("Collectives in a layer", "counted", 4, plain.collectives_per_layer),
        Target("Launches for the n-gram embedding", "counted", 15, plain.ngram_ops),
        Target("Host syncs in a step, with MTP too", "counted", 0, syncs),
        Target("Our launches outside the graph, with MTP too", "counted", 5, outside),
    ]


def _ratio(what: str, at_most: float, ours: StepTime, base: StepTime, tokens: float = 1) -> Target:
    return Target(what, "modelled", at_most, ours.serial / tokens / base.serial, ours.ahead / tokens / base.ahead)


def host_time() -> list[dict[str, Any]]:
    """Our hooks run once a step whatever the depth, so one layer will do. Then every request's cache fits."""
    deployment = Deployment(PUBLISHED | {"num_layers": 1})
    medians = on_emulator(deployment, "time_our_hooks", _HOST_POINTS)
    return [
        {"batch": point.batch, "context": point.context, "measured_ms": 1e3 * median}
        for point, median in zip(_HOST_POINTS, medians, strict=True)
    ]


def reference(full_size: bool) -> dict[str, Any]:
    measured = {"wide": benchmark.measure_speed()} | ({"full size": benchmark.measure_full_size()} if full_size else {})
    return {name: asdict(measurement) for name, measurement in measured.items()}


def judge(full_size: bool) -> dict[str, Any]:
    deployment, points = Deployment(PUBLISHED), (_DECODE, _LONG, _PREFILL)
    traces = trace(deployment, points)
    decode, long, prefill = (Step.of(deployment, point, traces) for point in points)
    mtp = trace_step(replace(deployment, mtp=True), _DECODE)
    times = {"recipe, decode": decode.recipe().time(), "recipe, prefill": prefill.recipe().time()}
    for name, step in {"decode": decode, "MTP": mtp, "decode at 128K": long, "prefill": prefill}.items():
        times |= {name: step.time(), f"{name}, pessimistic": step.time(pessimistic=True)}
    short_ms, long_ms = (row["measured_ms"] for row in host_time())
    cpu = reference(full_size)
    recipe, peak = times["recipe, decode"], cpu["full size"]["peak_memory_gib"] if full_size else None
    found = [
        *counted(decode.counts, mtp.counts),
        _ratio("Decode step over the recipe's", 0.8, times["decode"], recipe),
        _ratio("A token with MTP over the recipe's step", 1 / 3, times["MTP"], recipe, MTP_TOKENS_PER_STEP),
        _ratio("Decode step at 128K over that at 4K", 1.25, times["decode at 128K"], times["decode"]),
        _ratio("Prefill of 1K over the recipe's", 0.75, times["prefill"], times["recipe, prefill"]),
        Target("Our host ms in a step at batch 256", "measured", 0.2, max(short_ms, long_ms)),
        Target("The same at 16K over that at 1K", "measured", _FLAT, long_ms / short_ms),
        Target("Reference, CPU ms a token", "measured", _MODELING_FILE_MS / 50, cpu["wide"]["cpu_ms_per_token"]),
        Target("Reference at full size, peak GiB", "measured", 16, peak),
    ]
    return {
        "all_met": not any(target.verdict.startswith("missed") for target in found),
        "targets": [asdict(target) | {"verdict": target.verdict} for target in found],
        "modelled": {name: time.figures() for name, time in times.items()},
    }
