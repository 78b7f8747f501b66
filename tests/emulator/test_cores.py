import contextlib

import pytest
import torch
import torch_npu

from longcat_ascend.emulator import trace
from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator


@pytest.fixture
def route():
    """An op that synchronises all its cores."""
    x, experts = torch.ones(4, 32, device="npu").bfloat16(), torch.zeros(4, 1, dtype=torch.int32, device="npu")
    counts = {"expert_tokens_num_flag": True, "expert_tokens_num_type": 1}
    yield lambda: torch_npu.npu_moe_init_routing_v2(x, experts, expert_num=2, active_expert_range=[0, 2], **counts)
    torch.npu.synchronize()


def side_by_side(route, side_cores, main_cores):
    side, main = torch.npu.Stream(), torch.npu.current_stream()
    torch.npu.set_stream_limit(side, *side_cores)
    torch.npu.set_stream_limit(main, *main_cores)
    try:
        side.wait_stream(main)
        with torch.npu.stream(side):
            first = route()
        second = route()
        main.wait_stream(side)
        return first, second
    finally:
        torch.npu.reset_stream_limit(side)
        torch.npu.reset_stream_limit(main)


@pytest.mark.parametrize("run", [lambda work: work(), lambda work: capture(work)[0].replay()], ids=["eager", "graph"])
@pytest.mark.parametrize(
    ("side", "main", "fits"),
    [((), (), False), ((8, 16), (), False), ((8, 16), (16, 33), False), ((8, 16), (16, 32), True)],
)
def test_cross_core_ops_run_side_by_side_only_on_divided_cores(route, run, side, main, fits):
    with contextlib.nullcontext() if fits else pytest.raises(RuntimeError, match="possible deadlock"):
        run(lambda: side_by_side(route, side, main))


@pytest.mark.parametrize(
    ("step", "cores"),
    [("NONE", [(8, 16), (16, 32), None]), ("PIECEWISE", [None, None, None])],
    ids=["decode", "prefill"],
)
def test_the_models_side_stream_divides_the_cores_and_only_in_decode_graphs(route, step, cores):
    from vllm.config import CUDAGraphMode
    from vllm.forward_context import ForwardContext, override_forward_context

    from longcat_ascend.model.streams import on_side_stream

    def work():
        with on_side_stream(route, share=1 / 3) as side:
            main = route()
        return main, side, route()

    with override_forward_context(ForwardContext({}, {}, {}, cudagraph_runtime_mode=CUDAGraphMode[step])):
        with trace.record() as eager:
            work()
        graph, _ = capture(work)
    with trace.record() as replayed:
        graph.replay()
    assert {(event.stream, event.cores) for event in eager} == {(0, None)}
    kernels = [event for event in replayed if event.kind == "kernel"]
    assert [event.cores for event in kernels] == cores
    assert len({event.stream for event in kernels}) == (2 if step == "NONE" else 1)
