"""Trials of the indexer and of attention."""

from dataclasses import replace
from typing import Any

import torch
from vllm.distributed import model_parallel_is_initialized

from longcat_ascend.comparison import Measure
from longcat_ascend.model.attention.indexer import Indexer
from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.attention.spread import KEYS_AT_ONCE
from longcat_ascend.model.attention.step import Step
from longcat_ascend.model.linear import Quantized
from longcat_ascend.model.parallel import Shard
from longcat_ascend.selftest.fixture import Fixture, TrialSetup
from longcat_ascend.selftest.trial import NARROW, Trial
from longcat_ascend.spec.limits import PAGE
from longcat_ascend.spec.speed import FEWEST_SHARING_QUERIES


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


class _Watched:
    """An attention that notes its indexer's inputs and selections. A `given` selection replaces the indexer's."""

    def __init__(self, fixture: Fixture, block: str, given: torch.Tensor | None = None) -> None:
        self.fixture, self.attention, self.given = fixture, fixture.build(Attention, block, has_indexer=True), given

    def run(self, x: torch.Tensor, split: tuple[bool, bool] = (False, False)) -> list[torch.Tensor]:
        """The latents, the selections and the outputs, for whole sequences."""
        first, second = (self._step(x, step, rows) for step, rows in self.fixture.steps(split))
        return [self.fixture.in_order(*pair) for pair in zip(first, second, strict=True)]

    def _step(self, x: torch.Tensor, step: Step, rows: torch.Tensor) -> list[torch.Tensor]:
        seen, tokens = [], step.spread.tokens

        def watch(_: Any, inputs: tuple, chosen: torch.Tensor) -> torch.Tensor:
            latent = inputs[0].codes * inputs[0].scales[:, None] if isinstance(inputs[0], Quantized) else inputs[0]
            chosen = chosen if self.given is None else self.fixture.on_device(self.given[rows, None])
            seen.extend([step.spread.gather(latent), step.spread.gather(chosen)[:, 0]])
            return chosen

        assert self.attention.indexer
        with self.attention.indexer.register_forward_hook(watch):
            output, _ = self.attention(tokens.own(self.fixture.on_device(x[rows])), step)
        return [*seen, tokens.gather(output)[: len(rows)]]


