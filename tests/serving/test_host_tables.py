"""Engines whose n-gram tables are in host memory."""

from pathlib import Path

import pytest

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.reference import load
from tests.engine import Engine, Request, assert_exact, random_prompt
from tests.serving.test_many_ranks import MTP, assert_each_rank_exact, nodes

full = pytest.mark.full
HOST = {"LONGCAT_ASCEND_NGRAM_TABLES": "host"}
DRAFTS = {"speculative_config": {"method": "mtp", "num_speculative_tokens": 3}}
PROBE = {"worker_extension_cls": "tests.memory_probe.MemoryProbe"}


def traffic():
    """A prompt in two chunks, a padded batch, a latecomer, and a prefix hit."""
    long = random_prompt(170, "host")
    return [Request(long, 6), Request(random_prompt(2, "host"), 8), Request(long[:131], 4, arrives=3)]


def users_of_each_copy(checkpoint):
    config = LongcatConfig.read(checkpoint)
    size = sum(config.ngram_rows) * config.ngram_width * 2 + 32
    rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines()[1:])
    return [int(row[6]) for row in rows if int(row[3]) == size]


def test_a_bad_value_is_refused_before_any_worker_starts(small, monkeypatch):
    from vllm import EngineArgs

    monkeypatch.setenv("LONGCAT_ASCEND_NGRAM_TABLES", "cpu")
    with pytest.raises(ValueError, match="NGRAM_TABLES=cpu is not valid. Use auto, device or host"):
        EngineArgs(model=str(small), skip_tokenizer_init=True).create_engine_config()


@pytest.mark.emulator
@pytest.mark.parametrize(
    ("gather", "kind", "waits"), [pytest.param("on", "MappedTables", 0, marks=full), ("off", "StagedTables", 1)]
)
def test_exact_in_graphs_with_mtp(small, small_reference, gather, kind, waits):
    with Engine(small, HOST | {"LONGCAT_ASCEND_MAPPED_GATHER": gather}, **DRAFTS, **PROBE) as engine:
        engine.workers("watch_steps")
        assert_exact(small_reference, engine.answer(traffic()))
        assert engine.workers("tables") == [kind]
        (steps,) = engine.workers("watched_steps")
    assert {step["waits"] for step in steps} == {waits}
    assert any(step["replayed"] for step in steps)


@full
@pytest.mark.parametrize("gather", ["on", "off"])
def test_data_parallel_with_mtp(small, small_reference, tmp_path, gather):
    variables = [HOST | {"LONGCAT_ASCEND_MAPPED_GATHER": gather}]
    flags = ["--data-parallel-size", "2", "--enable-expert-parallel", *MTP]
    with nodes(small, tmp_path, flags, variables=variables) as server:
        assert_each_rank_exact(server, small_reference)


@full
@pytest.mark.emulator
def test_auto_moves_tables_that_do_not_fit_and_engines_share_one_copy(tmp_path, capfd):
    checkpoint = write_random(tmp_path, oe_vocab_size_ratio=401)  # in float32, 0.78 GiB beside 0.2 GiB of weights
    reference, cramped = load(checkpoint), {"LONGCAT_ASCEND_EMULATED_MEMORY_BYTES": str(1 << 29)}
    cramped["LONGCAT_ASCEND_MAPPED_GATHER"] = "on"  # whatever this machine's kernel
    with Engine(checkpoint, cramped, **PROBE) as survivor:
        with Engine(checkpoint, cramped, tensor_parallel_size=2, **PROBE) as pair:
            assert survivor.workers("tables") + pair.workers("tables") == ["MappedTables"] * 3
            assert users_of_each_copy(checkpoint) == [3]
            assert_exact(reference, pair.answer(traffic()))
        assert_exact(reference, survivor.answer(traffic()))
    assert users_of_each_copy(checkpoint) == []
    log = "".join(capfd.readouterr())
    assert "The n-gram tables go to host memory" in log
    assert log.count("into this node's shared memory") == 1
