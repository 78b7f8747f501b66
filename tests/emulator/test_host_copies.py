import mmap

import pytest
import torch

from longcat_ascend.emulator.ops.contract import LimitError

pytestmark = pytest.mark.emulator
TO_DEVICE, TO_HOST = 0, 1


def copy(source, target, size, direction):
    columns = (torch.tensor([value]) for value in (source.data_ptr(), target.data_ptr(), size))
    torch.ops._C_ascend.swap_blocks_batch(*columns, direction)


def test_bytes_go_to_the_device_and_back():
    host, device = torch.arange(64, dtype=torch.int8), torch.zeros(512, dtype=torch.int8, device="npu")
    copy(host[8:], device[100:], 4, TO_DEVICE)
    copy(device[99:], host, 6, TO_HOST)
    assert host[:7].tolist() == [0, 8, 9, 10, 11, 0, 6]


def test_a_copy_must_cross_in_its_direction_and_stay_in_its_allocation():
    host, device = torch.zeros(1024, dtype=torch.int8), torch.zeros(512, dtype=torch.int8, device="npu")
    for source, target, size in ((device, host, 4), (device, device[8:], 4), (host, device, 513)):
        with pytest.raises(LimitError):
            copy(source, target, size, TO_DEVICE)


def test_memory_is_pinned_once_from_the_start_of_a_page():
    memory, ops = torch.frombuffer(mmap.mmap(-1, 8192), dtype=torch.int8), torch.ops._C_ascend
    ops.register_pinned_host_mmap(memory)
    for wrong, rule in ((memory, "pinned already"), (memory[1:], "4 KiB")):
        with pytest.raises(LimitError, match=rule):
            ops.register_pinned_host_mmap(wrong)
    with pytest.raises(LimitError, match="as a whole"):
        ops.unregister_pinned_host_mmap(memory[:4096])
    ops.unregister_pinned_host_mmap(memory)
