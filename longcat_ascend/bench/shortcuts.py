"""What the traced engine is spared. None of it adds or removes a launch in a step."""

import math
import mmap
from typing import Any

import torch

from longcat_ascend.emulator import shapes_only, triton_kernels

_MAP_NORESERVE = 0x4000


def take() -> None:
    from longcat_ascend import selftest
    from longcat_ascend.model.attention import step
    from longcat_ascend.model.attention.token_split import TokenSplit
    from longcat_ascend.model.ngram import host_tables
    from longcat_ascend.model.parallel import Shard

    selftest.confirmed = lambda context: context  # it compares float results, and none are computed
    # The last run of tokens sees the most keys, and the other cards wait for it.
    vars(step)["TokenSplit"] = lambda batch, count, own: TokenSplit(batch, count, Shard(own.count - 1, own.count))
    host_tables.shared_bytes = _unfilled
    triton_kernels._interpret = _first_program


def _unfilled(identity: str, size: int, fill: Any) -> memoryview:
    return memoryview(mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE))


_interpret = triton_kernels._interpret


def _first_program(kernel: Any, grid: Any, warmup: bool, **arguments: Any) -> None:
    """A kernel that tiles the logits, the hidden states or new cache pages finds only zeros, so one tile will do."""
    tensors = [(name, value) for name, value in arguments.items() if torch.is_tensor(value)]
    is_tiled = shapes_only.skips_data(tensors) or "zero_kv_blocks" in kernel.__name__
    if callable(grid) or len(grid) == 1 or not is_tiled:
        _interpret(kernel, grid=grid, warmup=warmup, **arguments)
        return
    _interpret(kernel, grid=(1,) * len(grid), warmup=warmup, **arguments)
    moved = triton_kernels._traffic.get().bytes
    for direction in moved:
        moved[direction] *= int(math.prod(grid))  # a numpy integer would be dropped from the trace
