"""What the traced engine is spared. None of it adds or removes a launch in a step."""

import math
from typing import Any
from unittest.mock import patch

import torch

from longcat_ascend.emulator import shapes_only, triton_kernels
from longcat_ascend.files import private_map


def take() -> None:
    """`patch.object` raises if a name has gone, where an assignment would quietly do nothing."""
    from longcat_ascend import selftest
    from longcat_ascend.model import load_context
    from longcat_ascend.model.ngram import host_tables

    vars(load_context)["_in_own_memory"] = lambda part, dtype: part  # or every zero of the sparse files is read
    patch.object(selftest, "confirmed", lambda context: context).start()  # it compares floats, and none are computed
    patch.object(host_tables, "shared_bytes", _unfilled).start()
    patch.object(triton_kernels, "interpret", _first_program).start()


def _unfilled(identity: str, size: int, fill: Any) -> memoryview:
    return memoryview(private_map(size))


_interpret = triton_kernels.interpret


def _first_program(kernel: Any, grid: Any, warmup: bool, **arguments: Any) -> None:
    """A kernel that tiles logits, hidden states, new cache pages or selections finds only zeros: one tile will do."""
    tensors = [(name, value) for name, value in arguments.items() if torch.is_tensor(value)]
    is_tiled = shapes_only.skips_data(tensors) or "zero_kv_blocks" in kernel.__name__
    if callable(grid) or not ((is_tiled and len(grid) > 1) or "remap_sort" in kernel.__name__):
        _interpret(kernel, grid=grid, warmup=warmup, **arguments)
        return
    _interpret(kernel, grid=(1,) * len(grid), warmup=warmup, **arguments)
    moved = triton_kernels.current_traffic.get().bytes
    for direction in moved:
        moved[direction] *= int(math.prod(grid))  # a numpy integer would be dropped from the trace
