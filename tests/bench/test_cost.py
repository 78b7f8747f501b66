import math
from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.bench.cost import paper_seconds, schedule, seconds, step_time
from longcat_ascend.bench.summary import counts
from longcat_ascend.bench.targets import Target
from longcat_ascend.bench.work import OUTPUT_WAIT, Op
from longcat_ascend.spec.chips import CHIPS

A3 = CHIPS["A3"]
BYTES_A_MS, FLOPS_A_MS = 1.6 * 2**40 * 0.6 / 1e3, 353.9e12 * 0.7 / 1e3
FORK = [Op("record", event=1), Op("wait", stream=1, event=1)]
JOIN = [Op("record", stream=1, event=2), Op("wait", event=2)]


def reading(ms, **fields):
    return Op("vector", memory_bytes=ms * BYTES_A_MS, **fields)


def test_an_op_takes_its_launch_and_the_longer_of_computing_and_reading():
    assert seconds(Op("matmul", matmul_flops=3 * FLOPS_A_MS, memory_bytes=BYTES_A_MS), A3) == pytest.approx(3.005e-3)
    assert seconds(reading(2), A3) == pytest.approx(2.002e-3)


@pytest.mark.parametrize(
    ("chip", "devices", "size", "microseconds"),
    [
        ("A3", 8, 0, 10 + 6 * 0.5),  # a tree
        ("A3", 8, 137.2e6, 10 + 14 * 0.5 + 1750),  # a ring
        ("A3", 2, 156.8e6, 10 + 2 * 0.2 + 1000),  # the two dies of a card
        ("A2", 2, 137.2e6, 10 + 2 * 0.5 + 7000),  # one of a mesh's seven wires
    ],
)
def test_all_reduce(chip, devices, size, microseconds):
    op = Op("collective", "all_reduce", message_bytes=size, group_size=devices)
    assert 1e6 * seconds(op, CHIPS[chip]) == pytest.approx(microseconds)


def test_streams_share_the_memory_bandwidth_but_not_other_resources():
    assert step_time([*FORK, reading(1, stream=1), reading(3), *JOIN], A3).device == pytest.approx(4.002)
    computing = Op("vector", stream=1, matmul_flops=FLOPS_A_MS)
    assert step_time([*FORK, computing, reading(3), *JOIN], A3).device == pytest.approx(3.002)


def test_a_wait_holds_its_stream():
    computing = Op("vector", stream=1, matmul_flops=FLOPS_A_MS)
    assert step_time([reading(3), *FORK, computing, *JOIN, reading(1)], A3).device == pytest.approx(5.006)


def test_the_host_runs_ahead_of_a_graph_until_a_sync():
    step = [*[reading(0)] * 9, Op("replay"), reading(1, in_graph=True)]
    free = step_time([*step, Op("sync", label=OUTPUT_WAIT)], A3)
    assert (free.device, free.host, free.serial, free.ahead) == pytest.approx((1.02, 0.46, 1.48, 1.02))
    assert step_time([*step, Op("sync")], A3).ahead == pytest.approx(0.46 + 1.002)


def test_small_eager_ops_are_bound_by_the_host():
    assert step_time([reading(0)] * 100, A3).ahead == pytest.approx(4.6)


@pytest.mark.parametrize(
    ("name", "queries", "keys", "ms"),
    [
        ("attention", 1, 2048, 0.1),
        ("attention", 2048, 2048, 6),
        ("indexer", 4, 131072, 0.154),
        ("indexer", 2048, 32768, 5.9),
    ],
)
def test_the_pessimistic_figure_passes_through_the_papers_times(name, queries, keys, ms):
    op = Op("matmul", name, queries=queries, keys=keys)
    assert 1e3 * paper_seconds(op) == pytest.approx(ms)
    assert step_time([op], A3, pessimistic=True).device == pytest.approx(ms)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 100), st.booleans()), min_size=1, max_size=12))
def test_overlap_never_beats_the_bandwidth_nor_loses_to_one_stream(drawn):
    ops = [reading(size / 1e3, stream=stream, in_graph=in_graph) for stream, size, in_graph in drawn]
    time = step_time(ops, A3)
    assert sum(size for _, size, _ in drawn) / 1e3 <= time.device <= 1e3 * sum(seconds(op, A3) for op in ops) + 1e-9
    for stream in range(3):
        spans = [span for span in schedule(ops, A3, 46e-6) if span.op.stream == stream]
        assert all(span.start >= span.issued - 1e-11 for span in spans)
        assert all(
            first.end <= second.start or math.isclose(first.end, second.start) for first, second in pairwise(spans)
        )


def test_counts_tell_ours_from_vllms_and_allow_one_output_wait():
    ops = [Op("vector", label="vllm.inputs"), Op("vector", label="history"), Op("replay", label="vllm.inputs")]
    ops += [Op("matmul", label=f"model.layers.{n}.mlp", in_graph=True) for n in (1, 1, 10)]
    ops += [Op("collective", label="model.layers.1", in_graph=True), *[Op("sync", label=OUTPUT_WAIT)] * 2]
    assert vars(counts(ops)) == {
        "ops_per_step": 6,
        "ops_per_layer": 3,
        "collectives_per_layer": 1,
        "ngram_ops": 1,
        "host_syncs_per_step": 1,
        "our_ops_outside_graph": 1,
        "dispatches_per_step": 3,
    }


def test_a_target_that_needs_the_kinder_rule_is_missed():
    verdicts = [Target("", "", 0.8, *results).verdict for results in ((0.8, 0.7), (0.9, 0.7), (0.9, 0.85), (None,))]
    assert verdicts == ["met", "missed; met only with the host ahead", "missed", "not run"]
