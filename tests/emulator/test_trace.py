import json
import subprocess
import sys

import pytest
import torch

from longcat_ascend.emulator import trace
from longcat_ascend.emulator.launcher import environment
from longcat_ascend.emulator.settings import Settings
from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator


def test_kernels_casts_and_syncs_are_listed_but_not_views_or_allocations():
    x = torch.ones(2, 3, device="npu")
    with trace.record() as events:
        torch.empty_like(x).view(-1)
        torch.add(x.T, x.T, alpha=2).bfloat16().cpu()
    assert [(event.kind, event.name) for event in events] == [
        ("kernel", "aten::add"),
        ("kernel", "aten::copy_"),
        ("sync", "blocking copy::to_host"),
        ("kernel", "copy::to_host"),
    ]
    add, cast = events[:2]
    assert [(operand.shape, operand.contiguous) for operand in add.inputs] == [((3, 2), False)] * 2
    assert add.scalars == {"alpha": 2}
    assert (cast.inputs[0].dtype, cast.outputs[0].dtype) == (torch.float32, torch.bfloat16)


def test_captured_work_appears_at_each_replay_with_its_stream_and_label():
    x, side = torch.ones(4, device="npu"), torch.npu.Stream()

    @trace.label("layer")
    def work():
        side.wait_stream(torch.npu.current_stream())
        with torch.npu.stream(side), trace.label("moe"):
            y = x.exp()
        torch.npu.current_stream().wait_stream(side)
        return y.sin()

    with trace.record() as capturing:
        graph, _ = capture(work)
    with trace.record() as events:
        graph.replay()
    assert not [event for event in capturing if event.kind == "kernel"]
    assert [event.kind for event in events] == ["replay", "record", "wait", "kernel", "record", "wait", "kernel"]
    assert events[1].scalars == events[2].scalars != events[4].scalars
    assert [(event.name, event.stream, event.label, event.in_graph) for event in events if event.kind == "kernel"] == [
        ("aten::exp", side.stream_id, ("layer", "moe"), True),
        ("aten::sin", 0, ("layer",), True),
    ]


HUGE_MODEL = """
import json, psutil, torch, torch.distributed as dist, torch_npu
from longcat_ascend.emulator import trace

dist.init_process_group("hccl", store=dist.HashStore(), rank=0, world_size=8)
weight = torch.ones(1, 1, dtype=torch.bfloat16).expand(1 << 17, 1 << 17).npu()
with trace.record() as events:
    hidden = torch_npu.npu_swiglu(weight[:64] @ weight)
    dist.all_reduce(hidden)
try:
    torch_npu.npu_swiglu(hidden.long())
except RuntimeError as error:
    refusal = str(error)
print(json.dumps({
    "events": [(event.name, event.outputs[0].shape) for event in events], "collective": events[-1].scalars,
    "ids": (hidden.argmax(1)[:2] + 1).tolist(), "refusal": refusal,
    "device_gib": torch.npu.memory_allocated() >> 30, "ram_gib": psutil.Process().memory_info().rss >> 30,
}))
"""


def test_shapes_only_runs_one_rank_of_a_huge_model_in_little_ram():
    variables = environment(Settings(devices=8, memory_bytes=64 << 30, shapes_only=True))
    seen = json.loads(subprocess.check_output([sys.executable, "-c", HUGE_MODEL], env=variables))
    half = [64, 1 << 16]
    assert seen["events"] == [["aten::mm", [64, 1 << 17]], ["npu::npu_swiglu", half], ["hccl::all_reduce", half]]
    assert seen["collective"] == {"group_size": 8, "group_span": 8, "bytes": 64 << 17}
    assert (seen["ids"], seen["device_gib"], seen["ram_gib"]) == ([1, 1], 32, 0)
    assert "npu_swiglu" in seen["refusal"]
