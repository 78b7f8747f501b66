import ctypes
import itertools
import mmap

import pytest
import torch
import triton
import triton.language as tl

from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator


@triton.jit
def double(source, target, count, BLOCK: tl.constexpr):
    at = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(target + at, tl.load(source + at, mask=at < count) * 2, mask=at < count)


@triton.jit
def read_address(addresses, target, BLOCK: tl.constexpr):
    source = tl.load(addresses).to(tl.pointer_type(tl.float32))
    tl.store(target + tl.arange(0, BLOCK), tl.load(source + tl.arange(0, BLOCK)))


@triton.jit
def combine(left, right, visit: tl.constexpr):
    at = tl.arange(0, 4)
    visit(tl.load(left + at), tl.load(right + at), tl.load(right), left + at)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.int64])
def test_a_kernel_runs_in_a_replay_with_any_block_size(dtype):
    x, y = torch.zeros(2, 10, dtype=dtype, device="npu")
    graph, _ = capture(lambda: double[(4,)](x, y, 10, BLOCK=3))
    x.copy_(torch.arange(10) * 1.5)
    graph.replay()
    assert y.tolist() == (x * 2).tolist()


def test_a_kernels_stores_need_a_wait():
    x, y = torch.zeros(2, 4, device="npu")
    torch.npu.synchronize()
    with torch.npu.stream(torch.npu.Stream()):
        double[(1,)](x, y, 4, BLOCK=4)
    x.sum()
    with pytest.raises(RuntimeError, match="missing wait.*triton::double"):
        y.sum()
    torch.npu.synchronize()


def test_a_kernel_takes_no_host_tensor():
    with pytest.raises(RuntimeError, match="'source' is on the host"):
        double[(1,)](torch.ones(4), torch.ones(4, device="npu"), 4, BLOCK=4)


def test_host_memory_is_readable_only_while_it_is_registered():
    cann = ctypes.CDLL("libascendcl.so")
    table = torch.frombuffer(mmap.mmap(-1, 4096), dtype=torch.float32).fill_(7)
    host, device = ctypes.c_void_p(table.data_ptr()), ctypes.c_void_p()
    assert cann.aclrtHostGetDevicePointer(host, ctypes.byref(device), 0) != 0
    assert cann.aclrtHostRegisterV2(host, ctypes.c_uint64(4096), 2) == 0
    assert cann.aclrtHostGetDevicePointer(host, ctypes.byref(device), 0) == 0
    address, row = torch.tensor([device.value], device="npu"), torch.zeros(4, device="npu")
    graph, _ = capture(lambda: read_address[(1,)](address, row, BLOCK=4))
    graph.replay()
    assert row.tolist() == [7] * 4
    assert cann.aclrtHostUnregister(host) == 0
    with pytest.raises(Exception, match="neither device memory nor registered host memory"):
        graph.replay()


@pytest.mark.parametrize(
    "left, right", [*itertools.product([torch.int32, torch.int64], repeat=2), (torch.float32,) * 2, (torch.bool,) * 2]
)
def test_shortcuts_agree_with_the_interpreters_long_way(left, right):
    from longcat_ascend.emulator.triton_shortcuts import OPERATORS

    values = torch.randint(-(2**31), 2**31, (2, 4), generator=torch.Generator().manual_seed(0))
    values[:, 0] = 0
    results = []

    def visit(block, other, scalar, pointers):
        pairs = [(block, other), (block, scalar), (scalar, block), (scalar, 3), (block, -7), (block[:, None], other)]
        for name, (_, types) in OPERATORS.items():
            method = getattr(tl.tensor, name)
            results.extend((method(*pair), method.long_way(*pair)) for pair in pairs if tuple(map(kind, pair)) in types)
        if right in (torch.int32, torch.int64):
            results.extend((pointers + step, tl.tensor.__add__.long_way(pointers, step)) for step in (other, -1))

    def kind(operand):
        return "int" if isinstance(operand, int) else operand.dtype.name

    combine[(1,)](values[0].to(left).npu(), values[1].to(right).npu(), visit)
    assert results
    for quick, slow in results:
        assert quick.type == slow.type and quick.handle.data.tolist() == slow.handle.data.tolist()
