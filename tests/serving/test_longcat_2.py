"""LongCat-2.0 and 2.5: small on a real engine, and at full size with shapes but no data."""

import pytest
import torch

from longcat_ascend.bench.tracing import Point, TracedEngine, trace
from longcat_ascend.checkpoint.presets import LONGCAT_2_0, LONGCAT_2_5
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random, write_sparse
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8, W8A8_FLOAT_ATTENTION
from longcat_ascend.reference import load
from longcat_ascend.spec.engine import EngineSpec
from tests.checkpoint.edits import put_tensor
from tests.engine import Engine, Request, assert_exact, assert_greedy, random_prompt
from tests.reference.cases import LONGCAT_2_FEATURES

full = pytest.mark.full


@pytest.mark.parametrize(
    ("tables", "options"),
    [
        pytest.param("device", {}, id="one rank"),
        pytest.param("host", {"tensor_parallel_size": 2, "enable_expert_parallel": True}, id="two ranks", marks=full),
    ],
)
def test_a_small_longcat_2_5_agrees_with_the_reference(tmp_path, tables, options):
    vision = {"model_type": "pro_v", "vision_config": {"depth": 2}, "auto_map": {"AutoConfig": "absent.Config"}}
    folder = write_random(tmp_path, **LONGCAT_2_FEATURES, **vision, oe_ignore_tokens="199:224", attention_method="MLA")
    put_tensor(folder, "model.visual_model.blocks.0.weight", torch.ones(4))
    put_tensor(folder, "model.mtp.oe_embed_tokens0.weight", torch.ones(4))
    put_tensor(folder, "model.layers.0.mlp.identity_scale", 2.0 ** (torch.arange(1024) % 3))  # as `quantize` may add
    prompts = [random_prompt(200, 0), [*random_prompt(20, 0), 199, 5], [223]]
    assert {*prompts[0]} & {*range(199, 224)}
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    with Engine(folder, {"LONGCAT_ASCEND_NGRAM_TABLES": tables}, speculative_config=drafts, **options) as engine:
        answers = engine.answer([Request(prompt, 6, sampling={"prompt_logprobs": 2}) for prompt in prompts])
    assert_exact(load(folder), answers)
    assert_greedy(load(folder), answers)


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
