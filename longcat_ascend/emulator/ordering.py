"""Which work is known to come before which. Kernels finish at once here, so a race has to be found by reasoning.

Each stream has a vector clock: how many launches of every stream it is sure to run after.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

STREAMS = 33  # the default stream and device.cpp's pool

Clock = list[int]
clocks: list[Clock] = [[0] * STREAMS for _ in range(STREAMS)]
_finished: Clock = [0] * STREAMS  # what the host has waited for


class Access(NamedTuple):
    memory: torch.UntypedStorage
    start: int
    end: int
    writes: bool


class _Uses(dict[tuple[int, int, bool], tuple[int, str]]):
    """One stream's uses of one allocation: for each start, end and whether written, the last tick and kernel."""

    latest = 0


def access(host: torch.Tensor, writes: bool) -> Access:
    """The span of addresses from a tensor's first element to its last."""
    start = host.data_ptr()
    if host.is_contiguous():
        return Access(host.untyped_storage(), start, start + host.nbytes, writes)
    last = sum((size - 1) * stride for size, stride in zip(host.shape, host.stride(), strict=True))
    return Access(host.untyped_storage(), start, start + (last + 1) * host.itemsize, writes)


def now(stream: int) -> Clock:
    return list(map(max, clocks[stream], _finished))


def stream_waits(stream: int, clock: Clock) -> None:
    clocks[stream] = list(map(max, clocks[stream], clock))


def host_waits(clock: Clock) -> None:
    _finished[:] = map(max, _finished, clock)


def host_waits_for_all() -> None:
    _finished[:] = (clock[stream] for stream, clock in enumerate(clocks))


def is_after(stream: int, other: int, tick: int) -> bool:
    """Whether the next launch on `stream` is sure to run after launch number `tick` of `other`."""
    return tick <= clocks[stream][other] or tick <= _finished[other]


def check(name: str, stream: int, accesses: Iterable[Access]) -> None:
    """Count one launch, and fail if it shares memory with unordered work of another stream and either one writes."""
    clock = clocks[stream]
    clock[stream] += 1
    for memory, start, end, writes in accesses:
        history = vars(memory).setdefault("accesses", {})
        for other in list(history):
            if history[other].latest <= _finished[other]:
                del history[other]
            elif history[other].latest > clock[other]:
                _refuse_conflicts(name, stream, Access(memory, start, end, writes), other, history[other])
        own = history.setdefault(stream, _Uses())
        own.latest = clock[stream]
        own[start, end, writes] = clock[stream], name


def _refuse_conflicts(name: str, stream: int, mine: Access, other: int, theirs: _Uses) -> None:
    for (start, end, wrote), (tick, kernel) in theirs.items():
        if (mine.writes or wrote) and max(mine.start, start) < min(mine.end, end) and not is_after(stream, other, tick):
            raise RuntimeError(
                f"missing wait between NPU streams: {name} on stream {stream} {'writes' if mine.writes else 'reads'} "
                f"memory that {kernel} on stream {other} may still be {'writing' if wrote else 'reading'}"
            )
