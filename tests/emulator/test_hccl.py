import os
import socket

import psutil
import pytest
import torch
import torch.distributed as dist

from longcat_ascend.emulator import trace
from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator
RANKS = 3


def collectives(x, pair):
    total, largest, first, paired = (x.clone() for _ in range(4))
    dist.all_reduce(total)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    dist.broadcast(first, src=1)
    if dist.get_rank() != 1:
        dist.all_reduce(paired, group=pair)
    gathered, parts, scattered = x.new_empty(RANKS * len(x)), [x.clone() for _ in range(RANKS)], x.new_empty(2)
    dist.all_gather_into_tensor(gathered, x)
    dist.all_gather(parts, x)
    dist.reduce_scatter_tensor(scattered, x)
    dist.all_to_all_single(traded := torch.empty_like(x), x)
    return total, largest, first, paired, gathered, torch.stack(parts), scattered, traded


def one_rank(rank, port):
    dist.init_process_group("hccl", f"tcp://127.0.0.1:{port}", rank=rank, world_size=RANKS)
    pair = dist.new_group([0, 2])
    for dtype in (torch.float32, torch.bfloat16, torch.int32):
        every = torch.randint(50, (RANKS, 2 * RANKS), generator=torch.Generator().manual_seed(0)).to(dtype)
        total, paired = every.sum(0), every[1] if rank == 1 else every[0] + every[2]
        expected = [total, every.amax(0), every[1], paired, every.flatten(), every, total.chunk(RANKS)[rank]]
        expected.append(every.chunk(RANKS, dim=1)[rank].flatten())
        x = torch.zeros(2 * RANKS, dtype=dtype, device="npu")
        graph, replayed = capture(lambda x=x: collectives(x, pair))
        x.copy_(every[rank])
        graph.replay()
        for results in (replayed, collectives(x, pair)):
            assert [result.tolist() for result in results] == [tensor.tolist() for tensor in expected]
    with trace.record() as events:
        collectives(x, pair)
    groups = {
        (event.scalars["group_size"], event.scalars["group_span"]) for event in events if event.kind == "collective"
    }
    assert groups == ({(3, 3)} if rank == 1 else {(3, 3), (2, 3)})
    with pytest.raises(RuntimeError, match="contiguous"):
        dist.all_reduce(x[::2])
    listening = {c.laddr.ip for c in psutil.Process(os.getpid()).net_connections() if c.status == psutil.CONN_LISTEN}
    assert listening == {"127.0.0.1"}
    dist.barrier()
    dist.destroy_process_group()


def test_collectives_work_eagerly_in_graphs_and_in_subgroups_all_on_loopback():
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torch.multiprocessing.spawn(one_rank, (port,), nprocs=RANKS)
