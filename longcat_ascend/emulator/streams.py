"""Where work goes: it runs now on its stream or, during a capture, joins the graph. Also events and host syncs."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

import torch

from longcat_ascend.emulator import lifetimes, native, ordering, trace

Step = Callable[[int, bool], None]  # called with its stream, and whether a graph is being replayed


@dataclass
class Capture:
    origin: int
    streams: set[int]
    first_event: int
    steps: list[tuple[int, Step]] = field(default_factory=list)
    inputs: dict[lifetimes.Memory, str] = field(default_factory=dict)  # allocated outside captures; by a kernel
    peak_bytes: int = 0


capture: Capture | None = None
_event_numbers = itertools.count()
_replayed_events: dict[int, ordering.Clock] = {}


def begin_capture() -> None:
    global capture
    stream = native.current_stream()
    if capture:
        raise RuntimeError("an NPU graph capture is already under way")
    if stream == 0:
        raise RuntimeError("NPU graphs must be captured on a non-default stream")
    ordering.host_waits_for_all()
    capture = Capture(stream, {stream}, next(_event_numbers))
    native.set_capturing(True)


def end_capture() -> Capture:
    global capture
    if not capture:
        raise RuntimeError("no NPU graph capture is under way")
    ended, capture = capture, None
    native.set_capturing(False)
    joined = ordering.now(ended.origin)
    ordering.host_waits_for_all()  # none of it ran
    if loose := [stream for stream in ended.streams if joined[stream] < ordering.clocks[stream][stream]]:
        raise RuntimeError(f"missing wait between NPU streams: the capture ended with stream {loose[0]} not joined")
    return ended


def add_to_capture(name: str, stream: int, step: Step) -> None:
    assert capture
    if stream not in capture.streams:
        raise RuntimeError(
            f"missing wait between NPU streams: {name} would be left out of the graph, because stream {stream} "
            "has not waited for the capturing stream"
        )
    capture.steps.append((stream, step))
    capture.peak_bytes = max(capture.peak_bytes, native.allocated())


def replay(captured: Capture) -> None:
    if capture:
        raise RuntimeError("an NPU graph cannot be replayed during a capture")
    lifetimes.check_graph_inputs(captured.inputs)
    current = native.current_stream()
    _emit("replay", "graph", current)
    swapped = {captured.origin: current, current: captured.origin}
    with torch.inference_mode(), torch._C.DisableTorchFunction():
        for stream, step in captured.steps:
            step(swapped.get(stream, stream), True)
    _replayed_events.clear()


def host_sync(cause: str) -> None:
    if capture:
        raise RuntimeError(f"host sync during NPU graph capture: {cause}")
    _emit("sync", cause, native.current_stream())


def _emit(kind: trace.Kind, name: str, stream: int) -> None:
    trace.emit(trace.Event(kind, name, stream, label=trace.current_label.get()))


# device.cpp calls the functions below. An event's mark is its number, followed by its stream's clock.
_library = torch.library.Library("npu_emulator", "FRAGMENT")


def _called_by_device(function: Callable) -> Callable:
    _library.impl(function.__name__, function, "CompositeExplicitAutograd")
    return function


@_called_by_device
def record_event(stream: int) -> list[int]:
    number, label = next(_event_numbers), trace.current_label.get()

    def step(stream: int, in_graph: bool) -> None:
        trace.emit(trace.Event("record", "event", stream, in_graph, label, scalars={"event": number}))
        if in_graph:
            _replayed_events[number] = ordering.now(stream)

    if capture:
        add_to_capture("an event", stream, step)
    else:
        step(stream, False)
    return [number, *ordering.now(stream)]


@_called_by_device
def wait_event(stream: int, mark: list[int]) -> None:
    (number, *clock), label = mark, trace.current_label.get()

    def step(stream: int, in_graph: bool) -> None:
        trace.emit(trace.Event("wait", "event", stream, in_graph, label, scalars={"event": number}))
        if in_graph:
            ordering.stream_waits(stream, _replayed_events[number])

    ordering.stream_waits(stream, clock)
    if not capture:
        step(stream, False)
    elif number < capture.first_event:
        raise RuntimeError("an NPU graph cannot wait for an event that was recorded before its capture")
    else:
        capture.streams.add(stream)
        add_to_capture("a wait", stream, step)


@_called_by_device
def query_event(mark: list[int]) -> None:
    ordering.host_waits(mark[1:])


@_called_by_device
def query_stream(stream: int) -> None:
    ordering.host_waits(ordering.now(stream))


@_called_by_device
def synchronize_event(mark: list[int]) -> None:
    host_sync("event")
    query_event(mark)


@_called_by_device
def synchronize_stream(stream: int) -> None:
    host_sync("stream")
    query_stream(stream)


@_called_by_device
def synchronize_device() -> None:
    host_sync("device")
    ordering.host_waits_for_all()
