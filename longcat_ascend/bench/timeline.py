"""A step as a Perfetto timeline, in Chrome's trace format."""

from collections.abc import Sequence
from typing import Any

from longcat_ascend.bench.cost import DISPATCH_SECONDS, schedule
from longcat_ascend.bench.work import LAUNCHES, Op
from longcat_ascend.spec.chips import Chip

_HOST = 0
_DETAILS = ("label", "in_graph", "matmul_flops", "vector_flops", "memory_bytes", "message_bytes", "host_bytes")


def timeline(ops: Sequence[Op], chip: Chip) -> dict[str, Any]:
    """One step from an idle device, with a lane for the host and one for each stream."""
    lanes = {_HOST: "host"} | {op.stream + 1: f"stream {op.stream}" for op in ops}
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "first device (modelled)"}},
        *({"ph": "M", "pid": 0, "tid": n, "name": "thread_name", "args": {"name": name}} for n, name in lanes.items()),
    ]

    def add(op: Op, lane: int, start: float, end: float) -> None:
        times = {"ts": round(start * 1e9) / 1e3, "dur": (round(end * 1e9) - round(start * 1e9)) / 1e3}
        details = {key: getattr(op, key) for key in _DETAILS}
        events.append({"ph": "X", "pid": 0, "tid": lane, "name": op.name, "cat": op.kind, "args": details} | times)

    for span in schedule(ops, chip, DISPATCH_SECONDS):
        if span.op.is_dispatched:
            add(span.op, _HOST, span.issued - DISPATCH_SECONDS, span.issued)
        if span.op.kind == "sync":
            add(span.op, _HOST, span.issued, span.issued)
        if span.op.kind in LAUNCHES:
            add(span.op, span.op.stream + 1, span.start, span.end)
    return {"traceEvents": events, "displayTimeUnit": "ms"}
