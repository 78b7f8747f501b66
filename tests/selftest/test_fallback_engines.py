"""Engines on the fallbacks that change what vLLM itself runs."""

import pytest

from tests.engine import Engine, Request, assert_exact, random_prompt
from tests.serving.test_mtp import LONGEST, assert_exact_with_drafts, coin, mtp, reference  # noqa: F401

PROBE = {"worker_extension_cls": "tests.selftest.faulty_collectives.FaultyCollectives"}


@pytest.mark.emulator
def test_collectives_that_fail_in_graphs_on_one_rank_leave_an_engine_without_graphs(coin, reference, capfd):  # noqa: F811
    options = {"tensor_parallel_size": 2, "speculative_config": mtp(3), **PROBE}
    with Engine(coin, {"FAULTY_COLLECTIVE": "all_reduce", "HCCL_OP_EXPANSION_MODE": ""}, **options) as engine:
        engine.workers("count_replays")
        assert_exact(reference, engine.answer([Request(random_prompt(length, 0), 5) for length in (3, 70)]))
        assert engine.workers("kernel_option", "graph_collectives") == [False, False]
        assert engine.workers("counted_replays") == [{}, {}]
        assert engine.workers("hccl_mode") == ["AIV"] * 2
    log = "".join(capfd.readouterr())
    assert log.count("LongCat self-test: a graph of collectives is wrong in its all-reduce") == 2  # once on each rank


@pytest.mark.full
@pytest.mark.emulator
def test_an_all_to_all_that_fails_in_graphs_is_not_used(coin, reference):  # noqa: F811
    options = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, **PROBE}
    with Engine(coin, {"FAULTY_COLLECTIVE": "all_to_all"}, **options) as engine:
        engine.workers("count_replays")
        assert_exact(reference, engine.answer([Request(random_prompt(150, 0), 5)]))
        assert engine.workers("kernel_option", "dcp_kernels") == [False, False]
        assert engine.workers("counted_replays")[0]["main"]


def test_the_plain_drafter_drafts_as_the_reference_does_in_graphs(coin, reference):  # noqa: F811
    variables = {"LONGCAT_ASCEND_DRAFT_KERNELS": "off"}
    with Engine(coin, variables, speculative_config=mtp(3), max_model_len=LONGEST) as engine:
        engine.workers("count_replays")
        assert engine.call(_drafter_module) == "longcat_ascend.patches.plain_drafter"
        requests = [Request(random_prompt(length, 1), 14) for length in (1, 20, 170)]
        _, accepted = assert_exact_with_drafts(engine, reference, requests)
        assert engine.workers("counted_replays")[0]["draft"]
    assert len(accepted) > 2


def _drafter_module(llm):
    from vllm.v1.worker.gpu.spec_decode.multi_module_mtp import speculator

    return speculator.cache_inputs.__module__
