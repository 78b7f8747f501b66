"""A record of what a process sends to the emulated device."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, Literal

import torch

Kind = Literal["kernel", "collective", "replay", "record", "wait", "sync"]
_TRACED_VALUES = 1024


@dataclass(frozen=True)
class Operand:
    name: str  # the argument's; "" for a returned tensor
    shape: tuple[int, ...]
    dtype: torch.dtype
    contiguous: bool
    format: int  # formats.ND or formats.FRACTAL_NZ
    values: tuple[int, ...] | None = None  # of a short integer input, such as sequence lengths

    @classmethod
    def of(cls, name: str, tensor: torch.Tensor, format: int) -> "Operand":
        is_short = tensor.dtype in (torch.int32, torch.int64) and tensor.dim() == 1 and len(tensor) <= _TRACED_VALUES
        values = tuple(tensor.tolist()) if is_short else None
        return cls(name, tuple(tensor.shape), tensor.dtype, tensor.is_contiguous(), format, values)


@dataclass(frozen=True)
class Event:
    """`scalars` holds a kernel's other arguments by name, a collective's `group_size`, `group_span` (from its first
    rank to its last) and `bytes` (of the larger of its input and output), and the `event` number that pairs a wait with
    its record. A Triton kernel lists all its tensors as inputs, and adds the `bytes_loaded` and `bytes_stored` that it
    moved, unless shapes-only skipped it."""

    kind: Kind
    name: str  # "aten::mm", "npu::npu_rms_norm", "triton::<kernel>", "hccl::all_reduce", "copy::to_host"...
    stream: int
    in_graph: bool = False
    label: tuple[str, ...] = ()
    inputs: tuple[Operand, ...] = ()
    outputs: tuple[Operand, ...] = ()
    scalars: dict[str, Any] = field(default_factory=dict)
    cores: tuple[int, int] | None = None  # cube and vector, if its stream was limited


recordings: list[list[Event]] = []
current_label: ContextVar[tuple[str, ...]] = ContextVar("label", default=())


@contextmanager
def record() -> Iterator[list[Event]]:
    """Collect events in the order they run. Captured work appears when it is replayed, after its "replay" event."""
    events: list[Event] = []
    recordings.append(events)
    try:
        yield events
    finally:
        recordings[:] = [other for other in recordings if other is not events]


@contextmanager
def label(name: str) -> Iterator[None]:
    """Add `name` to the label of the work issued inside. Captured work keeps its label in every replay."""
    token = current_label.set((*current_label.get(), name))
    try:
        yield
    finally:
        current_label.reset(token)


def emit(event: Event) -> None:
    for events in recordings:
        events.append(event)
