"""One kernel launch, whether of a torch op, a Triton kernel or a collective."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from longcat_ascend.emulator import cores, formats, lifetimes, native, ordering, streams, trace

Named = list[tuple[str, torch.Tensor]]


@dataclass
class Launch:
    """Its tensors are host aliases, so a graph that keeps it does not keep their device memory allocated."""

    name: str
    work: Callable[[], list[ordering.Access] | None]  # returns the accesses that only running it can reveal
    inputs: Named
    outputs: Named
    scalars: dict[str, Any]
    kind: trace.Kind = "kernel"
    label: tuple[str, ...] = field(default_factory=trace.current_label.get)
    limit: cores.Cores | None = field(default_factory=lambda: cores.limits.get(native.current_stream()))

    def submit(self) -> None:
        stream = native.current_stream()
        if streams.capture:
            streams.add_to_capture(self.name, stream, self.run)
            self._check(stream, self._accesses(), False)
        else:
            self.run(stream, False)

    def run(self, stream: int, in_graph: bool) -> None:
        revealed = self.work()
        self._check(stream, self._accesses() if revealed is None else revealed, in_graph)
        if trace.recordings:
            inputs, outputs = _describe(self.inputs), _describe(self.outputs)
            details = self.label, inputs, outputs, dict(self.scalars), self.limit
            trace.emit(trace.Event(self.kind, self.name, stream, in_graph, *details))

    def _check(self, stream: int, accesses: list[ordering.Access], in_graph: bool) -> None:
        ordering.check(self.name, stream, accesses)
        cores.check(self.name, stream, self.limit)
        if not in_graph:  # a replay frees nothing
            lifetimes.check_reuse(self.name, stream, accesses)

    def _accesses(self) -> list[ordering.Access]:
        reads = [ordering.access(tensor, False) for _, tensor in self.inputs]
        return reads + [ordering.access(tensor, True) for _, tensor in self.outputs]


def host_argument(kernel: str, name: str, tensor: torch.Tensor) -> torch.Tensor:
    if tensor.is_cpu:
        raise RuntimeError(f"{kernel}: argument {name!r} is on the host, but must be on the NPU device")
    host = native.host_alias(tensor)
    if streams.capture and native.outside_graph_pool(tensor):
        streams.capture.inputs.setdefault(host.untyped_storage(), kernel)
    return host


def _describe(tensors: Named) -> tuple[trace.Operand, ...]:
    return tuple(trace.Operand.of(name, tensor, formats.get_format(tensor)) for name, tensor in tensors)
