"""One running engine in bfloat16: each planted fault is found at its block, and sound weights raise no alarm."""

import contextlib
import itertools
import tempfile
from pathlib import Path

import pytest

from longcat_ascend.accuracy import blocks, end_to_end, engine, prompts
from longcat_ascend.accuracy.engine_options import engine_options
from longcat_ascend.accuracy.expected import ReferencePass
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.comparison import Judge, Precision
from longcat_ascend.quantize import quantize
from longcat_ascend.spec.engine import EngineSpec
from tests.accuracy import faults

TWO_RANKS = ["identity_term_twice", "sum_over_ranks_doubled"]
LEFT_TO_FULL = [
    *("window_one_long", "latent_norm_gain_off", "query_norm_gain_off", "two_experts_swapped"),
    *("draft_inputs_swapped", "head_scaled"),
]


class Bench:
    def __init__(self, device, folder, precision):
        self.device, self.precision = device, precision
        self.trust(folder)
        self.prompts = prompts.built_in(self.judge.config, None)

    def trust(self, folder):
        self.judge = Judge(Checkpoint.open(folder), self.precision)

    @contextlib.contextmanager
    def planted(self, name):
        self.device.call(faults.plant, name)
        try:
            yield
        finally:
            self.device.call(faults.remove)

    def assert_found(self, name, tmp_path):
        _, block, cause = faults.FAULTS[name]
        with self.planted(name):  # few new tokens keep this quick; a graph needs steps with no prefill
            count = 7 if name == "stale_graph_input" else 2
            answers = self.device.complete([p.tokens for p in self.prompts], count, True, record_in=tmp_path)
        findings = itertools.chain.from_iterable(blocks.compare(self.judge, tmp_path, answers, draft_steps=3))
        first = next(finding for finding in findings if not finding.passed)
        print(f"{name}: {first.block}, {first.aspect}, {first.excess:.3g} of the tolerance: {first.cause}")
        assert first.block == block
        assert cause in first.cause

    def findings(self):
        with tempfile.TemporaryDirectory() as scratch:
            runs = end_to_end.main_run(self.device, self.prompts, record_in=Path(scratch))
            found = list(itertools.chain(*blocks.compare(self.judge, Path(scratch), runs.main, draft_steps=3)))
        end_to_end.run_again(self.device, runs, [end_to_end.GRAPHS, end_to_end.MTP])
        reference = ReferencePass(self.judge, self.prompts)
        list(reference.layers())
        return found + end_to_end.compare(runs, reference.result, 128, self.precision.least_noise)

    def assert_sound(self):
        findings = self.findings()
        print({level: max(f.excess for f in findings if f.level == level) for level in ("blocks", "end-to-end")})
        assert [(finding.block, finding.aspect) for finding in findings if not finding.passed] == []
        judged = {finding.block for finding in findings}
        assert {"embedding", "layers.1.self_attn.1", "layers.1.mlp", "lm_head", "mtp.norm", "logits"} <= judged


@contextlib.contextmanager
def started(folder, **settings):
    checkpoint = Checkpoint.open(folder)
    spec = EngineSpec(draft_tokens=3, weight_format=checkpoint.weight_format, **settings)
    with engine.opened(folder.parent / "engine.log") as device:
        device.call("start", engine_options(spec, folder, checkpoint.config, longest=220))
        yield Bench(device, folder, Precision.of(spec))


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("blocks") / "small")


class TestOneRank:
    @pytest.fixture(scope="class")
    @classmethod
    def bench(cls, small):
        with started(small) as bench:
            yield bench

    @pytest.mark.parametrize(
        "name",
        [
            pytest.param(name, marks=[pytest.mark.full] * (name in LEFT_TO_FULL))
            for name in faults.FAULTS
            if name not in TWO_RANKS
        ],
    )
    def test_fault_is_found_at_its_block(self, bench, name, tmp_path):
        bench.assert_found(name, tmp_path)

    @pytest.mark.full
    def test_stale_graph_input_also_shows_from_end_to_end(self, bench):
        with bench.planted("stale_graph_input"):
            failed = {f.aspect for f in bench.findings() if f.level == "end-to-end" and not f.passed}
        assert "decode against prefill" in failed
        assert "prefill against the reference" not in failed

    def test_a_switch_that_takes_no_effect_fails(self, bench):
        class Deaf:
            counters = bench.device.counters

            def complete(self, *arguments, **_):
                return bench.device.complete(*arguments)

        runs = end_to_end.main_run(bench.device, bench.prompts[1:2])
        end_to_end.run_again(Deaf(), runs, [end_to_end.GRAPHS, end_to_end.MTP, end_to_end.HOST_CACHE])
        assert set(runs.dead_switches) == set(runs.variants)

    @pytest.mark.parametrize("seed", [101, *(pytest.param(n, marks=pytest.mark.full) for n in range(102, 121))])
    def test_sound_checkpoint_raises_no_alarm(self, bench, small, seed):
        """The engine keeps these weights, which serve a later test as well as any."""
        folder = write_random(small.with_name("seeded"), seed=seed)
        bench.device.call(faults.load_weights, folder)
        bench.trust(folder)
        bench.assert_sound()


@pytest.mark.full
def test_two_ranks(small, tmp_path_factory):
    with started(small, tensor_parallel_size=2) as bench:
        bench.assert_sound()
        for name in TWO_RANKS:
            bench.assert_found(name, tmp_path_factory.mktemp(name))


@pytest.mark.full
def test_w8a8_with_int8_caches(small, tmp_path_factory):
    folder = quantize(small, tmp_path_factory.mktemp("w8a8") / "w8a8").folder
    with started(folder, int8_kv_cache=True, int8_indexer_cache=True) as bench:
        bench.assert_sound()
        bench.trust(small)
        bench.assert_sound()
        for name in ("shuffled_indexer_head_weights", "lost_router_bias", "norm_gain_off", "latent_norm_gain_off"):
            bench.assert_found(name, tmp_path_factory.mktemp(name))
