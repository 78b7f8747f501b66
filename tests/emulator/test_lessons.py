"""Calls that 0.1.0 made, which compute the right values here and would fail or stall on a card."""

import pytest
import torch
import torch_npu

from longcat_ascend.emulator import shadowing
from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator


def test_an_op_that_vllm_ascends_library_shadows_is_refused():
    x, weight = (torch.ones(shape, dtype=torch.int8, device="npu") for shape in ((4, 64), (1, 64, 64)))
    scales, ends = torch.ones(64, device="npu"), torch.tensor([4], device="npu")
    with pytest.raises(RuntimeError, match="shadowed.*aclnnGroupedMatmulSwigluQuant"):
        torch_npu.npu_grouped_matmul_swiglu_quant_v2(x, [weight], [scales[None]], scales[:4], ends, group_list_type=0)


@pytest.mark.parametrize("op", ["npu_add_rms_norm", "npu_grouped_matmul", "npu_scatter_nd_update_", "npu_swiglu"])
def test_an_op_whose_name_only_begins_like_an_export_is_not(op):
    assert shadowing.refuse_if_shadowed(f"npu::{op}") is None


@pytest.mark.parametrize(
    "op", [lambda x: torch.searchsorted(x, x, right=True), lambda x: x.cumsum(0), lambda x: x.argsort()]
)
def test_an_ai_cpu_op_runs_eagerly_but_not_in_a_graph(op):
    x = torch.arange(4, dtype=torch.int32)
    given = x.npu()
    assert torch.equal(op(given).cpu(), op(x))
    with pytest.raises(RuntimeError, match="AI CPU"):
        capture(lambda: op(given))


def test_the_same_ops_are_captured_in_dtypes_that_the_cores_take():
    x = torch.arange(4, dtype=torch.int32, device="npu")
    graph, (sums, order) = capture(lambda: (x.cumsum(0, dtype=torch.int32), x.float().neg().argsort()))
    graph.replay()
    assert (sums.tolist(), order.tolist()) == ([0, 1, 3, 6], [3, 2, 1, 0])
