"""Trials of the embedding, the MoE and the dense MLP."""

from dataclasses import replace
from typing import Any

import torch

from longcat_ascend.comparison import Measure
from longcat_ascend.maths.ngram import NgramHash
from longcat_ascend.model.layers import AddNorm, Mlp
from longcat_ascend.model.moe import Moe
from longcat_ascend.selftest.fixture import Fixture, TrialSetup
from longcat_ascend.selftest.trial import NARROW, Trial


def _hash(setup: TrialSetup, block: str) -> list[Measure]:
    """Exact int64 products, sums and remainders, far above 2^32; and an EOS at each distance."""
    config, hashed = setup.config, NgramHash(setup.config)
    shape, generator = (64, config.oe_neighbor_num), torch.Generator().manual_seed(0)
    windows = torch.randint(config.vocab_size // 2, config.vocab_size, shape, generator=generator)
    windows.fill_diagonal_(config.eos_token_id)
    expected = hashed(windows)
    is_wrong = (hashed.to(setup.device)(windows.to(setup.device)).cpu() != expected).any(dim=1)
    errors, noise = torch.where(is_wrong, torch.inf, 0.0), torch.full((len(windows),), setup.precision.least_noise)
    return [Measure(block, "rows", errors, noise, "they differ from the CPU's")]


def _experts(setup: TrialSetup, block: str, **sizes: int) -> list[Measure]:
    """Gating that must not renormalise; groups that end before the rows do; a batch of only identity experts."""
    fixture = Fixture(setup, [8], **sizes or {"hidden_size": NARROW, "expert_ffn_hidden_size": NARROW // 2})
    moe, x, config = fixture.build(Moe, block), fixture.random(fixture.config.hidden_size), fixture.config

    def measure() -> list[Measure]:
        weights, experts = moe.router(fixture.on_device(x))
        return fixture.judge.moe(block, x, weights.cpu(), experts.cpu(), moe(fixture.on_device(x)).cpu().float())

    mixed = measure()
    bias: Any = fixture.judge.exact.get_submodule(f"{block}.router").bias
    bias[config.n_routed_experts :] += 2  # more than any probability
    moe.router.bias.copy_(bias)
    return mixed + [replace(m, aspect=f"{m.aspect} with only identity experts") for m in measure()]


def _wide_experts(setup: TrialSetup, block: str) -> list[Measure]:
    """A few experts of the real size."""
    return _experts(setup, block, n_routed_experts=4, zero_expert_num=4, moe_topk=2)


def _dense(setup: TrialSetup, block: str) -> list[Measure]:
    """Nothing here is in doubt; `check` tries it so that no op of the model goes untried."""
    fixture = Fixture(setup, [8], ffn_hidden_size=setup.config.ffn_hidden_size // setup.ranks, n_routed_experts=1)
    update, residual = (fixture.random(setup.config.hidden_size) for _ in range(2))
    x, _ = fixture.build(AddNorm, "norm")(fixture.on_device(update), fixture.on_device(residual))
    normed, output = x.cpu().float(), fixture.build(Mlp, block)(x).cpu().float()
    return [
        fixture.judge.values(block, "norm", normed, lambda model: model.norm(update + residual), within=""),
        fixture.judge.values(block, "output", output, lambda module: module(normed)),
    ]


TRIALS = (Trial("the n-gram hash", "embedding", _hash), Trial("the MoE", "layers.0.mlp", _experts))
FOR_CHECK = (Trial("a wide MoE", "layers.0.mlp", _wide_experts), Trial("the MLP", "layers.0.mlps.0", _dense))
