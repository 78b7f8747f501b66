"""What is left undone when only shapes matter. Integer bookkeeping still runs, so that an engine keeps stepping."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar

import torch
from torch._ops import OpOverload

from longcat_ascend.emulator.launch import Named
from longcat_ascend.emulator.native import SETTINGS

_LARGE = 1 << 14  # elements
_BOOKKEEPING = (torch.bool, torch.int32, torch.int64)
_RUNNER_MODULES = (".worker.", "sampl", "spec_decode")
_active = ContextVar("shapes_only", default=SETTINGS.shapes_only)


@contextlib.contextmanager
def temporarily() -> Iterator[None]:
    """For a run whose results nobody reads. If somebody does, those that were skipped are NaN."""
    token = _active.set(True)
    try:
        yield
    finally:
        _active.reset(token)


def skips_data(tensors: Named) -> bool:
    return _active.get() and any(t.dtype not in _BOOKKEEPING and t.numel() >= _LARGE for _, t in tensors)


def skips_triton(module: str, tensors: Named) -> bool:
    """The runner's kernels also count accepted tokens and the like, whatever else they read."""
    return skips_data(tensors) and not any(part in module for part in _RUNNER_MODULES)


def skips_op(op: OpOverload, tensors: Named) -> bool:
    if op is torch.ops.aten.zero_.default:  # nearly free, and the way that lasting buffers are made
        return False
    return _active.get() and (op.namespace != "aten" or skips_data(tensors))


def stand_in_for(results: list[torch.Tensor]) -> None:
    """A skipped op's integers may yet be used as indices, and 0 is always in range."""
    for result in results:
        if result.dtype in _BOOKKEEPING and not SETTINGS.shapes_only:  # where fresh memory is zero already
            result.zero_()
