"""The norms, the MLP and the MoE, in every mix of formats and kernel options, and on ops made to misbehave."""

import dataclasses

import pytest
import torch

from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8, WeightFormat
from longcat_ascend.comparison import Precision
from longcat_ascend.emulator.ops.kernels import KERNELS
from longcat_ascend.spec.kernel_options import KernelOptions
from tests.accuracy.device import SMALL, as_in_a_worker

pytestmark = pytest.mark.emulator
MIXED = WeightFormat("int8 first", r"\.(gate|up)_proj$"), WeightFormat("int8 last", r"\.down_proj$")


@pytest.fixture(scope="module")
def trials(tmp_path_factory):
    with as_in_a_worker(tmp_path_factory.mktemp("blocks")):
        from longcat_ascend.selftest import block_trials

        yield {trial.name: trial for trial in block_trials.TRIALS}


def setup_of(weight_format=BFLOAT16, **sizes):
    from longcat_ascend.selftest.fixture import TrialSetup

    config = dataclasses.replace(SMALL, **sizes)
    precision = Precision(torch.bfloat16, weight_format)
    return TrialSetup(config, torch.device("npu", 0), precision, KernelOptions.fastest(config))


def faults(trial, setup):
    """Under each choice of the trial's options, by the options that are off."""
    found = {}
    for kernels in trial.alternatives(setup.kernels):
        off = tuple(name for name in trial.settings if not getattr(kernels, name))
        found[off] = trial.attempt(dataclasses.replace(setup, kernels=kernels)).fault
    return found


@pytest.mark.parametrize("weight_format", [BFLOAT16, W8A8, *MIXED], ids=lambda each: each.name)
def test_every_way_matches_the_reference(trials, weight_format):
    for trial in trials.values():
        assert set(faults(trial, setup_of(weight_format)).values()) == {""}


@pytest.mark.parametrize("sizes", [{"n_routed_experts": 2}, {"zero_expert_num": 0}, {"moe_topk": 1}], ids=str)
def test_unusual_sizes(trials, sizes):
    assert set(faults(trials["the MoE"], setup_of(**sizes)).values()) == {""}


@pytest.mark.parametrize("weight_format", [BFLOAT16, W8A8], ids=lambda each: each.name)
def test_more_tokens_than_the_experts_take_at_once(trials, weight_format, monkeypatch):
    monkeypatch.setattr("longcat_ascend.model.experts.EXPERT_TOKENS_AT_ONCE", 3)
    assert trials["the MoE"].attempt(setup_of(weight_format)).fault == ""


@pytest.mark.parametrize(
    ("op", "weight_format", "trial", "option"),
    [
        ("npu::npu_rms_norm", BFLOAT16, "the norm", "fused_norm"),
        ("npu::npu_add_rms_norm", BFLOAT16, "the norm", "fused_norm"),
        ("npu::npu_swiglu", BFLOAT16, "the MLP", "fused_swiglu"),
        ("npu::npu_add_rms_norm_dynamic_quant", W8A8, "the MLP", "fused_quant"),
        ("npu::npu_moe_gating_top_k", BFLOAT16, "the router", "fused_router"),
        ("npu::npu_clipped_swiglu", BFLOAT16, "the MoE", "grouped_swiglu"),
        ("_C_ascend::grouped_matmul_swiglu_quant_weight_nz", W8A8, "the MoE", "grouped_swiglu"),
        ("npu::npu_moe_init_routing_v2", BFLOAT16, "the MoE", "grouped_experts"),
        ("npu::npu_grouped_matmul", W8A8, "the MoE", "grouped_experts"),
        ("npu::npu_moe_token_unpermute", BFLOAT16, "the MoE", "grouped_experts"),
    ],
)
def test_one_option_avoids_an_op_that_is_refused(trials, op, weight_format, trial, option, monkeypatch):
    def refusing(*_, **__):
        raise RuntimeError("not in this release")

    monkeypatch.setitem(KERNELS, op, refusing)
    found = faults(trials[trial], setup_of(weight_format))
    assert "not in this release" in found[()]
    assert found[(option,)] == ""


def test_padded_rows_reach_no_expert(trials, monkeypatch):
    sound, routed = KERNELS[op := "npu::npu_grouped_matmul"], []

    def noting(x, weight, **named):
        routed.append(x[0][: named["group_list"].sum()])
        return sound(x, weight, **named)

    monkeypatch.setitem(KERNELS, op, noting)
    assert trials["the MoE"].attempt(setup_of()).fault == ""
    assert any(map(len, routed))
    assert all(rows.isfinite().all() for rows in routed)


def test_an_op_that_multiplies_unwritten_rows_by_zero_is_caught(trials, monkeypatch):
    sound = KERNELS[op := "npu::npu_moe_token_unpermute"]
    monkeypatch.setitem(KERNELS, op, lambda rows, indices, probs, *_: sound(rows, indices, probs + 1e-30))
    found = faults(trials["the MoE"], setup_of())
    assert "is wrong in its output" in found[()]
    assert found[("grouped_experts",)] == ""
