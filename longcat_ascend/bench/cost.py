"""The cost model: how long each op takes alone, and how long a step takes when streams and the host work together."""

import math
from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from longcat_ascend.bench.work import LAUNCHES, OUTPUT_WAIT, Op
from longcat_ascend.spec.chips import (
    COMPUTE_EFFICIENCY,
    LAUNCH_SECONDS,
    LINK_EFFICIENCY,
    MEMORY_EFFICIENCY,
    PCIE,
    Chip,
)

DISPATCH_SECONDS = 46e-6  # the recipe's eager step over its launches: 43.2 ms / 940
_REPEATS = 3  # by the last, the host has run as far ahead as it can
_INSTANT = 1e-12

# The paper's measured operator times (arXiv 2608.01662), in seconds, for 4 queries and for 2,048.
_PAPER_QUERIES = (4, 2048)
_PAPER_ATTENTION, _PAPER_TOPK = (0.10e-3, 6.0e-3), 2048
_PAPER_INDEXER = (
    {4096: 0.034e-3, 131072: 0.154e-3, 1048576: 0.93e-3},
    {0: 0.0, 32768: 5.9e-3, 131072: 24e-3, 1048576: 193e-3},
)


class Demand(NamedTuple):
    """The seconds for which an op would keep each resource busy."""

    compute: float
    memory: float
    link: float


@dataclass(frozen=True)
class Span:
    op: Op
    issued: float  # when the host's call returned
    start: float
    end: float


@dataclass(frozen=True)
class StepTime:
    """In milliseconds, all modelled."""

    device: float  # if the host cost nothing
    host: float  # dispatch alone
    ahead: float  # the host dispatches while the device works, until a sync

    @property
    def serial(self) -> float:
        """Dispatch is added to the device's time. Targets are judged by this figure."""
        return self.device + self.host

    def figures(self) -> dict[str, float]:
        return {"device_ms": self.device, "dispatch_ms": self.host, "serial_ms": self.serial, "ahead_ms": self.ahead}


def demand(op: Op, chip: Chip) -> Demand:
    rate = {torch.int8: chip.int8_ops, torch.float32: chip.float32_flops}.get(op.dtype, chip.bf16_flops)
    return Demand(
        compute=(op.matmul_flops / rate + op.vector_flops / chip.vector_flops) / COMPUTE_EFFICIENCY,
        memory=op.memory_bytes / (chip.bytes_per_second * MEMORY_EFFICIENCY),
        link=_collective_seconds(op, chip) + op.host_bytes / (PCIE.bytes_per_second * LINK_EFFICIENCY),
    )


def seconds(op: Op, chip: Chip) -> float:
    """On the device, with nothing beside it."""
    return LAUNCH_SECONDS.get(op.kind, 0) + max(demand(op, chip))


def _collective_seconds(op: Op, chip: Chip) -> float:
    """TensorCast's: the better of a ring and a tree."""
    size, link = op.group_size, chip.link(op.group_size)
    if size == 1:
        return 0
    share = (size - 1) / (link.reach - 1) if link.is_mesh else 1
    whole = op.message_bytes / (link.bytes_per_second * LINK_EFFICIENCY * share)
    ring, tree = (size - 1) * link.latency_seconds, math.log2(size) * link.latency_seconds
    if op.name == "all_reduce":
        return 2 * min(ring + whole * (size - 1) / size, tree + whole)
    return tree + whole * (size - 1) / size


def paper_seconds(op: Op) -> float:
    """Sparse attention or the indexer at the paper's times, in straight lines between its points. Else 0."""
    if not op.queries:
        return 0
    if "indexer" in op.name:
        few, many = (float(np.interp(op.keys, list(times), list(times.values()))) for times in _PAPER_INDEXER)
    else:
        few, many = _PAPER_ATTENTION[0], _PAPER_ATTENTION[1] * op.keys / _PAPER_TOPK
    fewest, most = _PAPER_QUERIES
    return few + max(many - few, 0) * max(op.queries - fewest, 0) / (most - fewest)


def step_time(ops: Sequence[Op], chip: Chip, pessimistic: bool = False) -> StepTime:
    """The period of a step that repeats."""
    device = max(span.end for span in schedule(ops, chip, 0, pessimistic))
    spans = schedule([*ops] * _REPEATS, chip, DISPATCH_SECONDS, pessimistic)
    before, last = (max(span.end for span in spans[: count * len(ops)]) for count in (_REPEATS - 1, _REPEATS))
    return StepTime(1e3 * device, 1e3 * DISPATCH_SECONDS * sum(op.is_dispatched for op in ops), 1e3 * (last - before))


def schedule(ops: Sequence[Op], chip: Chip, dispatch: float, pessimistic: bool = False) -> list[Span]:
    """When each op runs. A sync holds the host until the device is idle.

    vLLM's wait for the output does not: it waits for the step before, once the next one has been issued.
    """
    spans: list[Span] = []
    issued: list[tuple[Op, float]] = []
    host = 0.0
    for number, op in enumerate(ops, 1):
        host += dispatch * op.is_dispatched
        issued.append((op, host))
        if (op.kind == "sync" and op.label != OUTPUT_WAIT) or number == len(ops):
            spans += (ran := _run(issued, chip, pessimistic))
            host, issued = max(span.end for span in ran), []
    return spans


@dataclass
class _Running:
    number: int
    start: float
    launch: float  # seconds left, before the work begins
    work: float  # seconds left, at full speed
    shares: tuple[float, ...]  # of each resource, at full speed


def _run(issued: list[tuple[Op, float]], chip: Chip, pessimistic: bool) -> list[Span]:
    """Each stream runs its ops in order. Ops that together ask too much of a resource all slow down alike."""
    queues: dict[int, deque[int]] = defaultdict(deque)
    awaited, latest = {}, {}
    for number, (op, _) in enumerate(issued):
        queues[op.stream].append(number)
        if op.kind == "record":
            latest[op.event] = number
        elif op.kind == "wait" and op.event in latest:
            awaited[number] = latest[op.event]

    spans: dict[int, Span] = {}
    running: dict[int, _Running] = {}
    now = issued[0][1]
    while len(spans) < len(issued):
        pauses = []
        for stream, queue in queues.items():
            if stream in running or not queue or (queue[0] in awaited and awaited[queue[0]] not in spans):
                continue
            op, ready = issued[queue[0]]
            if ready > now + _INSTANT:
                pauses.append(ready - now)
            else:
                running[stream] = _begin(queue.popleft(), op, now, chip, pessimistic)

        working = [each.shares for each in running.values() if each.launch <= _INSTANT]
        slowdown = max([1, *map(sum, zip(*working, strict=True))])
        passed = min(pauses + [e.launch if e.launch > _INSTANT else e.work * slowdown for e in running.values()])
        now += passed
        for stream, each in list(running.items()):
            if each.launch > _INSTANT:
                each.launch -= passed
            else:
                each.work -= passed / slowdown
            if each.launch + each.work <= _INSTANT:
                spans[each.number] = Span(*issued[each.number], each.start, now)
                del running[stream]
    return [spans[number] for number in range(len(issued))]


def _begin(number: int, op: Op, now: float, chip: Chip, pessimistic: bool) -> _Running:
    launch, needs = LAUNCH_SECONDS[op.kind] if op.kind in LAUNCHES else 0, demand(op, chip)
    work = max(*needs, paper_seconds(op) - launch if pessimistic else 0)
    return _Running(number, now, launch, work, tuple(need / work if work else 0 for need in needs))
