import pytest
import torch

from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator

HOST_SYNCS = {
    "item": lambda x: x[0].item(),
    "bool": lambda x: bool(x[0]),
    "tolist": lambda x: x.tolist(),
    "cpu": lambda x: x.cpu(),
    "nonzero": lambda x: x.nonzero(),
    "unique": lambda x: x.unique(),
    "mask": lambda x: x[x > 0],
    "masked write": lambda x: x.__setitem__(x > 0, x[:1]),
    "list index": lambda x: x[[0, 1]],
    "repeat_interleave": lambda x: x.repeat_interleave(x.long()),
    "new tensor": lambda x: torch.tensor([1, 2], device="npu"),
    "pageable copy": lambda x: x.copy_(torch.ones(4), non_blocking=True),
    "device": lambda x: torch.accelerator.synchronize(),
    "stream": lambda x: torch.npu.current_stream().synchronize(),
    "event": lambda x: torch.npu.current_stream().record_event().synchronize(),
}


@pytest.mark.parametrize("name", HOST_SYNCS)
def test_a_host_sync_works_eagerly_and_fails_in_a_capture(name):
    x = torch.ones(4, device="npu")
    HOST_SYNCS[name](x)
    with pytest.raises(RuntimeError, match="host sync during NPU graph capture"):
        capture(lambda: HOST_SYNCS[name](x))


def test_a_capture_runs_nothing():
    x = torch.zeros(2, device="npu")
    graph, doubled = capture(lambda: x.add_(1) * 2)
    assert x.tolist() == [0, 0] and doubled.isnan().all()
    graph.replay()
    graph.replay()
    assert doubled.tolist() == [4, 4]


def test_a_replay_sees_new_contents_but_neither_new_scalars_nor_new_tensors():
    x = torch.ones(2, device="npu")
    state = {"source": x, "scale": 2, "offset": torch.tensor(1)}
    graph, y = capture(lambda: state["source"] * state["scale"] + state["offset"])
    state.update(source=torch.zeros_like(x), scale=100, offset=state["offset"].fill_(50))
    x.fill_(3)
    graph.replay()
    assert y.tolist() == [7, 7]


def test_a_replay_reads_pinned_memory_afresh():
    pinned = torch.zeros(2, pin_memory=True)
    graph, y = capture(lambda: pinned.to("npu", non_blocking=True))
    pinned.fill_(5)
    graph.replay()
    assert y.tolist() == [5, 5]


def test_a_replay_fails_once_an_input_is_freed():
    inputs = [torch.ones(2, device="npu")]
    graph, _ = capture(lambda: inputs[0].exp())
    graph.replay()
    inputs.clear()
    with pytest.raises(RuntimeError, match="aten::exp uses a tensor that has been freed"):
        graph.replay()


def test_a_capture_checks_an_ops_limits():
    x = torch.ones(2, 8, dtype=torch.int64, device="npu")
    with pytest.raises(RuntimeError, match="npu_swiglu"):
        capture(lambda: torch.ops.npu.npu_swiglu(x))
