"""Trials of the norms, the dense MLP, the embedding, the MoE and the drafts' argmax."""

from dataclasses import replace
from typing import Any

import torch

from longcat_ascend.comparison import Measure
from longcat_ascend.maths.ngram import NgramHash
from longcat_ascend.model.layers import AddNorm, Mlp
from longcat_ascend.model.moe import Moe, Router
from longcat_ascend.model.parallel import Shard, TokenLayout
from longcat_ascend.selftest.fixture import Fixture, TrialSetup
from longcat_ascend.selftest.trial import NARROW, Trial, exactly

_PADDING = 2  # rows of NaN, as attention may leave in a graph's padding


def _hash(setup: TrialSetup, block: str) -> list[Measure]:
    """Exact int64 products, sums and remainders, far above 2^32; and an EOS at each distance."""
    config, hashed = setup.config, NgramHash(setup.config)
    shape, generator = (64, config.oe_neighbor_num), torch.Generator().manual_seed(0)
    windows = torch.randint(config.vocab_size // 2, config.vocab_size, shape, generator=generator)
    windows.fill_diagonal_(config.eos_token_id)
    expected = hashed(windows)
    return [exactly(block, "rows", hashed.to(setup.device)(windows.to(setup.device)), expected, setup)]


def _norms(setup: TrialSetup, block: str) -> list[Measure]:
    fixture = Fixture(setup, [8], n_routed_experts=1)
    update, residual = (fixture.random(setup.config.hidden_size) for _ in range(2))
    norm, given = fixture.build(AddNorm, block), fixture.on_device(update)
    alone, normed, total = (x.cpu().float() for x in (norm.norm(given), *norm(given, fixture.on_device(residual))))
    return [
        fixture.judge.values(block, "output with no add", alone, lambda model: model.norm(update), within=""),
        fixture.judge.values(block, "output", normed, lambda model: model.norm(update + residual), within=""),
        fixture.judge.values(block, "residual sum", total, lambda _: update + residual, within=""),
    ]


def _dense(setup: TrialSetup, block: str, inner: int = NARROW) -> list[Measure]:
    """Behind a norm, which may quantise for it."""
    fixture = Fixture(setup, [8], ffn_hidden_size=inner, n_routed_experts=1)
    update, residual = (fixture.random(setup.config.hidden_size) for _ in range(2))
    mlp = fixture.build(Mlp, block)
    x, total = fixture.build(AddNorm, "norm", reader=mlp.format)(*map(fixture.on_device, (update, residual)))

    def expected(model: Any) -> torch.Tensor:
        return model.get_submodule(block)(model.norm(update + residual))

    return [
        fixture.judge.values(block, "residual sum", total.cpu().float(), lambda _: update + residual),
        fixture.judge.values(block, "output", mlp(x).cpu().float(), expected, within=""),
    ]


def _wide_dense(setup: TrialSetup, block: str) -> list[Measure]:
    return _dense(setup, block, setup.config.ffn_hidden_size // setup.ranks)


def _beside_padding(fixture: Fixture, x: torch.Tensor) -> torch.Tensor:
    return fixture.on_device(torch.cat([torch.full_like(x[:_PADDING], torch.nan), x]))


def _router(setup: TrialSetup, block: str) -> list[Measure]:
    """It must not renormalise, nor mind rows of NaN."""
    fixture = Fixture(setup, [8], hidden_size=NARROW, expert_ffn_hidden_size=1)
    x, router = fixture.random(NARROW), fixture.build(Router, f"{block}.router")
    weights, experts = (part.cpu()[_PADDING:] for part in router(_beside_padding(fixture, x)))
    return [measure for measure in fixture.judge.moe(block, x, weights, experts, x) if measure.aspect != "output"]


def _experts(setup: TrialSetup, block: str, **sizes: int) -> list[Measure]:
    """The sum of two ranks' shares, beside padding; then a batch of only identity experts.

    No op may let a row that no expert wrote, or a padded one, into a real row.
    """
    fixture = Fixture(setup, [8], **sizes or {"hidden_size": NARROW, "expert_ffn_hidden_size": NARROW // 2})
    x, config, shares = fixture.random(fixture.config.hidden_size), fixture.config, []
    for shard in (Shard(0, 2), Shard(1, 2)) if config.n_routed_experts % 2 == 0 else (Shard(),):
        fixture.context = replace(fixture.context, tp_shard=shard, engine_shard=shard)
        shares.append(fixture.build(Moe, block))
    rows = _beside_padding(fixture, x)
    tokens = TokenLayout(len(rows), is_padding=fixture.on_device(torch.arange(len(rows))[:, None] < _PADDING))

    def measure() -> list[Measure]:
        weights, experts = (part.cpu()[_PADDING:] for part in shares[0].router(rows))
        partials = [moe(moe.dispatch(rows, rows, tokens)).cpu().float() for moe in shares]
        return fixture.judge.moe(block, x, weights, experts, torch.stack(partials).sum(0)[_PADDING:])

    mixed = measure()
    bias: Any = fixture.judge.exact.get_submodule(f"{block}.router").bias
    bias[config.n_routed_experts :] += 2  # more than any probability
    for moe in shares:
        moe.router.bias.copy_(bias)
    return mixed + [replace(m, aspect=f"{m.aspect} with only identity experts") for m in measure()]


def _wide_experts(setup: TrialSetup, block: str) -> list[Measure]:
    """A few experts of the real size."""
    return _experts(setup, block, n_routed_experts=4, zero_expert_num=4, moe_topk=2)


def _best_tokens(setup: TrialSetup, block: str) -> list[Measure]:
    """vLLM's local argmax takes each row's largest logit, and its place, from one op."""
    if not setup.kernels.local_argmax:
        return []
    shape, generator = (8, setup.config.vocab_size // setup.ranks), torch.Generator().manual_seed(0)
    logits = torch.randn(shape, generator=generator).to(setup.precision.dtype)
    values, places = (part.cpu() for part in logits.to(setup.device).max(dim=-1))
    return [
        exactly(block, "largest logits", values, logits.amax(-1), setup),
        exactly(block, "best tokens", logits.gather(1, places[:, None])[:, 0], values, setup),  # any of equals will do
    ]


TRIALS = (
    Trial("the norm", "norm", _norms, ("fused_norm",)),
    Trial("the MLP", "layers.0.mlps.0", _dense, ("fused_quant", "fused_swiglu")),
    Trial("the n-gram hash", "embedding", _hash),
    Trial("the router", "layers.0.mlp", _router, ("fused_router",)),
    Trial("the MoE", "layers.0.mlp", _experts, ("grouped_swiglu", "grouped_experts")),
    Trial("the drafts' argmax", "lm_head", _best_tokens, ("local_argmax",)),
)
FOR_CHECK = (
    Trial("a wide MoE", "layers.0.mlp", _wide_experts, ("grouped_swiglu", "grouped_experts")),
    Trial("a wide MLP", "layers.0.mlps.0", _wide_dense, ("fused_quant", "fused_swiglu")),
)
