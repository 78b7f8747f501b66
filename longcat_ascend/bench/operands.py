"""Sizes of a traced launch's tensors."""

import math
from collections.abc import Collection, Iterable

from longcat_ascend.emulator.trace import Event, Operand


def by_name(event: Event) -> dict[str, Operand]:
    return {operand.name: operand for operand in event.inputs}


def size(operands: Iterable[Operand]) -> int:
    """In bytes."""
    return sum(math.prod(operand.shape) * operand.dtype.itemsize for operand in operands)


def traffic(event: Event, without: Collection[str] = ()) -> int:
    """Each input is read once and each output is written once."""
    return size(operand for operand in (*event.inputs, *event.outputs) if operand.name not in without)


def rows(operand: Operand) -> int:
    return math.prod(operand.shape[:-1])


def row_bytes(event: Event, names: Collection[str]) -> int:
    """One token's share of the caches with these names, each [..., heads, width]."""
    return sum(math.prod(o.shape[-2:]) * o.dtype.itemsize for o in event.inputs if o.name in names)


def dtype_name(operand: Operand) -> str:
    return str(operand.dtype).removeprefix("torch.")
