"""The memory arithmetic, against what real engines allocate at the published sizes. Run with -s for the figures."""

from dataclasses import replace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.checkpoint.synthetic import write_sparse
from longcat_ascend.checkpoint.weight_format import W8A8
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.spec import memory
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.memory import MemoryBudget
from tests.engine import Engine

full = pytest.mark.full
GIB = 1 << 30
REAL = MemoryBudget(LongcatConfig.from_dict(PUBLISHED), EngineSpec(), int(60.96 * GIB))
TWO_LAYERS = {"num_layers": 2}
INT8_CACHES = {"int8_kv_cache": True, "int8_indexer_cache": True}


def context_of(llm):
    return llm.llm_engine.vllm_config.model_config.max_model_len


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("sizes", "changes", "graphs"),
    [
        pytest.param(
            TWO_LAYERS,
            {"weight_format": W8A8, "draft_tokens": 3, "max_num_seqs": 4, **INT8_CACHES},
            False,
            id="two-layers",
        ),
        pytest.param(
            TWO_LAYERS,
            {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "draft_tokens": 3, "max_num_seqs": 4},
            False,
            id="sharded",
            marks=full,
        ),
        pytest.param({}, {"weight_format": W8A8}, True, id="w8a8-on-one", marks=full),
        pytest.param({}, {"tensor_parallel_size": 2}, True, id="bf16-on-two", marks=full),
        pytest.param(
            {}, {"weight_format": W8A8, "draft_tokens": 3, **INT8_CACHES}, True, id="all-int8-mtp", marks=full
        ),
        pytest.param({}, {"tensor_parallel_size": 4, "draft_tokens": 3}, False, id="bf16-on-four", marks=full),
        pytest.param(
            TWO_LAYERS,
            {
                "tensor_parallel_size": 2,
                "weight_format": W8A8,
                "enable_expert_parallel": True,
                "max_num_batched_tokens": 512,
            },
            False,
            id="the-sampler-sets-the-peak",
            marks=full,
        ),
    ],
)
def test_the_counts_are_within_2_percent_of_the_engines(tmp_path, sizes, changes, graphs):
    setup = replace(REAL, config=LongcatConfig.from_dict(PUBLISHED | sizes)).changed(
        **changes, enforce_eager=not graphs
    )
    setup = (replace(setup, device_bytes=12 * GIB) if sizes and setup.engine.ranks == 1 else setup).placed()
    options = setup.engine.vllm_options() | {
        "skip_tokenizer_init": True,
        "worker_extension_cls": "tests.memory_probe.MemoryProbe",
    }
    devices = Settings(devices=setup.engine.ranks, memory_bytes=setup.device_bytes, shapes_only=True)
    with Engine(
        write_sparse(tmp_path, PUBLISHED | sizes, setup.engine.weight_format == W8A8),
        devices.variables(),
        defaults=options,
    ) as e:
        ranks, context = e.workers("memory"), e.call(context_of)

    counted = {
        "weights": sum(setup.weights().values()),
        "activations": setup.activations(),
        "cache": setup.room_for_cache() + setup.runtime(),  # the emulator has no runtime to allow for
        "host tables": setup.host_memory()[memory.TABLES],
        "token table": setup.token_table(),
    }
    print(f"\ncontext: {context:,} in the engine, {setup.longest_context():,} planned; {ranks[0]}; {counted}")
    for rank in ranks:
        assert {part: rank[part] for part in counted} == pytest.approx(counted, rel=0.02)
        assert rank["cache"] == rank["cache tokens"] // setup.block_tokens() * setup.block_bytes()
        in_all = counted["weights"] + counted["cache"] + setup.request_state()
        assert rank["allocated"] == pytest.approx(in_all, rel=0.02)
    assert context >= setup.longest_context() >= memory.USEFUL_CONTEXT


@pytest.mark.parametrize(
    ("changes", "on_host"),
    [
        ({"tensor_parallel_size": 2}, True),  # does not fit otherwise
        ({"tensor_parallel_size": 2, "weight_format": W8A8}, True),  # fits, with a short context
        (
            {"tensor_parallel_size": 2, "weight_format": W8A8, "max_model_len": 100_000},
            False,
        ),  # which is all that was asked for
        ({"tensor_parallel_size": 4}, False),
        ({"tensor_parallel_size": 4, "max_model_len": 983_040}, True),
        ({"tensor_parallel_size": 8}, False),
    ],
)
def test_auto_moves_the_tables_only_when_needed(changes, on_host):
    assert REAL.changed(**changes).needs_host_tables() == on_host


def test_the_token_split_gives_way_only_to_a_context_that_needs_its_memory():
    four = REAL.changed(tensor_parallel_size=4, draft_tokens=3)
    budgets = [four.changed(max_model_len=length).placed() for length in (None, 800_000, 983_040)]
    assert [budget.splits_tokens for budget in budgets] == [True, True, False]
    assert budgets[-1].longest_context() == 983_040


def test_auto_makes_room_for_a_fixed_cache():
    assert [REAL.changed(tensor_parallel_size=4).needs_host_tables(size * GIB) for size in (10, 30)] == [False, True]


def test_auto_leaves_tables_whose_moving_would_gain_nothing():
    config = LongcatConfig.from_dict(PUBLISHED | {"oe_vocab_size_ratio": 0.1})
    setup = replace(REAL, config=config, engine=EngineSpec(2), device_bytes=45 * GIB)
    assert 0 < setup.longest_context() < memory.USEFUL_CONTEXT
    assert not setup.needs_host_tables()


SAVINGS = {"weight_format": W8A8, "ngram_tables": "host", "int8_kv_cache": True, "int8_indexer_cache": True}


@settings(derandomize=True, deadline=None, database=None)
@given(st.sampled_from([1, 2, 4, 8]), st.integers(1, 128), st.sets(st.sampled_from([*SAVINGS])), st.data())
def test_no_saving_and_no_further_device_shortens_the_context(ranks, gib, savings, data):
    budget = replace(
        REAL, engine=EngineSpec(ranks, **{name: SAVINGS[name] for name in savings}), device_bytes=gib * GIB
    )
    changes = SAVINGS | {"tensor_parallel_size": 2 * ranks}
    another = data.draw(st.sampled_from([*changes]))
    assert budget.changed(**{another: changes[another]}).longest_context() >= budget.longest_context()


def test_a_sharded_cache_moves_large_tables_to_the_host_and_holds_36_long_conversations():
    sharded = REAL.changed(tensor_parallel_size=8, decode_context_parallel_size=8, draft_tokens=3).placed()
    assert sharded.engine.has_host_tables
    assert sharded.requests_at_once(131_072) >= 36
    assert not sharded.changed(decode_context_parallel_size=1, ngram_tables="auto").placed().engine.has_host_tables
