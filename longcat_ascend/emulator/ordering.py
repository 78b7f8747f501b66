"""Which work is known to come before which. Kernels finish at once here, so a race has to be found by reasoning.

Each stream has a vector clock: how many launches of every stream it is sure to run after.
"""

from collections.abc import Iterable
from typing import NamedTuple

import torch

STREAMS = 33  # the default stream and device.cpp's pool
_REMEMBERED = 64  # accesses of one stream to one allocation, past which finished ones are dropped

Clock = list[int]
clocks: list[Clock] = [[0] * STREAMS for _ in range(STREAMS)]
_finished: Clock = [0] * STREAMS  # what the host has waited for


class Access(NamedTuple):
    memory: torch.UntypedStorage
    start: int
    end: int
    writes: bool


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


def check(name: str, stream: int, accesses: Iterable[Access]) -> None:
    """Count one launch, and fail if it shares memory with unordered work of another stream and either one writes."""
    clock = clocks[stream]
    clock[stream] += 1
    for memory, start, end, writes in accesses:
        history = vars(memory).setdefault("accesses", {})
        for other, earlier in history.items():
            if other == stream:
                continue
            ordered = max(clock[other], _finished[other])
            for (their_start, their_end, wrote), (tick, their_name) in earlier.items():
                if tick > ordered and (writes or wrote) and max(start, their_start) < min(end, their_end):
                    raise RuntimeError(
                        f"missing wait between NPU streams: {name} on stream {stream} {'writes' if writes else 'reads'}"
                        f" memory that {their_name} on stream {other} may still be {'writing' if wrote else 'reading'}"
                    )
        own = history.setdefault(stream, {})
        own[start, end, writes] = clock[stream], name
        if len(own) % _REMEMBERED == 0:
            history[stream] = {span: last for span, last in own.items() if last[0] > _finished[stream]}
