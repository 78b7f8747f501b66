"""vllm-ascend's copies between device and host memory by address, from its csrc/torch_binding.cpp.

Streams are not checked for races here: the checks know whole tensors, and a page is copied while others are written.
"""

import ctypes

import torch
from torch import Tensor

from longcat_ascend.emulator import native
from longcat_ascend.emulator.launch import Launch
from longcat_ascend.emulator.ops.contract import expect, mode, require
from longcat_ascend.emulator.ops.schema import schema

_TO_DEVICE, _TO_HOST, _WITHIN_DEVICE = 0, 1, 2
_pinned: dict[int, int] = {}  # sizes, by address


def swap_blocks_batch(src_ptrs: Tensor, dst_ptrs: Tensor, sizes: Tensor, direction: int) -> None:
    for name, column in (("src_ptrs", src_ptrs), ("dst_ptrs", dst_ptrs), ("sizes", sizes)):
        require(expect(name, column, torch.int64, (len(src_ptrs),)).is_cpu, f"{name} must be on the host")
    mode("direction", direction, (_TO_DEVICE, _TO_HOST), (_WITHIN_DEVICE,))
    copies = list(zip(dst_ptrs.tolist(), src_ptrs.tolist(), sizes.tolist(), strict=True))
    for target, source, size in copies:
        device, host = (target, source) if direction == _TO_DEVICE else (source, target)
        require(device < device + size <= native.reachable_until(device), "a copy must lie in one device allocation")
        require(not native.reachable_until(host), "the other end of a copy must be host memory")

    def work() -> None:
        for copy in copies:
            ctypes.memmove(*copy)

    Launch("_C_ascend::swap_blocks_batch", work, [], [], {"direction": direction, "bytes": int(sizes.sum())}).submit()


def supports_eccpu_offload() -> bool:
    return True


def register_pinned_host_mmap(host_tensor: Tensor) -> None:
    require(host_tensor.is_cpu and host_tensor.is_contiguous(), "only a contiguous host tensor can be pinned")
    require(host_tensor.nbytes and host_tensor.data_ptr() % 4096 == 0, "pinned memory must start at a 4 KiB page")
    require(host_tensor.data_ptr() not in _pinned, "this memory is pinned already")
    _pinned[host_tensor.data_ptr()] = host_tensor.nbytes


def unregister_pinned_host_mmap(host_tensor: Tensor) -> None:
    require(_pinned.get(host_tensor.data_ptr()) == host_tensor.nbytes, "this memory was not pinned, or not as a whole")
    del _pinned[host_tensor.data_ptr()]


for _op in (swap_blocks_batch, supports_eccpu_offload, register_pinned_host_mmap, unregister_pinned_host_mmap):
    torch.library.define(f"_C_ascend::{_op.__name__}", schema(_op))
    torch.library.impl(f"_C_ascend::{_op.__name__}", "CompositeExplicitAutograd", _op)
