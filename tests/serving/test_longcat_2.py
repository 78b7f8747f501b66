"""LongCat-2.0 and 2.5: small on a real engine, and at full size with shapes but no data."""

import json
import re
import shlex
import shutil

import pytest
import torch

from longcat_ascend.bench.tracing import Point, TracedEngine, trace
from longcat_ascend.checkpoint.files import INDEX_FILE, REPORT_FILE
from longcat_ascend.checkpoint.presets import LONGCAT_2_0, LONGCAT_2_5
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random, write_sparse
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8, W8A8_FLOAT_ATTENTION
from longcat_ascend.cli import main
from longcat_ascend.host import local_server
from longcat_ascend.quantize import quantize
from longcat_ascend.reference import load
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.launch import Node, serve_command
from tests.checkpoint.edits import put_tensor
from tests.engine import Engine, Request, assert_exact, assert_greedy, random_prompt
from tests.reference.cases import LONGCAT_2_FEATURES
from tests.serving import test_many_ranks as many_ranks

full = pytest.mark.full
DRAFTS = {"method": "mtp", "num_speculative_tokens": 3}


@pytest.fixture(scope="module")
def small_2_5(tmp_path_factory):
    vision = {"model_type": "pro_v", "vision_config": {"depth": 2}, "auto_map": {"AutoConfig": "absent.Config"}}
    features = LONGCAT_2_FEATURES | vision | {"oe_ignore_tokens": "199:224", "attention_method": "MLA"}
    folder = write_random(tmp_path_factory.mktemp("small-2.5"), **features)
    put_tensor(folder, "model.visual_model.blocks.0.weight", torch.ones(4))
    put_tensor(folder, "model.mtp.oe_embed_tokens0.weight", torch.ones(4))
    return folder


@pytest.mark.parametrize(
    ("tables", "options"),
    [
        pytest.param("device", {}, id="one rank"),
        pytest.param("host", {"tensor_parallel_size": 2, "enable_expert_parallel": True}, id="two ranks", marks=full),
    ],
)
def test_a_small_longcat_2_5_agrees_with_the_reference(small_2_5, tmp_path, tables, options):
    folder = shutil.copytree(small_2_5, tmp_path / "smoothed")
    put_tensor(folder, "model.layers.0.mlp.identity_scale", 2.0 ** (torch.arange(1024) % 3))  # as `quantize` may add
    prompts = [random_prompt(200, 0), [*random_prompt(20, 0), 199, 5], [223]]
    assert {*prompts[0]} & {*range(199, 224)}
    with Engine(folder, {"LONGCAT_ASCEND_NGRAM_TABLES": tables}, speculative_config=DRAFTS, **options) as engine:
        answers = engine.answer([Request(prompt, 6, sampling={"prompt_logprobs": 2}) for prompt in prompts])
    assert_exact(load(folder), answers)
    assert_greedy(load(folder), answers)


@full
@pytest.mark.emulator
def test_two_nodes_in_the_layout_of_plan_are_exact_and_pass_check(small_2_5, tmp_path):
    engine = EngineSpec(2, 2, 2, enable_expert_parallel=True, draft_tokens=3, ngram_tables="host")
    port = local_server.free_port()
    flags = [serve_command("", engine, Node(2, rank, "127.0.0.1", port), name="m")[3:] for rank in range(2)]
    flags = [[*own, "-cc.cudagraph_mode=FULL_DECODE_ONLY"] for own in flags]
    shared = engine.environment() | {"LONGCAT_ASCEND_DCP_KERNELS": "off"}  # interpreted Triton takes minutes
    variables = [shared | {"ASCEND_RT_VISIBLE_DEVICES": devices} for devices in ("0,1", "2,3")]
    with many_ranks.nodes(small_2_5, tmp_path, *flags, variables=variables) as server:
        many_ranks.assert_each_rank_exact(server, load(small_2_5))
        assert main(["check", str(small_2_5), "--url", server.url]) == 0


def test_a_small_longcat_2_5_is_quantised_without_its_unused_tensors(small_2_5, tmp_path):
    quantized = quantize(small_2_5, tmp_path / "w8a8")
    assert json.loads((quantized.folder / REPORT_FILE).read_text())["damage"]["kl"] < 0.01
    assert not re.search("visual|mtp.oe_embed", (quantized.folder / INDEX_FILE).read_text())


@full
@pytest.mark.emulator
def test_bench_models_the_engine_that_plan_prints_for_64_devices(tmp_path, capsys):
    """Its trace also holds that layout to every op's limits."""
    (tmp_path / "config.json").write_text(json.dumps(LONGCAT_2_5))
    words = [str(tmp_path), "--chip", "A2", "--devices", "64", "--quantization", "w8a8", "--json"]
    assert main(["plan", *words]) == 0
    words += shlex.split(json.loads(capsys.readouterr().out)["flags"])
    assert main(["bench", "decode", *words, "--batch", "64", "--context", "32768"]) == 0
    assert json.loads(capsys.readouterr().out)["tokens_per_second"] > 0
    assert main(["bench", "prefill", *words, "--tokens", "4096", "--context", "524000"]) == 0
    assert json.loads(capsys.readouterr().out)["ttft_ms"] > 0


def test_the_full_size_opens_with_the_known_count_of_tensors(tmp_path):
    stored = Checkpoint.open(write_sparse(tmp_path, LONGCAT_2_0)).stored
    assert len(stored) + 2 * 16 == 88_780  # the released index, which has the drafter's 16 tables and projections too


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("weight_format", "chip", "tensor_parallel", "ranks", "tables"),
    [
        pytest.param(W8A8_FLOAT_ATTENTION, "A3", 16, 64, "host", id="W8A8 on 4 A3 nodes"),
        pytest.param(W8A8, "A2", 8, 64, "device", id="all int8 on 8 A2 nodes", marks=full),
        pytest.param(BFLOAT16, "A3", 16, 128, "device", id="bfloat16 on 8 A3 nodes", marks=full),
    ],
)
def test_one_rank_at_full_size_is_within_every_ops_limits(weight_format, chip, tensor_parallel, ranks, tables):
    """The emulator's ops refuse what is past their limits, even without data."""
    layout, longest = (
        (tensor_parallel, ranks // tensor_parallel, tensor_parallel),
        LONGCAT_2_5["max_position_embeddings"],
    )
    spec = EngineSpec(*layout, True, weight_format, draft_tokens=3, max_model_len=longest, ngram_tables=tables)
    points = [Point(32, 4096), Point(1, longest - 64), Point(1, longest - 64, prefill=2048)]
    steps = trace(TracedEngine(LONGCAT_2_5, spec, chip), points)
    assert len(steps) == len(points)
    for events in steps.values():
        assert sum("lightning_indexer" in event.name for event in events) >= 38
