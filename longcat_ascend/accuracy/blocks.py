"""Level 2: each block as the engine computed it, against the reference on the very same input."""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from longcat_ascend.accuracy.findings import BLOCKS, Finding
from longcat_ascend.accuracy.places import Places
from longcat_ascend.accuracy.recording import MAIN, MTP, Recording
from longcat_ascend.accuracy.scores import Answer, Scores, difference
from longcat_ascend.comparison import Judge, Measure

_DRAFT = "mtp.layers.0"


def compare(judge: Judge, folder: Path, answers: list[Answer], draft_steps: int) -> Iterator[list[Finding]]:
    """In the order of computation: a list for each layer, and one for what follows the layers."""
    main = _Walk(judge, folder, MAIN, answers, spare=1)  # the last token was never fed
    measures = [main.embedding()]
    for number in range(judge.config.num_layers):
        yield main.findings([*measures, *main.layer(f"layers.{number}")])
        measures = []
    findings = main.findings([*main.norm("norm", "", "norm"), main.head()])
    if draft_steps:
        # The last rows of a request saw drafts in place of the tokens that came.
        drafts = _Walk(judge, folder, MTP, answers, spare=1 + judge.config.mtp_steps)
        previous = Recording(folder, MAIN, drafts.lengths)["norm:output"]
        for step in range(draft_steps):
            measures = [replace(m, aspect=f"{m.aspect} in step {step + 1}") for m in drafts.draft_step(step, previous)]
            findings += drafts.findings(measures)
            previous = drafts.x
    yield findings


class _Walk:
    """Follows the device's hidden state from block to block."""

    x: Tensor  # the latest norm's output, which is the next block's input
    hidden: Tensor  # the latest norm's sum, plus the outputs since
    selection: Tensor

    def __init__(self, judge: Judge, folder: Path, part: str, answers: list[Answer], spare: int) -> None:
        self.judge, self.answers = judge, answers
        self.lengths = [len(answer.tokens) - spare for answer in answers]
        self.recorded = Recording(folder, part, self.lengths)
        self.places = Places(judge.config, self.recorded, answers)

    def findings(self, measures: list[Measure]) -> list[Finding]:
        found = []
        for m in measures:
            excess = self.places.excess(m)
            finding = Finding(BLOCKS, m.block, m.aspect, excess, float(m.errors.mean()), float(m.noise.mean()))
            cause = self.places.cause(m) if excess > 1 else ""
            figures = {} if m.overlap is None else {"overlap": m.overlap}
            by_token = m.errors, m.noise
            found.append(replace(finding, cause=cause, figures=figures, by_token=by_token, lengths=self.lengths))
        return found

    def tokens(self, shift: int = 0) -> list[Tensor]:
        """The requests' own, not what the device was handed, so that a stale input shows."""
        return [torch.tensor(a.tokens[shift:][:length]) for a, length in zip(self.answers, self.lengths, strict=True)]

    def embedding(self) -> Measure:
        self.hidden = self.recorded["embedding:output"]
        return self.judge.values("embedding", "output", self.hidden, lambda m: torch.cat([*map(m, self.tokens())]))

    def layer(self, at: str) -> Iterator[Measure]:
        for half in (0, 1):
            yield from self.norm(f"{at}.input_layernorm.{half}", at, f"input_layernorm.{half}")
            yield from self.attention(f"{at}.self_attn.{half}", f"{at}.self_attn.{half}", selects=half == 0)
            yield from self.norm(f"{at}.post_attention_layernorm.{half}", at, f"post_attention_layernorm.{half}")
            if half == 0:
                weights, experts = (self.recorded[f"{at}.mlp.router:{what}"] for what in ("weights", "experts"))
                shortcut = self.recorded[f"{at}.mlp:output"]
                yield from self.judge.moe(f"{at}.mlp", self.x, weights, experts, shortcut)
            yield self.mlp(f"{at}.mlps.{half}", f"{at}.mlps.{half}")
        self.hidden = self.hidden + shortcut

    def draft_step(self, step: int, previous: Tensor) -> Iterator[Measure]:
        def joined(layer: Any) -> Tensor:
            embedded = layer.weights.rows("model.embed_tokens.weight", torch.cat(self.tokens(step + 1)))
            halves = layer.rms_norm("enorm.m", embedded), layer.rms_norm("hnorm.m", previous)
            return layer.linear("eh_proj", torch.cat(halves, dim=-1))

        self.hidden = self.recorded[f"{step}.eh_proj:output"]
        yield self.judge.values(f"{_DRAFT}.eh_proj", "output", self.hidden, joined, within=_DRAFT)
        yield from self.norm(f"{step}.input_layernorm", _DRAFT, "input_layernorm")
        yield from self.attention(f"{step}.self_attn", f"{_DRAFT}.self_attn", selects=step == 0)
        yield from self.norm(f"{step}.post_attention_layernorm", _DRAFT, "post_attention_layernorm")
        yield self.mlp(f"{step}.mlp", f"{_DRAFT}.transformer_layer.mlp")
        yield from self.norm(f"{step}.norm", "mtp", "norm")

    def norm(self, tap: str, owner: str, name: str) -> list[Measure]:
        block, expected_sum = f"{owner}.{name}".lstrip("."), self.hidden
        self.x, self.hidden = self.recorded[f"{tap}:output"], self.recorded[f"{tap}:sum"]
        total = self.judge.values(block, "residual sum", self.hidden, lambda _: expected_sum, within=owner)
        return [
            replace(total, symptom="the blocks before it are right, which points to the all-reduce or the add"),
            self.judge.values(block, "output", self.x, lambda module: module.rms_norm(name, self.hidden), within=owner),
        ]

    def attention(self, tap: str, block: str, selects: bool) -> Iterator[Measure]:
        if selects:
            latent, self.selection = (self.recorded[f"{tap}.indexer:{what}"] for what in ("latent", "selection"))
            yield self.judge.query_latent(block, self.x, latent)
            yield self.judge.selection(f"{block}.indexer", self.lengths, self.x, latent, self.selection)
        yield self.judge.attention(block, self.lengths, self.x, self.selection, self._added(tap))

    def mlp(self, tap: str, block: str) -> Measure:
        return self.judge.values(block, "output", self._added(tap), lambda module: module(self.x))

    def head(self) -> Measure:
        found = Scores.joined(part for answer in self.answers for part in (answer.prefilled, answer.generated))
        models = self.judge.exact, self.judge.twin
        exact, twin = (Scores.computed(model.lm_head, self.x, found.tokens[:, 0]) for model in models)
        noise = self.judge.floored(difference(twin, exact).errors)
        return Measure("lm_head", "logprobs", difference(found, exact).errors, noise)

    def _added(self, tap: str) -> Tensor:
        output = self.recorded[f"{tap}:output"]
        self.hidden = self.hidden + output
        return output
