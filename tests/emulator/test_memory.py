import gc
import random

import psutil
import pytest
import torch

from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator
MIB = 1 << 20


@pytest.fixture(autouse=True)
def no_collection_of_other_tests_tensors():
    gc.disable()
    yield
    gc.enable()


def buffer(size):
    return torch.empty(size, dtype=torch.uint8, device="npu")


@pytest.mark.parametrize("size", [7, 5 * MIB + 1])
def test_fresh_memory_is_poison(size):
    assert torch.empty(size, device="npu").isnan().all()
    assert torch.empty(size, dtype=torch.int32, device="npu").eq(-1).all()


@pytest.mark.parametrize("seed", range(3))
def test_the_account_follows_random_allocations_and_op_outputs(seed):
    draw, before, held, most = random.Random(seed), torch.npu.memory_allocated(), [], 0
    torch.npu.reset_peak_memory_stats()
    for _ in range(40):
        if held and draw.random() < 0.4:
            del held[draw.randrange(len(held))]
        else:
            held.append(held[0].flip(0) if held and draw.random() < 0.5 else buffer(512 * draw.randint(1, 99)))
        most = max(most, sum(map(len, held)))
        assert torch.npu.memory_allocated() - before == sum(map(len, held))
    assert torch.npu.max_memory_allocated() - before == most


def test_a_full_device_refuses_allocations_and_op_outputs_until_memory_is_freed():
    x = torch.ones(MIB, device="npu")
    rest = buffer(torch.npu.mem_get_info()[0] - MIB)
    for allocate in (lambda: buffer(2 * MIB), lambda: torch.ops.npu.npu_swiglu(x)):
        with pytest.raises(torch.OutOfMemoryError, match="--memory"):
            allocate()
    del rest
    assert len(torch.ops.npu.npu_swiglu(x)) == MIB // 2


def test_untouched_and_zeroed_memory_costs_no_ram():
    before = psutil.Process().memory_info().rss
    held = [buffer(512 * MIB), buffer(512 * MIB).zero_(), torch.zeros(128 * MIB, pin_memory=True)]
    assert psutil.Process().memory_info().rss - before < 64 * MIB
    assert held[1][-1] == held[2][-1] == 0


def test_a_graph_costs_little_ram_until_it_is_replayed():
    x = torch.ones(MIB // 4, device="npu")
    before = psutil.Process().memory_info().rss
    graph, total = capture(lambda: sum([x] * 200, x))
    assert psutil.Process().memory_info().rss - before < 50 * MIB
    graph.replay()
    assert total[-1] == 201


def test_zeroing_a_large_slice_spares_its_neighbours():
    x = buffer(9 * MIB).fill_(1)
    x[5:-3].zero_()
    assert x.nonzero().flatten().tolist() == [*range(5), *range(len(x) - 3, len(x))]


def test_graphs_of_one_pool_share_their_working_memory():
    x, pool = torch.ones(MIB // 4, device="npu"), torch.npu.graph_pool_handle()
    before = torch.npu.memory_allocated()
    graphs = [capture(lambda: (x + 1).exp().neg().sin().sum(), pool) for _ in range(4)]
    assert (torch.npu.memory_allocated() - before) / MIB == pytest.approx(2, abs=0.01)
    graphs.clear()
    assert torch.npu.memory_allocated() == before
