"""The modelled step away from the targets' point. Each set-up starts one engine, for all of its points."""

from dataclasses import replace
from typing import Any

from tqdm import tqdm

from longcat_ascend.bench.cost import DISPATCH_SECONDS, seconds
from longcat_ascend.bench.report import Step
from longcat_ascend.bench.tracing import Deployment, Point, Traces, trace
from longcat_ascend.bench.work import Routing, ops_of
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.spec.chips import CHIPS, GIB

TITLES = {
    "context": "Decode against context, batch 1, ms a step",
    "batch": "Decode against batch, 4K context, ms a step",
    "prefill": "One prefill chunk, ms",
    "setups": "Set-ups, serial ms a decode step",
    "start_up": "Start-up of one device, without the disk",
}

_BASE = Deployment(PUBLISHED)
_SETUPS = {
    "8 x A3": _BASE,
    "8 x A3, expert parallel": replace(_BASE, expert_parallel=True),
    "8 x A3, MTP": replace(_BASE, mtp=True),
    "8 x A3, host tables": replace(_BASE, tables="host"),
    "8 x A3, W8A8": replace(_BASE, w8a8=True),
    "8 x A3, W8A8, int8 caches": replace(_BASE, w8a8=True, int8_caches=True),
    "8 x A2": replace(_BASE, chip="A2"),
    "8 x A2-32GB": replace(_BASE, chip="A2-32GB"),
    "2 x A2, host tables": replace(_BASE, chip="A2", devices=2, tables="host"),
    "1 x A2, W8A8, host tables": replace(_BASE, chip="A2", devices=1, w8a8=True, tables="host"),
}
_MAIN, _EXPERT_PARALLEL, *_ = _SETUPS
_EVERYWHERE = {"batch_1_at_4K": Point(), "batch_1_at_128K": Point(context=131072), "batch_16_at_4K": Point(16)}
_CONTEXTS = [Point(context=tokens) for tokens in (1024, 4096, 32768, 131072, 524288, 983040)]
_BATCHES = [Point(batch) for batch in (1, 4, 16, 64, 256)]
_CHUNKS = [Point(1, tokens, tokens) for tokens in (128, 1024, 4096)]
_CHUNKS += [Point(1, 131072, tokens) for tokens in (512, 2048, 8192)] + [Point(1, 983040, 8192)]


def sweep() -> dict[str, list[dict[str, Any]]]:
    extra = {_MAIN: _CONTEXTS + _BATCHES + _CHUNKS, _EXPERT_PARALLEL: _BATCHES}
    traces = {
        name: trace(deployment, list(dict.fromkeys([*_EVERYWHERE.values(), *extra.get(name, [])])))
        for name, deployment in tqdm(_SETUPS.items(), "Tracing", unit="engine", disable=None)
    }

    def step(name: str, point: Point) -> Step:
        return Step.of(_SETUPS[name], point, traces[name])

    def serial(name: str, point: Point) -> float | None:
        return step(name, point).time().serial if point in traces[name].steps else None

    return {
        "context": [{"context": point.context} | _beside_recipe(step(_MAIN, point)) for point in _CONTEXTS],
        "batch": [
            {"batch": point.batch}
            | _beside_recipe(step(_MAIN, point))
            | {"expert_parallel": serial(_EXPERT_PARALLEL, point)}
            for point in _BATCHES
        ],
        "prefill": [_chunk(step(_MAIN, point)) for point in _CHUNKS],
        "setups": [
            {"setup": name, "launches_in_a_layer": step(name, Point()).counts.ops_per_layer}
            | {column: serial(name, point) for column, point in _EVERYWHERE.items()}
            for name in _SETUPS
        ],
        "start_up": [{"setup": name} | _start_up(_SETUPS[name], traces[name]) for name in _SETUPS],
    }


def _beside_recipe(step: Step) -> dict[str, Any]:
    time, pessimistic = step.time(), step.time(pessimistic=True)
    whole = step.point.prefill in (0, step.point.context)  # the recipe has no chunked prefill
    recipe = step.recipe().time().serial if whole else None
    return {"serial": time.serial, "ahead": time.ahead, "pessimistic": pessimistic.serial, "recipe": recipe}


def _chunk(step: Step) -> dict[str, Any]:
    times, tokens = _beside_recipe(step), step.point.prefill
    speed = round(1e3 * tokens / times["serial"])
    return {"tokens": tokens, "ending_at": step.point.context} | times | {"tokens_a_second": speed}


def _start_up(deployment: Deployment, traces: Traces) -> dict[str, Any]:
    routing, chip = Routing.of(deployment.sizes), CHIPS[deployment.chip]
    loading, warm_up = (ops_of(events, routing) for events in (traces.loading, traces.warm_up))
    loading_seconds, warm_up_seconds = (
        sum(seconds(op, chip) + DISPATCH_SECONDS * op.is_dispatched for op in ops) for ops in (loading, warm_up)
    )
    return {
        "GiB_copied": sum(op.host_bytes for op in loading) / GIB,
        "loading_launches": sum(op.is_dispatched for op in loading),
        "loading_seconds": loading_seconds,
        "warm-up_seconds": warm_up_seconds,
    }
