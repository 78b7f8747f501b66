"""`plan`'s instant estimate, against traces."""

from dataclasses import replace
from itertools import combinations

import pytest

from longcat_ascend.bench.targets import DATA_PARALLEL, MTP, SHARDED
from longcat_ascend.bench.workloads import Workload, profile
from longcat_ascend.spec import speed
from longcat_ascend.spec.engine import EngineSpec

MIXED = replace(MTP, spec=EngineSpec(2, 4, enable_expert_parallel=True, draft_tokens=3))
LOADS = (Workload(1), Workload(24, 32768), Workload(1, 16384, 16384))


def estimated_ms(engine, load):
    estimate = engine.estimate
    return estimate.prefill_ms(load.prefill) if load.prefill else estimate.decode_step_ms(load.batch, load.context)


@pytest.mark.emulator
@pytest.mark.parametrize(
    "engines",
    [(MTP, SHARDED, DATA_PARALLEL), pytest.param((MIXED, replace(MIXED, chip="A2-32GB")), marks=pytest.mark.full)],
)
def test_it_ranks_layouts_as_traces_do(engines):
    traces = [profile(engine, LOADS) for engine in engines]
    for load in LOADS:
        times = [(each[load].total_ms(), estimated_ms(each[load].engine, load)) for each in traces]
        for traced, estimated in times:
            assert estimated == pytest.approx(traced, rel=0.2), load
        for (faster, faster_estimate), (slower, slower_estimate) in combinations(sorted(times), 2):
            assert faster_estimate < slower_estimate or slower < 1.1 * faster, load


def test_a_shared_window_pays_for_long_contexts_and_costs_for_short_ones(monkeypatch):
    def times():
        return [DATA_PARALLEL.estimate.decode_step_ms(256, context) for context in (1024, 4096)]

    short, long = times()
    monkeypatch.setattr(speed, "FEWEST_SHARING_QUERIES", 10**6)
    short_unshared, long_unshared = times()
    assert short > short_unshared and long < long_unshared


def test_a_sharded_cache_reloads_and_hands_over_less_on_each_rank():
    whole, sharded = MTP.estimate, SHARDED.estimate
    size = 131072 * (31 * 1152 + 15 * 256)
    assert whole.handover_ms(131072) == pytest.approx(size / (0.7 * 196e6))
    assert whole.reload_ms(131072) == pytest.approx(size / (0.7 * 64e6) + 1024 * 77 * 1.6e-3)
    assert sharded.handover_ms(131072) == pytest.approx(131072 * (31 * 144 + 15 * 256) / (0.7 * 196e6))


def test_a_prompt_costs_its_cached_part_and_the_rest():
    speed, chunk = MTP.estimate, MTP.spec.chunk
    assert speed.prefill_ms(5 * chunk) == pytest.approx(speed.prefill_ms(4 * chunk) + speed.stall_ms(5 * chunk))
