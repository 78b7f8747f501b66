"""Trials of what a graph may hold."""

import torch
import torch_npu

from longcat_ascend.comparison import Measure
from longcat_ascend.model.streams import SideStream
from longcat_ascend.selftest.fixture import Fixture, TrialSetup
from longcat_ascend.selftest.trial import NARROW, Trial


def _second_stream(setup: TrialSetup, block: str) -> list[Measure]:
    """A graph that forks to a second stream and joins it again, replayed on new input."""
    if not setup.kernels.second_stream:
        return []
    fixture = Fixture(setup, [NARROW], n_routed_experts=1)
    x = fixture.random(NARROW)
    given = fixture.on_device(torch.zeros_like(x))

    def forked() -> torch.Tensor:
        doubled = given * 2
        return given + SideStream(lambda: doubled @ doubled, overlap=True).result()

    forked()
    graph = torch_npu.npu.NPUGraph()
    torch_npu.npu.synchronize()
    with torch_npu.npu.stream(torch_npu.npu.Stream()):  # torch_npu.npu.graph would first collect garbage, which is slow
        graph.capture_begin()
        try:
            output = forked()
        finally:
            graph.capture_end()
    given.copy_(fixture.on_device(x))
    graph.replay()
    found = output.cpu().float()
    graph.reset()
    return [fixture.judge.values(block, "output", found, lambda _: x + 4 * x @ x)]


TRIALS = (Trial("a second stream", "layers.0.mlps.1", _second_stream, ("second_stream",)),)
