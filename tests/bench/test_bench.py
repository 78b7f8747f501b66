"""The counted targets, on traces of the real engine at the published sizes. Two layers stand for the fourteen."""

import contextlib
import io
import json
from dataclasses import fields
from xml.etree import ElementTree

import pytest

from longcat_ascend.bench import summary, targets
from longcat_ascend.bench.plot import plot
from longcat_ascend.bench.recipe import Recipe
from longcat_ascend.bench.report import Step, trace_step
from longcat_ascend.bench.tracing import Deployment, Point, trace
from longcat_ascend.bench.work import Routing, ops_of
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.cli import main

SHALLOW = PUBLISHED | {"num_layers": 2}


@pytest.fixture(scope="module")
def config_file(tmp_path_factory):
    path = tmp_path_factory.mktemp("bench") / "config.json"
    path.write_text(json.dumps(SHALLOW))
    return path


@pytest.fixture(scope="module")
def decode(config_file):
    timeline = config_file.with_name("timeline.json")
    with contextlib.redirect_stdout(io.StringIO()) as output:
        assert main(["bench", "decode", str(config_file), "--json", "--no-stock", "--timeline", str(timeline)]) == 0
    return json.loads(output.getvalue()), json.loads(timeline.read_text())


@pytest.mark.emulator
def test_the_counted_targets(decode):
    plain = summary.Counts(*(decode[0][field.name] for field in fields(summary.Counts)))
    mtp = trace_step(Deployment(SHALLOW, mtp=True), Point())
    assert [target for target in targets.counted(plain, mtp.counts) if target.verdict != "met"] == []
    # An empty trace, or one that had lost its labels, would meet them too.
    assert min(plain.collectives_per_layer, plain.ngram_ops, plain.our_ops_outside_graph) > 0
    attentions = [op for op in mtp.ops if "attention" in op.name]
    assert [(op.in_graph, op.queries, op.keys) for op in attentions] == [(True, 4, 2048)] * (2 * 2 + 3)


@pytest.mark.emulator
def test_the_tables_and_the_timeline_hold_every_launch(decode):
    result, timeline = decode
    on_streams = [event for event in timeline["traceEvents"] if event["ph"] == "X" and event["tid"]]
    assert len(on_streams) == sum(row["count"] for row in result["ops"]) == result["ops_per_step"]
    assert {"modelled_ms_per_step", "modelled_ms_per_token", "recipe_ms_per_step"} <= result.keys()


@pytest.mark.full
@pytest.mark.emulator
def test_the_stock_blocks_read_as_many_experts_as_ours(config_file, capsys):
    assert main(["bench", "decode", str(config_file), "--json"]) == 0
    blocks = json.loads(capsys.readouterr().out)["blocks"]
    assert blocks["stock"][1]["gigaflops"] == pytest.approx(blocks["ours"][1]["gigaflops"], rel=0.1)


@pytest.mark.full
@pytest.mark.emulator
def test_one_engine_traces_the_points_asked_for_with_host_tables_and_int8():
    deployment = Deployment(SHALLOW, "A2", 1, w8a8=True, int8_caches=True, tables="host")
    points = {Point(3, 40000): 3, Point(1, 9000, prefill=512): 512}
    traces = trace(deployment, list(points))
    for point, queries in points.items():
        ops = Step.of(deployment, point, traces).ops
        indexer = next(op for op in ops if op.name == "npu_quant_lightning_indexer")
        assert (indexer.queries, indexer.keys) == (
            queries,
            pytest.approx(point.context - 1040 - point.prefill / 2, abs=1),
        )
        assert sum(op.host_bytes for op in ops if op.label.startswith("model.embedding")) >= queries * 3072 * 2


def test_the_recipe_has_the_launches_counted_in_its_source():
    config = LongcatConfig.from_dict(PUBLISHED)
    ops = ops_of(Recipe().events(config), Routing.of(config))
    counts = summary.counts([op for op in ops if not op.implicit])
    assert (counts.ops_per_layer, counts.collectives_per_layer) == (48, 5)
    assert sum(op.kind == "collective" for op in ops) == 84


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["decode", "--batch", "0"], "--batch is 0"),
        (["decode", "--batch", "5000"], "5000"),
        (["decode", "--context", "983041"], "983040 positions"),
        (["decode", "--devices", "3"], "3 cards do not divide"),
        (["decode", "--timeline", "no/such/folder.json"], "Cannot write"),
        (["prefill", "--tokens", "64", "--context", "32"], "longer than its context"),
    ],
)
def test_bad_arguments_are_refused_before_an_engine_starts(config_file, capsys, words, cause):
    assert main(["bench", *words, str(config_file)]) == 2
    assert cause in capsys.readouterr().err


def test_the_plot_puts_slower_steps_higher():
    rows = [{"context": 1024 * n, "recipe": 5 * n, "pessimistic": 7, "serial": 4, "ahead": 3} for n in (1, 4)]
    recipe = ElementTree.fromstring(plot(rows)).find("{*}polyline")
    (left, low), (right, high) = (map(int, point.split(",")) for point in recipe.get("points").split())
    assert left < right and high < low
