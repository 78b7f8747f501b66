"""The self-test, against emulated ops made to misbehave."""

import dataclasses
import multiprocessing
import os
from unittest.mock import Mock, patch

import pytest
import torch

from longcat_ascend.checkpoint import weight_format
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.layout import linear_modules
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import PUBLISHED, preset_config, write_random, write_sparse
from longcat_ascend.comparison import Precision
from longcat_ascend.emulator import cores
from longcat_ascend.errors import UserError
from longcat_ascend.reference import load
from longcat_ascend.spec import hccl
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions
from tests.accuracy.bad_ops import misbehaving
from tests.accuracy.device import SMALL, as_in_a_worker
from tests.engine import Engine, Request, assert_exact, random_prompt
from tests.model.contexts import context_of_checkpoint

pytestmark = pytest.mark.emulator
BFLOAT16, INT8 = Precision(), Precision(torch.bfloat16, weight_format.W8A8, True, True)


@pytest.fixture(scope="module")
def vllm_config(tmp_path_factory):
    with as_in_a_worker(tmp_path_factory.mktemp("probes")) as vllm_config:
        yield vllm_config


@pytest.fixture
def self_test(vllm_config, tmp_path, monkeypatch):
    """Returns the kernel options that it switched off, and its warnings."""
    from longcat_ascend import selftest

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))

    def run(precision=BFLOAT16, config=SMALL, ranks=1, drafts=0):
        wanted, engine = KernelOptions.fastest(config, ranks), EngineSpec(draft_tokens=drafts)
        setup = selftest.TrialSetup(config, torch.device("npu", 0), precision, wanted, engine=engine)
        with patch.object(selftest, "on_any_rank", str), patch.object(selftest.logger, "warning") as warning:
            kernels = selftest.working_kernels.__wrapped__(setup, "a test")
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
def test_correct_ops_keep_every_option(self_test, precision, raw):
    assert self_test(precision, LongcatConfig.from_dict(raw), drafts=3) == (set(), "")


@pytest.mark.parametrize(
    ("op", "setting"),
    [
        ("small_pages_read_as_large", "page_shift"),
        ("float32_gates_refused", "float32_gates"),
        ("prolog_scales_the_latent", "prolog"),
        ("prolog_writes_padding", "prolog"),
        ("gating_renormalises", "fused_router"),
        ("empty_groups_refused", "grouped_experts"),
    ],
)
def test_takes_the_fallback_and_says_so(self_test, op, setting):
    with misbehaving(op):
        switched, warnings = self_test()
    assert switched == {setting}
    assert f"LONGCAT_ASCEND_{setting.upper()}=off" in warnings


def test_an_op_that_refuses_a_request_with_no_query_keeps_tokens_unsplit(self_test, monkeypatch):
    from longcat_ascend.emulator.ops.kernels import KERNELS

    assert self_test(ranks=2) == (set(), "")
    name = "_C_ascend::npu_sparse_flash_attention"
    attend = KERNELS[name]

    def refusing(*arguments, **named):
        ends = named["actual_seq_lengths_query"]
        assert ends.is_meta or ends[0] > 0
        return attend(*arguments, **named)

    monkeypatch.setitem(KERNELS, name, refusing)
    assert self_test(ranks=2)[0] == {"split_tokens"}


def test_a_graph_that_loses_its_second_stream_gets_only_one(self_test):
    from longcat_ascend.emulator import streams

    replay = streams.replay

    def first_stream_only(graph):
        replay(dataclasses.replace(graph, steps=[step for step in graph.steps if step[0] == graph.origin]))

    with patch.object(streams, "replay", first_stream_only):
        assert self_test()[0] == {"second_stream"}


def is_on_few_cores():
    return torch.npu.current_stream().stream_id in cores.limits


