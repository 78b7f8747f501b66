"""The start-up guard, against emulated ops made to misbehave."""

import dataclasses
from unittest.mock import patch

import pytest
import torch

from longcat_ascend.checkpoint import weight_format
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.synthetic import PUBLISHED, preset_config, write_random
from longcat_ascend.comparison import Precision
from longcat_ascend.errors import UserError
from longcat_ascend.reference import load
from longcat_ascend.spec.kernel_options import KernelOptions
from tests.accuracy.bad_ops import misbehaving
from tests.accuracy.device import SMALL, as_in_a_worker
from tests.engine import Engine, Request, assert_exact, random_prompt

pytestmark = pytest.mark.emulator
BFLOAT16, INT8 = Precision(), Precision(torch.bfloat16, weight_format.W8A8, True, True)


@pytest.fixture(scope="module")
def vllm_config(tmp_path_factory):
    with as_in_a_worker(tmp_path_factory.mktemp("probes")) as vllm_config:
        yield vllm_config


@pytest.fixture
def guard(vllm_config):
    """Returns the kernels that it switched off, and its warnings."""
    from longcat_ascend import selftest

    def run(precision=BFLOAT16, config=SMALL, cards=1):
        wanted = KernelOptions.fastest(config, cards)
        with patch.object(selftest, "_on_any_rank", str), patch.object(selftest.logger, "warning") as warning:
            kernels = selftest.working_kernels.__wrapped__(
                selftest.TrialSetup(config, torch.device("npu", 0), precision, wanted)
            )
        assert not vllm_config.compilation_config.static_forward_context
        switched = {name for name, is_on in dataclasses.asdict(wanted).items() if is_on != getattr(kernels, name)}
        return switched, "\n".join(call.args[0] % call.args[1:] for call in warning.call_args_list)

    return run


@pytest.mark.parametrize(
    ("precision", "raw"),
    [
        (BFLOAT16, PUBLISHED),
        (INT8, preset_config("small")),
        (Precision(torch.float32, weight_format.BFLOAT16, True, True), preset_config("small")),
        (Precision(torch.float32, weight_format.W8A8, True, True), preset_config("small")),
        (Precision(torch.float32), preset_config("narrow", index_topk=40, index_init_tokens=3, index_local_tokens=9)),
        (BFLOAT16, preset_config("small", index_topk=80, zero_expert_num=0)),  # no key is scored
        (BFLOAT16, preset_config("small", index_topk=1, index_init_tokens=0, index_local_tokens=0, moe_topk=1)),
    ],
)
def test_sound_ops_keep_every_path(guard, precision, raw):
    assert guard(precision, LongcatConfig.from_dict(raw)) == (set(), "")


@pytest.mark.parametrize(
    ("op", "setting"),
    [
        ("small_pages_read_as_large", "page_shift"),
        ("float32_gates_refused", "float32_gates"),
        ("prolog_scales_the_latent", "prolog"),
        ("prolog_writes_padding", "prolog"),
    ],
)
def test_takes_the_other_path_and_says_so(guard, op, setting):
    with misbehaving(op):
        switched, warnings = guard()
    assert switched == {setting}
    assert f"LONGCAT_ASCEND_{setting.upper()}=off" in warnings


def test_an_op_that_refuses_a_request_with_no_query_keeps_tokens_unsplit(guard, monkeypatch):
    from longcat_ascend.emulator.ops.kernels import KERNELS

    assert guard(cards=2) == (set(), "")
    name = "_C_ascend::npu_sparse_flash_attention"
    attend = KERNELS[name]

    def refusing(*arguments, **named):
        assert named["actual_seq_lengths_query"][0] > 0
        return attend(*arguments, **named)

    monkeypatch.setitem(KERNELS, name, refusing)
    assert guard(cards=2)[0] == {"split_tokens"}


def test_a_graph_that_loses_its_second_stream_gets_only_one(guard):
    from longcat_ascend.emulator import streams

    replay = streams.replay

    def first_stream_only(graph):
        replay(dataclasses.replace(graph, steps=[step for step in graph.steps if step[0] == graph.origin]))

    with patch.object(streams, "replay", first_stream_only):
        assert guard()[0] == {"second_stream"}


@pytest.mark.parametrize(
    ("op", "precision", "message"),
    [
        ("long_queries_lose_the_mask", BFLOAT16, "the indexer is wrong in its selection"),
        ("scatter_wraps_padding", BFLOAT16, "slot -1"),
        ("gating_renormalises", BFLOAT16, "the MoE is wrong in its routing weights"),
        ("empty_groups_refused", BFLOAT16, "the MoE raised"),
        ("key_scales_ignored", INT8, "the indexer is wrong in its selection"),
        ("int8_attention_is_576_wide", INT8, "attention raised"),
    ],
)
def test_refuses_to_start_with_no_path_left(guard, op, precision, message):
    with misbehaving(op), pytest.raises(UserError, match=f"{message}.*No other path"):
        guard(precision)


def test_refuses_a_device_that_hashes_wrongly(guard):
    from longcat_ascend.maths.ngram import NgramHash

    forward = NgramHash.forward

    def wrong(hashed, windows):
        return forward(hashed, windows if windows.is_cpu else windows | 1)

    with patch.object(NgramHash, "forward", wrong), pytest.raises(UserError, match="the n-gram hash is wrong"):
        guard()


def test_refuses_a_wrong_path_that_the_user_forced(guard, monkeypatch):
    monkeypatch.setenv("LONGCAT_ASCEND_PROLOG", "on")
    with misbehaving("prolog_scales_the_latent"), pytest.raises(UserError, match="Unset LONGCAT_ASCEND_PROLOG"):
        guard()


@pytest.mark.full
def test_one_faulty_card_moves_both_to_the_other_path(tmp_path):
    options = {"tensor_parallel_size": 2, "worker_extension_cls": "tests.accuracy.bad_ops.OnSecondCard"}
    with Engine(write_random(tmp_path), {"BAD_OP": "prolog_scales_the_latent"}, **options) as engine:
        assert engine.workers("chosen_prolog") == [False, False]
        assert_exact(load(tmp_path), engine.answer([Request(random_prompt(150, seed=0))]))
