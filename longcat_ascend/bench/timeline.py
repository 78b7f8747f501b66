"""A step as a Perfetto timeline, in Chrome's trace format."""

from collections.abc import Sequence
from typing import Any

from longcat_ascend.bench.cost import schedule
from longcat_ascend.bench.work import Op

_HOST = 0


def timeline(ops: Sequence[Op]) -> dict[str, Any]:
    """One step from an idle device, with a lane for the host and one for each stream."""
    lanes = {_HOST: "host"} | {op.stream + 1: f"stream {op.stream}" for op in ops}
    events: list[dict[str, Any]] = [
        {"ph": "M", "pid": 0, "name": "process_name", "args": {"name": "one device (modelled)"}},
        *({"ph": "M", "pid": 0, "tid": n, "name": "thread_name", "args": {"name": name}} for n, name in lanes.items()),
    ]

    def add(op: Op, lane: int, start: float, end: float) -> None:
        times = {"ts": round(start * 1e9) / 1e3, "dur": (round(end * 1e9) - round(start * 1e9)) / 1e3}
        details = {"label": op.label, "in_graph": op.in_graph} | (vars(op.work) if op.work else {})
        events.append({"ph": "X", "pid": 0, "tid": lane, "name": op.name, "cat": op.kind, "args": details} | times)

    for timing in schedule(ops):
        op = timing.op
        if op.host_seconds or op.kind == "sync":
            add(op, _HOST, timing.issued - op.host_seconds, timing.issued)
        if op.work:
            add(op, op.stream + 1, timing.start, timing.end)
    return {"traceEvents": events, "displayTimeUnit": "ms"}