@pytest.mark.parametrize(("precision", "lost"), [(BFLOAT16, "keys"), (INT8, "key_scales")])
def test_a_cache_write_that_fails_on_few_cores_keeps_one_stream(self_test, monkeypatch, precision, lost):
    from longcat_ascend.model.attention.paged_cache import PagedCache

    write = PagedCache.write

    def on_all_cores_only(cache, slots, rows):
        if not (is_on_few_cores() and cache.name.endswith(lost)):
            write(cache, slots, rows)

    monkeypatch.setattr(PagedCache, "write", on_all_cores_only)
    switched, warnings = self_test(precision)
    assert switched == {"second_stream"}
    assert f"wrong in its {lost}" in warnings


def test_gates_that_are_wrong_on_few_cores_keep_one_stream(self_test, monkeypatch):
    from longcat_ascend.model.attention.indexer import Indexer

    write = Indexer.write_cache
    monkeypatch.setattr(Indexer, "write_cache", lambda *given: -write(*given) if is_on_few_cores() else write(*given))
    switched, warnings = self_test()
    assert switched == {"second_stream"}
    assert "wrong in its gates" in warnings


def test_the_second_stream_is_tried_with_the_real_ops_side_by_side(self_test, monkeypatch):
    monkeypatch.setattr(torch.npu, "set_stream_limit", lambda *_: None)  # a CANN that ignores the limits
    switched, warnings = self_test()
    assert switched == {"second_stream"}
    assert "possible deadlock: npu::npu_mla_prolog_v3" in warnings


def replace_prolog(monkeypatch, kernel):
    from longcat_ascend.emulator.ops.kernels import KERNELS

    monkeypatch.setitem(KERNELS, "npu::npu_mla_prolog_v3", kernel)


def test_the_start_after_a_crash_avoids_the_option_and_says_so(self_test, monkeypatch):
    replace_prolog(monkeypatch, lambda *_, **__: os._exit(9))
    for status in (9, 0):
        start = multiprocessing.get_context("fork").Process(target=self_test)
        start.start()
        start.join()
        assert start.exitcode == status
    switched, warnings = self_test()
    assert "prolog" in switched
    assert "crashed or broke the device at an earlier start" in warnings
    assert "LONGCAT_ASCEND_PROLOG=off" in warnings


def test_the_start_after_an_op_that_broke_the_device_avoids_it(self_test, monkeypatch):
    from longcat_ascend.emulator.ops.kernels import KERNELS

    with monkeypatch.context() as device:

        def fault(*_, **__):
            for name in KERNELS:
                device.setitem(KERNELS, name, fault)
            raise RuntimeError("507015")

        replace_prolog(monkeypatch, fault)
        with pytest.raises(UserError, match="507015.*next start uses.*PROLOG=off"):
            self_test()
    assert "prolog" in self_test()[0]


def test_the_start_after_hccl_failed_in_our_mode_leaves_it_the_default(self_test, monkeypatch):
    from longcat_ascend import selftest
    from longcat_ascend.selftest import collective_trials

    engine, environment = EngineSpec(tensor_parallel_size=2), {}
    setup = selftest.TrialSetup(SMALL, torch.device("npu", 0), BFLOAT16, KernelOptions.fastest(SMALL), engine=engine)
    monkeypatch.setattr(collective_trials, "_groups", Mock(side_effect=RuntimeError("vector core timeout")))
    monkeypatch.setattr(selftest, "on_any_rank", lambda vote: vote)
    monkeypatch.setenv(hccl.VARIABLE, "AIV")
    with pytest.raises(UserError, match="vector core timeout.*next start avoids HCCL_OP_EXPANSION_MODE=AIV"):
        selftest.working_kernels.__wrapped__(setup, "a test")
    hccl.default_expansion_mode(engine, environment)
    assert environment == {}


def test_a_crash_is_remembered_by_nothing_that_depends_on_the_hash_seed(vllm_config, tmp_path):
    from longcat_ascend import selftest

    context = context_of_checkpoint(Checkpoint.open(write_sparse(tmp_path, preset_config("small"))))
    mixed = dataclasses.replace(weight_format.W8A8, float_groups=frozenset({"one group", "another group"}))
    with patch.object(selftest, "working_kernels") as working_kernels:
        for stored in (weight_format.W8A8, mixed):
            selftest.confirmed(dataclasses.replace(context, engine=EngineSpec(weight_format=stored)))
    assert len({call.args[1] for call in working_kernels.call_args_list}) == 1


