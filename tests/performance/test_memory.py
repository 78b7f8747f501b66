"""The memory arithmetic, against what real engines allocate at the published sizes. Run with -s for the figures."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.synthetic import write_sparse
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.performance import memory
from longcat_ascend.performance.memory import Setup
from tests.engine import Engine

full = pytest.mark.full
GIB = 1 << 30
REAL = Setup(LongcatConfig.from_dict(PUBLISHED), int(60.96 * GIB))
TWO_LAYERS = {"num_layers": 2}
INT8_CACHES = {"int8_latent_cache": True, "int8_index_cache": True}


def context_of(llm):
    return llm.llm_engine.vllm_config.model_config.max_model_len


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("sizes", "changes", "graphs"),
    [
        pytest.param(
            TWO_LAYERS,
            {"device_bytes": 12 * GIB, "quantized": True, "draft_steps": 3, "most_requests": 4, **INT8_CACHES},
            False,
            id="two-layers",
        ),
        pytest.param({}, {"quantized": True}, True, id="w8a8-on-one", marks=full),
        pytest.param({}, {"cards": 2}, True, id="bf16-on-two", marks=full),
        pytest.param({}, {"quantized": True, "draft_steps": 3, **INT8_CACHES}, True, id="all-int8-mtp", marks=full),
        pytest.param({}, {"cards": 4, "draft_steps": 3}, False, id="bf16-on-four", marks=full),
        pytest.param(
            TWO_LAYERS,
            {"cards": 2, "quantized": True, "expert_parallel": True, "most_tokens": 512},
            False,
            id="the-sampler-sets-the-peak",
            marks=full,
        ),
    ],
)
def test_the_counts_are_within_2_percent_of_the_engines(tmp_path, sizes, changes, graphs):
    setup = replace(REAL, config=LongcatConfig.from_dict(PUBLISHED | sizes), **changes)
    setup = replace(setup, host_tables=memory.needs_host_tables(setup))
    options = {
        "skip_tokenizer_init": True,
        "worker_extension_cls": "tests.memory_probe.MemoryProbe",
        "enforce_eager": not graphs,
        "tensor_parallel_size": setup.cards,
        "enable_expert_parallel": setup.expert_parallel,
        "max_num_seqs": setup.most_requests,
        "max_num_batched_tokens": setup.most_tokens,
        "kv_cache_dtype": "int8" if setup.int8_latent_cache else "auto",
        "attention_config": {"indexer_kv_dtype": "int8" if setup.int8_index_cache else "auto"},
        "speculative_config": {"method": "mtp", "num_speculative_tokens": 3} if setup.draft_steps else None,
    }
    devices = Settings(devices=setup.cards, memory_bytes=setup.device_bytes, shapes_only=True)
    with Engine(write_sparse(tmp_path, PUBLISHED | sizes, setup.quantized), devices.variables(), defaults=options) as e:
        cards, context = e.workers("memory"), e.call(context_of)

    counted = {
        "weights": sum(memory.weights(setup).values()),
        "activations": memory.activations(setup),
        "cache": memory.room_for_cache(setup) + memory.runtime(setup),  # the emulator has no runtime to allow for
        "host tables": memory.host_memory(setup)[memory.TABLES],
        "token table": memory.token_table(setup),
    }
    print(f"\ncontext: {context:,} in the engine, {memory.longest_context(setup):,} planned; {cards[0]}; {counted}")
    for card in cards:
        assert {part: card[part] for part in counted} == pytest.approx(counted, rel=0.02)
        assert card["cache"] == card["cache tokens"] * memory.cache_per_token(setup)
        in_all = counted["weights"] + counted["cache"] + memory.request_state(setup)
        assert card["allocated"] == pytest.approx(in_all, rel=0.02)
    assert context >= memory.longest_context(setup) >= memory.USEFUL_CONTEXT


@pytest.mark.parametrize(
    ("changes", "on_host"),
    [
        ({"cards": 2}, True),  # does not fit otherwise
        ({"cards": 2, "quantized": True}, True),  # fits, with a short context
        ({"cards": 2, "quantized": True, "context": 100_000}, False),  # which is all that was asked for
        ({"cards": 4}, False),
        ({"cards": 4, "context": 983_040}, True),
        ({"cards": 8}, False),
    ],
)
def test_auto_moves_the_tables_only_when_needed(changes, on_host):
    assert memory.needs_host_tables(replace(REAL, **changes)) == on_host


def test_auto_makes_room_for_a_fixed_cache():
    assert [memory.needs_host_tables(replace(REAL, cards=4), size * GIB) for size in (10, 30)] == [False, True]


def test_auto_leaves_tables_whose_moving_would_gain_nothing():
    config = LongcatConfig.from_dict(PUBLISHED | {"oe_vocab_size_ratio": 0.1})
    setup = replace(REAL, config=config, cards=2, device_bytes=45 * GIB)
    assert 0 < memory.longest_context(setup) < memory.USEFUL_CONTEXT
    assert not memory.needs_host_tables(setup)


SAVINGS = ("quantized", "host_tables", "int8_latent_cache", "int8_index_cache")


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 128), st.sets(st.sampled_from(SAVINGS)), st.sampled_from(SAVINGS))
def test_no_saving_and_no_further_card_shortens_the_context(cards, gib, savings, another):
    setup = replace(REAL, cards=cards, device_bytes=gib * GIB, **dict.fromkeys(savings, True))
    for better in (replace(setup, **{another: True}), replace(setup, cards=2 * cards)):
        assert memory.longest_context(better) >= memory.longest_context(setup)
