"""Attention's kernel options: the self-test's trials against ops made to misbehave, and the sharded cache's sums."""

import random
from dataclasses import replace
from functools import partial

import pytest
import torch

from longcat_ascend.checkpoint.weight_format import W8A8
from longcat_ascend.comparison import Precision
from longcat_ascend.emulator.ops.kernels import KERNELS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions
from longcat_ascend.spec.limits import PAGE
from tests.accuracy.device import SMALL, as_in_a_worker

pytestmark = pytest.mark.emulator
BFLOAT16, INT8 = Precision(), Precision(torch.bfloat16, W8A8, True, True)
CONFIG = replace(SMALL, index_topk=1024)


@pytest.fixture(scope="module", autouse=True)
def worker(tmp_path_factory):
    with as_in_a_worker(tmp_path_factory.mktemp("attention")):
        import vllm_ascend.ops  # noqa: F401

        yield


def rope_refused(sound, *_, **__):
    raise RuntimeError("TilingSplitS fail")


def scales_before_the_rope(sound, *arguments, **named):
    result, rows = sound(*arguments, **named), named.get("kv_cache", arguments[9])
    rows[..., 512:] = rows[..., 512:].roll(16, -1)
    return result


def sums_left_out(sound, *arguments, **named):
    mixed, maximum, total = sound(*arguments, **named)
    return mixed, maximum, total.clamp(max=1)


def band_one_key_too_long(sound, *arguments, pre_tokens=2**31 - 2, **named):
    return sound(*arguments, pre_tokens=pre_tokens + 1, **named)


def few_queries_only(sound, query, *arguments, **named):
    assert len(query) <= 16 * len(named["actual_seq_lengths"])
    return sound(query, *arguments, **named)


def statistics_by_head_first(sound, *arguments, **named):
    mixed, *statistics = sound(*arguments, **named)
    return mixed, *(part.mT.reshape(part.shape) for part in statistics)


def group_refused(group, sound, query, *arguments, **named):
    assert query.shape[1] != group * CONFIG.num_attention_heads
    return sound(query, *arguments, **named)


def narrow_tables_only(sound, *arguments, **named):
    assert named["block_table"].shape[1] < 2**15
    return sound(*arguments, **named)


@pytest.mark.parametrize(
    ("op", "fault", "precision", "option"),
    [
        ("npu::npu_rotary_mul", rope_refused, BFLOAT16, "index_rope"),
        ("npu::npu_mla_prolog_v3", scales_before_the_rope, INT8, "prolog"),
        ("npu::npu_lightning_indexer", narrow_tables_only, BFLOAT16, "page_shift"),
        ("npu::npu_fused_infer_attention_score", band_one_key_too_long, BFLOAT16, "dense_window"),
        ("npu::npu_fused_infer_attention_score", few_queries_only, BFLOAT16, "dense_window"),
        ("_C_ascend::npu_sparse_flash_attention", sums_left_out, BFLOAT16, "split_keys"),
        ("_C_ascend::npu_kv_quant_sparse_flash_attention_vllm", sums_left_out, INT8, "split_keys"),
        ("_C_ascend::npu_sparse_flash_attention", statistics_by_head_first, BFLOAT16, "shared_window"),
        ("_C_ascend::npu_sparse_flash_attention", partial(group_refused, 2), BFLOAT16, "shared_window"),
        ("_C_ascend::npu_sparse_flash_attention", partial(group_refused, 4), BFLOAT16, "shared_window"),
        ("_C_ascend::npu_kv_quant_sparse_flash_attention_vllm", sums_left_out, INT8, "shared_window"),
    ],
)
def test_a_trial_finds_the_fault_and_the_fallback_avoids_it(monkeypatch, op, fault, precision, option):
    from longcat_ascend.selftest.attention_trials import TRIALS
    from longcat_ascend.selftest.fixture import TrialSetup

    trial = next(trial for trial in TRIALS if option in trial.settings)
    kernels, sound = KernelOptions.fastest(CONFIG), KERNELS[op]
    setup = TrialSetup(CONFIG, torch.device("npu", 0), precision, kernels, engine=EngineSpec(draft_tokens=3))
    assert not trial.attempt(setup).fault
    monkeypatch.setitem(KERNELS, op, lambda x, *rest, **named: (sound if x.is_meta else bad)(x, *rest, **named))

    def bad(*arguments, **named):
        return fault(sound, *arguments, **named)

    assert trial.attempt(setup).fault
    assert not trial.attempt(replace(setup, kernels=replace(setup.kernels, **{option: False}))).fault


def test_padding_beside_a_shared_window_stays_finite():
    from longcat_ascend.model.attention.mla import Attention
    from longcat_ascend.model.attention.readers import SharedWindowReader
    from longcat_ascend.selftest.fixture import Fixture, TrialSetup

    fixture = Fixture(TrialSetup(SMALL, torch.device("npu", 0), BFLOAT16, KernelOptions.fastest(SMALL)), [6] * 12)
    attention, x = fixture.build(Attention, "layers.0.self_attn.0", has_indexer=True), fixture.random(SMALL.hidden_size)
    for step, rows in fixture.steps():
        output, _ = attention(fixture.on_device(x[rows]), step)
    assert isinstance(step.spread.reader, SharedWindowReader)
    assert len(output) == 13 * 4 and output.cpu().isfinite().all()


@pytest.mark.parametrize("seed", range(6))
def test_the_ranks_hold_each_selected_key_once_even_if_one_has_all_that_were_scored(seed):
    from longcat_ascend.model.attention.sharded_cache import CacheShard, FusedCacheShard
    from longcat_ascend.model.parallel import Shard

    draw, ranks = random.Random(seed), (2, 4, 8)[seed % 3]
    config = replace(SMALL, index_topk=2048, index_local_tokens=draw.choice([1024, draw.randrange(1, 2000)]))
    length, window = draw.randrange(20_000, 30_000), config.index_local_tokens
    on_the_first = [p for p in range(16, length - window) if p // PAGE % ranks == 0]
    sparse = [*draw.sample(on_the_first, 2032 - window), *range(16), *range(length - window, length)]
    rows = [sparse, [*range(2048)], [*range(5), *[-1] * 2043]]
    positions = torch.tensor(rows, dtype=torch.int32, device="npu")[:, None]
    for rank in range(ranks):
        here = {p: local for local, p in enumerate(p for p in range(length) if p // PAGE % ranks == rank)}
        for shard in (kind(config, Shard(rank, ranks), chunk=1) for kind in (CacheShard, FusedCacheShard)):
            assert shard.lengths(torch.tensor([length])).tolist() == [len(here)]
            for row, found in zip(rows, shard.held(positions)[:, 0].tolist(), strict=True):
                expected = sorted(here[p] for p in row if p in here)
                assert (sorted(found[: len(expected)]), set(found[len(expected) :]) - {-1}) == (expected, set())


def test_prefills_fetch_their_pages_while_that_is_cheaper_and_there_is_room():
    from longcat_ascend.model.attention.paged_cache import Size
    from longcat_ascend.model.attention.sharded_spread import count_fetching

    decode, short_turn, chunk = Size(4, 131_072), Size(100, 131_072), Size(4000, 500_000)
    assert count_fetching([decode, short_turn, Size(100, 2000), chunk], room=786_432, block=1024) == 2
    assert count_fetching([decode, chunk, chunk], room=786_432, block=1024) == 1
    assert count_fetching([chunk], room=262_144, block=1024) == 0
    assert count_fetching([*[Size(1, 20)] * 255, Size(4000, 780_000)], room=786_432, block=1024) == 1 + 6