def test_int8_that_only_a_later_layer_has_is_tried(self_test, monkeypatch):
    from longcat_ascend.emulator.ops.kernels import KERNELS

    in_layer_0 = {weight_format.group_of(name) for name in linear_modules(SMALL) if name.startswith("model.layers.0.")}
    mixed = dataclasses.replace(weight_format.W8A8, float_groups=frozenset(in_layer_0))
    monkeypatch.setitem(KERNELS, "npu::npu_quant_matmul", lambda *_, **__: 1 / 0)
    with pytest.raises(UserError, match="ZeroDivisionError"):
        self_test(Precision(weight_format=mixed))


@pytest.mark.parametrize("drafts", [1, 2, 3])
def test_the_plain_drafter_does_what_vllms_kernels_do(vllm_config, drafts):
    from longcat_ascend.patches import plain_drafter
    from longcat_ascend.selftest.draft_trials import TrialSetup, one_step

    device, kernels = torch.device("npu", 0), KernelOptions.fastest(SMALL)
    setup = TrialSetup(SMALL, device, BFLOAT16, kernels, engine=EngineSpec(draft_tokens=drafts))
    for seed in range(6):
        plain, upstream = (one_step(way, setup, device, seed) for way in (plain_drafter, plain_drafter.speculator))
        torch.testing.assert_close(plain, upstream, rtol=0, atol=0)


def test_a_drafter_kernel_that_does_nothing_is_replaced(self_test, monkeypatch):
    from longcat_ascend.patches import plain_drafter

    assert self_test(drafts=3) == (set(), "")
    monkeypatch.setattr(plain_drafter.speculator, "pad_trailing_draft_slots", lambda *_: None)
    assert self_test(drafts=3)[0] == {"draft_kernels"}


@pytest.mark.parametrize(
    ("op", "precision", "message"),
    [
        ("long_queries_lose_the_mask", BFLOAT16, "the indexer is wrong in its selection"),
        ("scatter_wraps_padding", BFLOAT16, "slot -1"),
        ("key_scales_ignored", INT8, "the indexer is wrong in its selection"),
        ("int8_attention_is_576_wide", INT8, "attention raised"),
    ],
)
def test_refuses_to_start_with_no_fallback_left(self_test, op, precision, message):
    with misbehaving(op), pytest.raises(UserError, match=f"{message}.*No fallback"):
        self_test(precision)


def test_refuses_a_device_that_hashes_wrongly(self_test):
    from longcat_ascend.maths.ngram import NgramHash

    forward = NgramHash.forward

    def wrong(hashed, windows):
        return forward(hashed, windows if windows.is_cpu else windows | 1)

    with patch.object(NgramHash, "forward", wrong), pytest.raises(UserError, match="the n-gram hash is wrong"):
        self_test()


def test_refuses_a_wrong_option_that_the_user_forced(self_test, monkeypatch):
    monkeypatch.setenv("LONGCAT_ASCEND_PROLOG", "on")
    with misbehaving("prolog_scales_the_latent"), pytest.raises(UserError, match="Unset LONGCAT_ASCEND_PROLOG"):
        self_test()


@pytest.mark.full
def test_one_faulty_rank_moves_both_to_the_fallback(tmp_path):
    options = {"tensor_parallel_size": 2, "worker_extension_cls": "tests.accuracy.bad_ops.OnSecondCard"}
    with Engine(write_random(tmp_path), {"BAD_OP": "prolog_scales_the_latent"}, **options) as engine:
        assert engine.workers("chosen_prolog") == [False, False]
        assert_exact(load(tmp_path), engine.answer([Request(random_prompt(150, seed=0))]))
