"""`bench` on traces of the real engine at the published sizes. Five layers stand for the fourteen."""

import contextlib
import io
import json
import time
from dataclasses import replace
from unittest.mock import Mock
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.bench import host_time, summary, targets, text
from longcat_ascend.bench.answer import answer
from longcat_ascend.bench.plot import plot
from longcat_ascend.bench.published import recipe_ops
from longcat_ascend.bench.recipe import Recipe
from longcat_ascend.bench.tracing import Point, TracedEngine
from longcat_ascend.bench.workloads import Workload, profile
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.weight_format import W8A8
from longcat_ascend.cli import main
from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec

SHALLOW = PUBLISHED | {"num_layers": 5}
MTP = replace(targets.MTP, raw_config=SHALLOW)
CHUNK = MTP.spec.chunk
ONE, MANY, CROWD, PROMPT = Workload(), Workload(19), Workload(192), Workload(1, 7 * CHUNK + 300, 7 * CHUNK + 300)


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "config.json"
    path.write_text(json.dumps(SHALLOW))
    return path


@pytest.fixture(scope="module")
def mtp():
    return profile(MTP, [ONE, MANY, CROWD, PROMPT])


@pytest.mark.emulator
def test_a_decode_step_stays_in_its_graphs_and_never_waits(mtp):
    counts = summary.counts(mtp[ONE].steps[0].ops)
    assert counts.host_syncs_per_step == 0
    assert 0 < counts.our_ops_outside_graph <= 5  # an empty trace, or one that had lost its labels, would give 0
    assert counts.collectives_per_layer == 4
    attentions = [op for op in mtp[ONE].steps[0].ops if op.work and op.work.kind == "sparse attention"]
    assert [op.in_graph for op in attentions] == [True] * (2 * 5 + 3)


@pytest.mark.emulator
def test_in_a_large_step_a_request_fetches_its_window_once_for_all_drafts(mtp):
    """Each of the 24 cores has one request of the rank's 24: its window, then each token's other keys."""
    slots = [op.work.slots for op in mtp[CROWD].steps[0].ops if op.work and op.work.kind == "sparse attention"]
    assert slots[:2] == slots[-2:] == [1024, 4 * 1024]


@pytest.mark.emulator
def test_the_traced_rank_is_not_left_with_a_graphs_padding(mtp):
    """19 requests run in the graph for 24, so the first ranks each score the keys of three."""
    indexer = next(op.work for op in mtp[MANY].steps[0].ops if op.work and op.work.kind == "indexer")
    assert indexer.pairs == pytest.approx(3 * 4 * (4096 - 1040), rel=0.01)


@pytest.mark.emulator
def test_few_layers_and_sampled_chunks_give_the_full_count(mtp):
    chunks = [Workload(1, min(end, PROMPT.context), CHUNK) for end in range(CHUNK, PROMPT.context, CHUNK)]
    chunks.append(Workload(1, PROMPT.context, 300))
    full = profile(replace(MTP, traced_layers=5), [ONE, MANY, *chunks])

    def launches(step):
        return [(op.name, op.label, op.in_graph, op.work) for op in step.ops if op.work and "vllm" not in op.label]

    for workload in (ONE, MANY):
        assert launches(mtp[workload].steps[0]) == launches(full[workload].steps[0])
        assert mtp[workload].total_ms() == pytest.approx(full[workload].total_ms(), rel=1e-3)
    assert len(mtp[PROMPT].steps) < mtp[PROMPT].step_count == len(chunks)
    assert mtp[PROMPT].total_ms() == pytest.approx(sum(full[chunk].total_ms() for chunk in chunks), rel=0.005)


@pytest.mark.emulator
def test_the_answer_comes_first_in_a_few_lines(mtp):
    decode, prefill = answer(mtp[MANY]), answer(mtp[PROMPT])
    assert decode["tokens_per_second"] == pytest.approx(19 * 3.11 * 1e3 / decode["modelled_ms_per_step"])
    assert decode["cautious_tokens_per_second"] == pytest.approx(decode["tokens_per_second"] * 2 / 3.11)
    assert decode["modelled_ms_per_step"] == max(decode["device_ms"], decode["host_ms"])
    assert decode["recipe_best_ms_per_step"] <= decode["recipe_ms_per_step"]
    assert prefill["ttft_ms"] > max(prefill["device_ms"], prefill["host_ms"])
    for result, figure in ((decode, f"{decode['tokens_per_second']:,.0f}"), (prefill, f"{prefill['ttft_ms']:,.1f}")):
        lines = text.answer(result).splitlines()
        assert figure in lines[0] and len(lines) < 10
        assert "sparse_flash_attention" in text.details(result | {"published": []})


@pytest.mark.emulator
def test_the_command_shares_a_batch_among_data_parallel_ranks(config_file):
    timeline = config_file.with_name("timeline.json")
    flags = ["--devices", "8", "--data-parallel-size", "8", "--enable-expert-parallel", "--batch", "24", "--no-stock"]
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["bench", "decode", str(config_file), "--json", "--timeline", str(timeline), *flags]) == 0
    result = json.loads(output.getvalue())
    assert result["tokens_per_second"] == pytest.approx(24e3 / result["modelled_ms_per_token"])
    assert result["recipe_ms_per_step"] > 0 and "7.60" in text.details(result)
    launches = [
        event for event in json.loads(timeline.read_text())["traceEvents"] if event["ph"] == "X" and event["tid"]
    ]
    assert len(launches) == sum(row["count"] for row in result["ops"]) == result["ops_per_step"]
    # Three requests a rank run in the graph for four, and the experts see those of all eight ranks.
    assert {event["args"]["rows"] for event in launches if event["args"]["kind"] == "routing"} == {32}


