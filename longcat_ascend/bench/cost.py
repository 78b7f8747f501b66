"""How long a step takes, when the host issues ops ahead of the device and the streams share it."""

from collections import defaultdict, deque
from collections.abc import Sequence
from dataclasses import dataclass

from longcat_ascend.bench.work import OUTPUT_WAIT, Op

_INSTANT = 1e-12


@dataclass(frozen=True)
class Timing:
    op: Op
    issued: float  # when the host's call returned
    start: float
    end: float


@dataclass(frozen=True)
class StepTime:
    """All modelled."""

    device_ms: float  # if the host cost nothing
    host_ms: float
    step_ms: float  # from one step's end to the next one's: the longer of the two, or more if the host has to wait
    alone_ms: float  # on an idle device, with no earlier step to hide the host's work behind


def step_time(ops: Sequence[Op]) -> StepTime:
    device = max(timing.end for timing in schedule(ops, with_host=False))
    host = sum(op.host_seconds for op in ops)
    twice = schedule([*ops, *ops] if any(map(_holds_the_host, ops)) else ops)
    alone, both = (max(timing.end for timing in timings) for timings in (twice[: len(ops)], twice))
    return StepTime(1e3 * device, 1e3 * host, 1e3 * max(device, host, both - alone), 1e3 * alone)


def _holds_the_host(op: Op) -> bool:
    """vLLM's wait for the output does not: it waits for the step before, once the next one has been issued."""
    return op.kind == "sync" and op.label != OUTPUT_WAIT


def schedule(ops: Sequence[Op], with_host: bool = True) -> list[Timing]:
    """When each op runs, in seconds. A sync holds the host until the device is idle."""
    timings: list[Timing] = []
    issued: list[tuple[Op, float]] = []
    host = 0.0
    for number, op in enumerate(ops, 1):
        host += op.host_seconds * with_host
        issued.append((op, host))
        if _holds_the_host(op) or number == len(ops):
            timings += (ran := _run(issued))
            host, issued = max(timing.end for timing in ran), []
    return timings


@dataclass
class _Running:
    number: int
    start: float
    left: float  # seconds, at full speed
    shares: Sequence[float]


def _run(issued: list[tuple[Op, float]]) -> list[Timing]:
    """Each stream runs its ops in order."""
    queues: dict[int, deque[int]] = defaultdict(deque)
    for number, (op, _) in enumerate(issued):
        queues[op.stream].append(number)
    awaited = _awaited([op for op, _ in issued])
    timings: dict[int, Timing] = {}
    running: dict[int, _Running] = {}
    now = issued[0][1]
    while len(timings) < len(issued):
        pauses = []
        for stream, queue in queues.items():
            if stream in running or not queue or (queue[0] in awaited and awaited[queue[0]] not in timings):
                continue
            op, ready = issued[queue[0]]
            if ready > now + _INSTANT:
                pauses.append(ready - now)
            else:
                running[stream] = _Running(queue.popleft(), now, op.seconds, op.price[1:])
        slowdowns = _slowdowns(running)
        passed = min(pauses + [each.left * slowdowns[stream] for stream, each in running.items()])
        now += passed
        for stream, each in list(running.items()):
            each.left -= passed / slowdowns[stream]
            if each.left <= _INSTANT:
                timings[each.number] = Timing(*issued[each.number], each.start, now)
                del running[stream]
    return [timings[number] for number in range(len(issued))]


def _awaited(ops: list[Op]) -> dict[int, int]:
    """For each wait, the place of the record that it waits for."""
    awaited, latest = {}, {}
    for number, op in enumerate(ops):
        if op.kind == "record":
            latest[op.event] = number
        elif op.kind == "wait" and op.event in latest:
            awaited[number] = latest[op.event]
    return awaited


def _slowdowns(running: dict[int, _Running]) -> dict[int, float]:
    """Ops that together ask too much of a resource all slow down alike: two unlimited matmuls take turns."""
    asked = [sum(shares) for shares in zip(*(each.shares for each in running.values()), strict=True)]
    return {
        stream: max([1, *(total for total, share in zip(asked, each.shares, strict=True) if share)])
        for stream, each in running.items()
    }
