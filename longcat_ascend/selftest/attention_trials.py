"""Trials of the indexer and of attention."""

from typing import Any

import torch

from longcat_ascend.comparison import Measure
from longcat_ascend.model.attention.indexer import Indexer
from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.layers import Quantized
from longcat_ascend.selftest.fixture import Fixture, TrialSetup
from longcat_ascend.selftest.trial import NARROW, Trial


def _selection(setup: TrialSetup, block: str) -> list[Measure]:
    """Small pages and the real top-K; first chunks with more queries than ranked keys; float32 gates; slot -1."""
    lengths = [setup.config.index_topk + 48, 24]
    fixture = Fixture(setup, lengths, hidden_size=NARROW, q_lora_rank=NARROW, n_routed_experts=1)
    indexer, x, latent = fixture.build(Indexer, block), fixture.random(NARROW), fixture.random(NARROW)
    chosen = [
        indexer(fixture.on_device(latent[rows]), indexer.write_cache(fixture.on_device(x[rows]), step), step)[:, 0]
        for step, rows in fixture.steps()
    ]
    return [fixture.judge.selection(block, lengths, x, latent, fixture.in_order(*chosen)), fixture.stray_writes(block)]


def _attention(setup: TrialSetup, block: str) -> list[Measure]:
    """The real hidden size and this rank's heads; scales folded into the gains; slot -1; keys in any order."""
    config, lengths = setup.config, [150 if setup.thorough else 12, 7]
    sizes = {"index_n_heads": 1, "index_topk": max(config.index_topk, *lengths), "n_routed_experts": 1}
    fixture = Fixture(setup, lengths, num_attention_heads=config.num_attention_heads // setup.ranks, **sizes)
    attention, x = fixture.build(Attention, block, has_indexer=True), fixture.random(config.hidden_size)
    selection = (fixture.positions[:, None] - 2 * torch.arange(fixture.config.index_topk)).clamp(min=-1).int()
    outputs, latents = [], []

    def in_place_of_the_indexer(_: Any, inputs: tuple, __: Any) -> torch.Tensor:
        latent = inputs[0]
        latents.append(latent.codes.cpu() * latent.scales.cpu()[:, None] if isinstance(latent, Quantized) else latent)
        return given

    assert attention.indexer
    attention.indexer.register_forward_hook(in_place_of_the_indexer)
    for step, rows in fixture.steps():
        given = fixture.on_device(selection[rows, None])
        outputs.append(attention(fixture.on_device(x[rows]), step)[0])
    return [
        fixture.judge.query_latent(block, x, fixture.in_order(*latents)),
        fixture.judge.attention(block, lengths, x, selection, fixture.in_order(*outputs)),
        fixture.stray_writes(block),
    ]


TRIALS = (
    Trial("the indexer", "layers.0.self_attn.0.indexer", _selection, ("page_shift", "float32_gates", "split_tokens")),
    Trial("attention", "layers.0.self_attn.0", _attention, ("prolog", "split_tokens")),
)