def _attention(setup: TrialSetup, block: str) -> list[Measure]:
    """The real hidden size, this rank's heads and the engine's cache type; slot -1; keys in any order."""
    config, lengths = setup.config, [150 if setup.thorough else 12, 7]
    sizes: dict[str, Any] = {"index_n_heads": 1, "index_topk": max(config.index_topk, *lengths), "n_routed_experts": 1}
    sparse = replace(setup, kernels=replace(setup.kernels, dense_window=False))  # the given keys have no window
    fixture = Fixture(sparse, lengths, num_attention_heads=config.num_attention_heads // setup.ranks, **sizes)
    given = (fixture.positions[:, None] - 2 * torch.arange(fixture.config.index_topk)).clamp(min=-1).int()
    x = fixture.random(config.hidden_size)
    latents, _, outputs = _Watched(fixture, block, given).run(x)
    return [
        fixture.judge.query_latent(block, x, latents),
        fixture.judge.attention(block, lengths, x, given, outputs),
        fixture.stray_writes(block),
    ]


def _narrow(setup: TrialSetup, lengths: list[int], *options: Any, **sizes: Any) -> Fixture:
    without_prolog = replace(setup, kernels=replace(setup.kernels, prolog=False))
    return Fixture(
        without_prolog, lengths, *options, hidden_size=NARROW, q_lora_rank=NARROW, n_routed_experts=1, **sizes
    )


def _decoded(fixture: Fixture, measure: Measure) -> Measure:
    """The second step's few rows alone, since the first step's many would hide a fault in them."""
    return replace(measure, errors=measure.errors[fixture.is_decoded], noise=measure.noise[fixture.is_decoded])


def _split_keys(setup: TrialSetup, block: str) -> list[Measure]:
    """The softmax's statistics and their merge, with padding that has no keys."""
    if not setup.kernels.split_keys:
        return []
    lengths = [setup.config.index_topk // 2 + 40]
    fixture = _narrow(setup, lengths, num_attention_heads=setup.config.num_attention_heads // setup.ranks)
    x = fixture.random(NARROW)
    _, chosen, outputs = _Watched(fixture, block).run(x)
    return [_decoded(fixture, fixture.judge.attention(block, lengths, x, chosen, outputs))]


def _dense_window(setup: TrialSetup, block: str) -> list[Measure]:
    """A chunk that sees every key, then a band mask on a paged cache; more than 16 queries for a request."""
    if not setup.kernels.dense_window or setup.precision.int8_kv_cache:
        return []
    lengths, last = [70, 250], 64
    sizes = {"index_init_tokens": 16, "index_local_tokens": PAGE + 8, "index_topk": 200}
    fixture = _narrow(setup, lengths, Shard(), last, num_attention_heads=_most_heads(setup), **sizes)
    x = fixture.random(NARROW)
    _, chosen, outputs = _Watched(fixture, block).run(x)
    output = fixture.judge.attention(block, lengths, x, chosen, outputs)
    return [output, _decoded(fixture, output)]


def _shared_window(setup: TrialSetup, block: str) -> list[Measure]:
    """Two and four queries' heads as one query's, and their statistics; rows with no key in two runs of the op."""
    verified = 1 + (setup.config.mtp_steps if setup.thorough else setup.engine.draft_tokens)
    groups = [group for group in (2, 4) if verified % group == 0]
    if not (setup.kernels.shared_window and groups) or setup.engine.decode_context_parallel_size > 1:
        return []
    short = [5 + request for request in range(FEWEST_SHARING_QUERIES // 4 - 1)]
    lengths = [*short, min(KEYS_AT_ONCE, setup.config.index_topk) + 8]
    sparse = replace(setup, kernels=replace(setup.kernels, dense_window=False))  # which has a trial of its own
    fixture, measures = _narrow(sparse, lengths, num_attention_heads=_most_heads(setup), index_n_heads=1), []
    watched, x = _Watched(fixture, block), fixture.random(NARROW)
    for group in groups:
        fixture.queries_each = group
        _, chosen, outputs = watched.run(x)
        measures.append(_decoded(fixture, fixture.judge.attention(block, lengths, x, chosen, outputs)))
    return measures


def _most_heads(setup: TrialSetup) -> int:
    return setup.config.num_attention_heads // (1 if setup.kernels.split_tokens else setup.ranks)


def _over_ranks(setup: TrialSetup, block: str) -> list[Measure]:
    """Every spread that this engine can choose, with real collectives. The short request has keys on one rank only."""
    if setup.ranks == 1 or not model_parallel_is_initialized():
        return []
    lengths = [7, PAGE * setup.engine.decode_context_parallel_size + 22]
    sizes = {"index_topk": setup.config.index_init_tokens + 48, "index_local_tokens": 16}
    fixture, measures = _narrow(setup, lengths, Shard.tp_shard(), **sizes), []
    watched, x, may_split = _Watched(fixture, block), fixture.random(NARROW), setup.kernels.split_tokens
    for splits_decode in {False, may_split}:
        latents, chosen, outputs = watched.run(x, (may_split, splits_decode))
        output = fixture.judge.attention(block, lengths, x, chosen, outputs)
        selection = fixture.judge.selection(f"{block}.indexer", lengths, x, latents, chosen)
        measures += [selection, output, _decoded(fixture, output)]
    return [*measures, fixture.stray_writes(block)]


_BLOCK = "layers.0.self_attn.0"
TRIALS = (
    Trial(
        "the indexer", f"{_BLOCK}.indexer", _selection, ("page_shift", "float32_gates", "index_rope", "split_tokens")
    ),
    Trial("attention", _BLOCK, _attention, ("prolog", "split_tokens")),
    Trial("dense attention", _BLOCK, _dense_window, ("dense_window",)),
    Trial("attention with split keys", _BLOCK, _split_keys, ("split_keys",)),
    Trial("attention with a shared window", _BLOCK, _shared_window, ("shared_window",)),
    Trial("attention over the ranks", _BLOCK, _over_ranks, ("dcp_kernels", "dense_window", "split_tokens")),
)
