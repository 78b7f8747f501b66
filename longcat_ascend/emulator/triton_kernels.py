"""Make each Triton kernel call one launch, and watch the addresses that it loads and stores."""

import contextlib
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import numpy as np
import torch
from triton.runtime import interpreter

from longcat_ascend.emulator import native, ordering, shapes_only
from longcat_ascend.emulator.launch import Launch, Named, host_argument

interpret = interpreter.InterpretedFunction.run
_skipping = ContextVar("skipping", default=False)


class _Traffic:
    """The memory that one run of a kernel touches."""

    def __init__(self, name: str, tensors: Named) -> None:
        self._name = name
        storages = (tensor.untyped_storage() for _, tensor in tensors)
        self._arguments = [(s, s.data_ptr(), s.data_ptr() + s.nbytes()) for s in storages]
        self._spans: dict[tuple[int, bool], tuple[int, int]] = {}  # by argument number, and whether written
        self.bytes = {"bytes_loaded": 0, "bytes_stored": 0}

    def note(self, pointers: Any, mask: Any, writes: bool) -> None:
        addresses = pointers.data[np.broadcast_to(mask.data, pointers.data.shape).astype(bool, copy=False)]
        if not addresses.size:
            return
        width = max(1, pointers.get_element_ty().primitive_bitwidth // 8)
        start, end = int(addresses.min()), int(addresses.max()) + width
        self.bytes["bytes_stored" if writes else "bytes_loaded"] += addresses.size * width
        for number, (_, first, last) in enumerate(self._arguments):
            if first <= start and end <= last:
                low, high = self._spans.get((number, writes), (start, end))
                self._spans[number, writes] = min(low, start), max(high, end)
                return
        if end >= 2**63 or not (native.reachable_until(start) and native.reachable_until(end - 1)):
            raise RuntimeError(
                f"{self._name} {'writes' if writes else 'reads'} addresses {start:#x} to {end:#x}, "
                "which are neither device memory nor registered host memory"
            )

    def accesses(self) -> list[ordering.Access]:
        return [ordering.Access(self._arguments[n][0], *span, writes) for (n, writes), span in self._spans.items()]


current_traffic: ContextVar[_Traffic] = ContextVar("traffic")


def _launch(kernel: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
    if warmup or _skipping.get():
        return
    name = f"triton::{kernel.__name__}"
    given = dict(zip(kernel.arg_names, args, strict=False)) | {k: kwargs[k] for k in kernel.arg_names if k in kwargs}
    tensors = [(key, host_argument(name, key, value)) for key, value in given.items() if torch.is_tensor(value)]
    scalars = {key: value for key, value in given.items() if not torch.is_tensor(value)}
    arguments = scalars | dict(tensors)

    def work() -> list[ordering.Access]:
        current_traffic.set(traffic := _Traffic(name, tensors))
        if shapes_only.skips_triton(kernel.fn.__module__, tensors):
            return []
        with np.errstate(all="ignore"):  # lanes that are masked off overflow and divide by zero
            interpret(kernel, grid=grid, warmup=False, **arguments)
        scalars.update(traffic.bytes)
        return traffic.accesses()

    Launch(name, work, tensors, [], scalars).submit()


def _watched(method: Callable, pointers_at: int, mask_at: int, writes: bool) -> Callable:
    def watched(builder: Any, *args: Any, **kwargs: Any) -> Any:
        current_traffic.get().note(args[pointers_at], args[mask_at], writes)
        return method(builder, *args, **kwargs)

    return watched


@contextlib.contextmanager
def skipped() -> Iterator[None]:
    token = _skipping.set(True)
    try:
        yield
    finally:
        _skipping.reset(token)


def install() -> None:
    interpreter.InterpretedFunction.run = _launch
    builder = interpreter.InterpreterBuilder
    builder.create_masked_load = _watched(builder.create_masked_load, 0, 1, writes=False)
    builder.create_masked_store = _watched(builder.create_masked_store, 0, 2, writes=True)
    builder.create_atomic_rmw = _watched(builder.create_atomic_rmw, 1, 3, writes=True)