@pytest.mark.full
@pytest.mark.emulator
def test_the_stock_blocks_compute_as_much_as_ours(config_file, capsys):
    assert main(["bench", "decode", str(config_file), "--json", "--stock", "--devices", "1"]) == 0
    blocks = json.loads(capsys.readouterr().out)["blocks"]
    assert blocks["stock"][0]["gigaflops"] == pytest.approx(blocks["ours"][0]["gigaflops"], rel=0.1)


@pytest.mark.full
@pytest.mark.emulator
def test_one_engine_traces_the_points_asked_for_with_host_tables_and_int8():
    spec = EngineSpec(weight_format=W8A8, int8_kv_cache=True, int8_indexer_cache=True, ngram_tables="host")
    queries = {Workload(3, 40000): 3, Workload(1, 9000, prefill=512): 512}
    for workload, traced in profile(TracedEngine(SHALLOW, spec, "A2"), list(queries)).items():
        launches = [op for op in traced.steps[0].ops if op.work]
        indexer = next(op.work for op in launches if op.name == "npu_quant_lightning_indexer")
        keys = workload.context - 1040 - workload.prefill / 2
        assert indexer.pairs / queries[workload] == pytest.approx(keys, abs=2)
        over_pcie = sum(op.work.host_bytes for op in launches if op.label.startswith("model.embedding"))
        assert over_pcie >= queries[workload] * 3072 * 2


@settings(derandomize=True, deadline=None)
@given(st.integers(1, 40), st.integers(1, 900_000), st.integers(0, 5000), st.sampled_from([1, 4]))
def test_the_traced_steps_stand_for_every_token_of_every_prompt(batch, tokens, cached, ranks):
    engine = TracedEngine(PUBLISHED, EngineSpec(data_parallel_size=ranks))
    points = Workload(batch, cached + tokens, tokens).points(engine)
    assert len(points) <= 6 and max(point.context for point in points) == cached + tokens
    assert all(point.batch * point.prefill <= engine.spec.chunk for point in points)

    def total(of):
        return sum(steps * point.batch * of(point) for point, steps in points.items()) / -(-batch // ranks)

    assert total(lambda point: point.prefill) == pytest.approx(tokens)
    # The pairs of a query and a key, which the indexer's time follows.
    assert total(lambda p: p.prefill * (p.context - p.prefill / 2)) == pytest.approx(tokens * (cached + tokens / 2))


def test_a_decode_is_one_step_of_the_busiest_data_parallel_rank():
    assert Workload(25, 999).points(targets.DATA_PARALLEL) == {Point(4, 999): 1}


def test_the_recipe_has_the_launches_counted_in_its_source():
    ops = recipe_ops(Recipe(), targets.PLAIN.config, "A3")
    counts = summary.counts([op for op in ops if " for " not in op.name])
    assert (counts.ops_per_layer, counts.collectives_per_layer) == (48, 5)
    assert sum(op.is_collective for op in ops) == 84


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["decode", "--batch", "0"], "--batch is 0"),
        (["decode", "--batch", "5000"], "5000 requests"),
        (["decode", "--batch", "200", "--context", "131072"], "do not fit"),
        (["decode", "--memory", "4"], "holds a context of 0"),
        (["decode", "--max-model-len", "1000"], "holds a context of 1,000"),
        (["decode", "--context", "983041"], "983040 positions"),
        (["decode", "-tp", "3"], "3 ranks do not divide"),
        (["decode", "--timeline", "no/such/folder.json"], "Cannot write"),
        (["prefill", "--tokens", "64", "--context", "32"], "longer than its context"),
    ],
)
def test_bad_arguments_are_refused_before_an_engine_starts(config_file, capsys, monkeypatch, words, cause):
    monkeypatch.delattr("longcat_ascend.bench.workloads.trace")
    assert main(["bench", *words, str(config_file)]) == 2
    assert cause in capsys.readouterr().err


def test_devices_are_laid_out_as_plan_lays_them_out(config_file, monkeypatch):
    monkeypatch.setattr("longcat_ascend.cli.bench.profile", refusal := Mock(side_effect=UserError("far enough")))
    main(["bench", "decode", str(config_file), "--devices", "64"])
    spec = refusal.call_args.args[0].spec
    assert (spec.tensor_parallel_size, spec.data_parallel_size) == (8, 8)


def test_host_time_leaves_out_the_emulators_share():
    def spin(seconds):
        end = time.thread_time() + seconds
        while time.thread_time() < end:
            pass

    emulated = eval("lambda: spin(0.03)", {"__name__": "longcat_ascend.emulator.dispatch", "spin": spin})
    assert 0.004 < host_time.cpu_time_outside_the_emulator(lambda: (spin(0.01), emulated()), 5) < 0.02


def test_the_plot_has_a_line_for_each_layout_with_larger_values_higher():
    rows = [
        {"layout": layout, "context": 1024 * n, "tokens_per_second": 900 / n, "ttft_ms": 50 * n}
        for layout in ("a", "b")
        for n in (1, 4)
    ]
    lines = ElementTree.fromstring(plot(rows)).findall(".//{*}polyline")
    (left, low), (right, high) = (map(int, point.split(",")) for point in lines[-1].get("points").split())
    assert len(lines) == 4 and left < right and high < low
