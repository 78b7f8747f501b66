from itertools import pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.bench import published
from longcat_ascend.bench.cost import schedule, step_time
from longcat_ascend.bench.recipe import Recipe
from longcat_ascend.bench.summary import counts
from longcat_ascend.bench.work import OUTPUT_WAIT, Op
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.op_times import Price, Work, price, seconds

A3, CONFIG = CHIPS["A3"], LongcatConfig.from_dict(PUBLISHED)
FORK = [Op("record", event=1), Op("wait", stream=1, event=1)]
JOIN = [Op("record", stream=1, event=2), Op("wait", event=2)]


def busy(ms, cube=0, memory=0, **fields):
    return Op("launch", price=Price(ms / 1e3, cube, memory, 0), **fields)


def collective(kind, size, ranks=8, span=8):
    return Work(kind, message_bytes=size, group_size=ranks, group_span=span)


@pytest.mark.parametrize(
    ("work", "microseconds"),
    [
        (Work("sparse attention", slots=2048), 88),
        (Work("sparse attention", slots=86 * 2048), 6000),
        (Work("indexer", pairs=2048 * 131072), 24_000),
        (Work("indexer", 4 * 131072 * 256, pairs=4 * 131072), 154),
        (Work("dense attention", 8192 * 1152), 32),
        (Work("matmul", 16e6), 19),
        (Work("matmul", 63e6, 2 * 2048 * 7168 * 4608, "int8"), 252),
        (Work("gating", 256 * 1024, rows=256), 35.7),
        (Work("elementwise", 3 * 256 * 7168 * 2), 12),
        (collective("all_reduce", 12e3, 16, 16), 11),
        (collective("all_reduce", 100e6), 28 + 100e6 / 98e3),
        (collective("all_gather", 8 * 465e3), 30),
        (collective("all_gather", 8 * 768 * 1024), 75),
        (collective("all_gather", 8 * 3.5 * 2**20), 172),
        (collective("reduce_scatter", 8 * 3.5 * 2**20), 198),
        (collective("all_to_all", 128 * 8 * 7168 * 2), 129),
    ],
)
def test_ops_cost_what_was_published_for_them(work, microseconds):
    assert 1e6 * seconds(work, A3) == pytest.approx(microseconds, rel=0.1)


def test_the_recipe_which_set_no_price_lands_within_15_percent():
    held_out = published.IN_OUR_KIND_OF_GRAPH
    assert published.modelled_ms(held_out.recipe, CONFIG, "A3") == pytest.approx(7.6, rel=0.15)


def test_a_second_stream_gains_about_what_huawei_measured():
    ms = {point["point"]: point["modelled_ms"] for point in published.comparisons()}
    assert ms["the same on two streams"] / ms["the same in W8A8"] == pytest.approx(7.12 / 8.21, abs=0.05)


def test_huaweis_time_is_shown_only_for_what_it_ran():
    def measured(chip="A3", config=CONFIG, **settings):
        return published.measured_ms(Recipe(**settings), config, chip)

    assert (measured(), measured(context=1024), measured(prefill=True)) == (6.0, 5.76, 216.5)
    other_sizes = LongcatConfig.from_dict(PUBLISHED | {"num_layers": 2})
    assert {measured("A2"), measured(batch=4), measured(context=32768), measured(config=other_sizes)} == {None}


def test_a_group_pays_for_the_wires_that_it_crosses():
    def ms(ranks, span):
        return 1e3 * seconds(collective("all_gather", 1e9, ranks, span), CHIPS["A2"])

    assert ms(2, 2) == pytest.approx(500 / (196 / 7), rel=0.01)  # one of a mesh's seven wires
    assert ms(2, 9) == pytest.approx(500 / 25, rel=0.01)
    assert ms(16, 16) == pytest.approx(875 / 196 + 500 / 8 / 25, rel=0.01)


def test_a_core_limit_gives_that_share_of_the_device():
    whole, third = (price(Work("matmul", 1e9, cube_cores=cores), A3) for cores in (None, 8))
    assert third.seconds - 5e-6 == pytest.approx(3 * (whole.seconds - 5e-6))
    assert (whole.cube_cores, third.cube_cores) == (1, 1 / 3)


@pytest.mark.parametrize(
    ("side", "main", "ms"),
    [
        ({"memory": 1}, {"memory": 1}, 4),
        ({"cube": 1}, {"cube": 1}, 4),
        ({"cube": 1 / 3}, {"cube": 2 / 3}, 3),
        ({"cube": 1}, {"memory": 1}, 3),
    ],
)
def test_streams_overlap_only_where_they_need_different_resources(side, main, ms):
    assert step_time([*FORK, busy(1, stream=1, **side), busy(3, **main), *JOIN]).device_ms == pytest.approx(ms)


def test_a_wait_holds_its_stream():
    assert step_time([busy(3), *FORK, busy(1, stream=1), *JOIN, busy(1)]).device_ms == pytest.approx(5)


@pytest.mark.parametrize(("host_ms", "step_ms"), [(2, 5), (7, 7)])
def test_a_step_costs_the_longer_of_device_and_host_unless_the_host_waits(host_ms, step_ms):
    step = [Op("python", host_seconds=host_ms / 1e3), busy(5)]
    free = step_time([*step, Op("sync", label=OUTPUT_WAIT)])
    assert (free.step_ms, free.alone_ms) == pytest.approx((step_ms, host_ms + 5))
    assert step_time([*step, Op("sync")]).step_ms == pytest.approx(host_ms + 5)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.lists(st.tuples(st.integers(0, 2), st.integers(0, 100), st.floats(0, 1)), min_size=1, max_size=12))
def test_overlap_never_beats_the_bandwidth_nor_loses_to_one_stream(drawn):
    ops = [busy(ms, memory=share, stream=stream, host_seconds=1e-3) for stream, ms, share in drawn]
    least, most = sum(ms * share for _, ms, share in drawn), sum(ms for _, ms, _ in drawn)
    assert least - 1e-6 <= step_time(ops).device_ms <= most + 1e-6
    for stream in range(3):
        timings = [timing for timing in schedule(ops) if timing.op.stream == stream]
        assert all(timing.start >= timing.issued - 1e-11 for timing in timings)
        assert all(first.end <= second.start + 1e-11 for first, second in pairwise(timings))


def test_counts_tell_ours_from_vllms_and_allow_one_output_wait():
    def launch(label, kind="elementwise", in_graph=True):
        return Op("launch", label=label, in_graph=in_graph, host_seconds=float(not in_graph), work=Work(kind))

    ops = [launch("vllm.inputs", in_graph=False), launch("history", in_graph=False), Op("replay", host_seconds=1)]
    ops += [launch(f"model.layers.{n}.mlp") for n in (1, 1, 10)]
    ops += [launch("model.layers.1", "all_reduce"), *[Op("sync", label=OUTPUT_WAIT)] * 2]
    assert vars(counts(ops)) == {
        "ops_per_step": 6,
        "ops_per_layer": 3,
        "collectives_per_layer": 1,
        "ngram_ops": 1,
        "host_syncs_per_step": 1,
        "our_ops_outside_graph": 1,
        "dispatches_per_step": 3,
    }
