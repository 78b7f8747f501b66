import contextlib
import random

import pytest
import torch

from tests.emulator.graphs import capture

pytestmark = pytest.mark.emulator
MISSING = "missing wait between NPU streams"


@pytest.fixture(autouse=True)
def idle_device():
    yield
    torch.npu.synchronize()


def replayed(work):
    graph, result = capture(work)
    graph.replay()
    return result


def on_side(side, work):
    side.wait_stream(torch.npu.current_stream())
    with torch.npu.stream(side):
        return work()


def join(side):
    torch.npu.current_stream().wait_stream(side)


CONFLICTS = {
    "read after write": (lambda x: x.add_(1), lambda x: x.sum()),
    "write after read": (lambda x: x.sum(), lambda x: x.zero_()),
    "write after write": (lambda x: x[:3].fill_(1), lambda x: x[2:].fill_(2)),
}


@pytest.mark.parametrize("run", [lambda work: work(), replayed], ids=["eager", "graph"])
@pytest.mark.parametrize("conflict", CONFLICTS)
def test_a_conflict_needs_a_wait(run, conflict):
    (first, second), side, x = CONFLICTS[conflict], torch.npu.Stream(), torch.ones(4, device="npu")
    run(lambda: (on_side(side, lambda: first(x)), join(side), second(x)))
    with pytest.raises(RuntimeError, match=MISSING):
        run(lambda: (on_side(side, lambda: first(x)), second(x), join(side)))


@pytest.mark.parametrize("seed", range(30))
def test_random_programs_fail_exactly_when_conflicting_work_is_unordered(seed):
    draw, streams, x = random.Random(seed), [torch.npu.Stream() for _ in range(3)], torch.zeros(4, device="npu")
    torch.npu.synchronize()
    done, known, racing = [], [set(), set(), set()], False  # known: the launches that each stream comes after
    while not racing and len(done) < 20:
        one, other = draw.sample(range(3), 2)
        if draw.random() < 0.6:
            streams[one].wait_stream(streams[other])
            known[one] |= known[other]
            continue
        cell, writes = draw.randrange(4), draw.random() < 0.4
        racing = any(c == cell and (w or writes) and n not in known[one] for n, (c, w) in enumerate(done))
        outcome = pytest.raises(RuntimeError, match=MISSING) if racing else contextlib.nullcontext()
        with torch.npu.stream(streams[one]), outcome:
            x[cell].fill_(1) if writes else x[cell].neg()
        known[one].add(len(done))
        done.append((cell, writes))


@pytest.mark.parametrize("kind", [lambda: torch.npu.Event(), torch.Event])
@pytest.mark.parametrize("wait", ["wait", "synchronize"])
def test_an_event_covers_only_what_preceded_it(kind, wait):
    early, late, event = *torch.ones(2, 4, device="npu"), kind()
    on_side(torch.npu.Stream(), lambda: (early.add_(1), event.record(), late.add_(1)))
    getattr(event, wait)()
    assert early.tolist() == [2] * 4
    with pytest.raises(RuntimeError, match=MISSING):
        late.tolist()


def test_a_capture_needs_its_side_streams_forked_and_joined():
    side, x = torch.npu.Stream(), torch.ones(4, device="npu")
    with pytest.raises(RuntimeError, match="not joined"):
        capture(lambda: on_side(side, x.exp))
    with pytest.raises(RuntimeError, match="left out of the graph"):
        capture(torch.npu.stream(side)(x.exp))


def test_a_replay_must_wait_for_the_stream_that_fills_its_input():
    x = torch.ones(4, device="npu")
    graph, _ = capture(x.exp)
    on_side(torch.npu.Stream(), x.zero_)
    with pytest.raises(RuntimeError, match=MISSING):
        graph.replay()


@pytest.mark.parametrize("run", [lambda work: work(), replayed], ids=["eager", "graph"])
def test_a_tensor_must_outlive_its_use_on_another_stream(run):
    side, x = torch.npu.Stream(), torch.ones(4, device="npu")

    def work(recorded):
        lent = x + 1
        result = on_side(side, lent.sum)
        if recorded:
            lent.record_stream(side)
        del lent
        x.exp()
        join(side)
        return result

    assert run(lambda: work(recorded=True)) == 8
    with pytest.raises(RuntimeError, match="memory of a freed tensor"):
        run(lambda: work(recorded=False))
