"""Runs the reference a layer at a time, smooths each activation, and measures what int8 would then cost."""

import random
from collections import defaultdict
from dataclasses import dataclass, field

import torch
from torch import Tensor

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.weight_format import W8A8, group_of
from longcat_ascend.quantize.smoothing import (
    MTP,
    Site,
    choose_scale,
    int8_linear,
    linear_errors,
    overall,
    sites,
    token_errors,
)
from longcat_ascend.reference.batch import PackedBatch
from longcat_ascend.reference.model import Attention, Mlp, Model, Moe
from longcat_ascend.reference.weights import Weights

_SAMPLED_ROWS = 256  # of the weights that read one activation
_EXPERT_ROWS = 64
_PEAKED_ROWS = 8
_COMMON_TOKENS = 64  # shown to every expert, since some are chosen by no token


@dataclass
class Calibration:
    scales: dict[str, Tensor] = field(default_factory=dict)  # by a site's source; none where all would be 1
    errors: dict[str, float] = field(default_factory=dict)  # by group of modules, were it int8

    def update(self, other: "Calibration") -> None:
        self.scales |= other.scales
        self.errors |= other.errors


class WatchedWeights(Weights):
    """Keeps the inputs of the dense modules, and runs those in `trial` as W8A8 would, with these scales."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint, torch.float32)
        self.inputs: dict[str, Tensor] = {}
        self.trial: dict[str, Tensor] = {}

    def linear(self, module: str, x: Tensor) -> Tensor:
        if module in self.trial:
            return int8_linear(x, self.get(f"{module}.weight"), self.trial[module])
        if ".experts." not in module:
            self.inputs.setdefault(module, x)
        return super().linear(module, x)

    def sample(self, modules: list[str], count: int) -> Tensor:
        """About `count` rows, as many from each module's weight."""
        each = max(count // len(modules), 1)
        return torch.cat([_draw(self.checkpoint.tensor(f"{m}.weight"), each, seed=m).float() for m in modules])

    def sample_with_peaks(self, modules: list[str]) -> Tensor:
        """To choose a scale by: a sample, and the rows with the largest outliers, which it may well have missed."""
        peaked = torch.cat([_most_peaked(self.checkpoint.tensor(f"{m}.weight"), 1).float() for m in modules])
        return torch.cat([self.sample(modules, _SAMPLED_ROWS), _most_peaked(peaked, _PEAKED_ROWS)])


class Calibrator:
    def __init__(self, checkpoint: Checkpoint, prompts: list[list[int]]) -> None:
        self.weights = WatchedWeights(checkpoint)
        self.model = Model(self.weights)
        self.tokens = torch.tensor([token for prompt in prompts for token in prompt])
        self.lengths = [len(prompt) for prompt in prompts]

    def embed(self) -> Tensor:
        return self.model.embedding(self.tokens, PackedBatch.whole(*self.lengths))

    def advance(self, stage: str, hidden: Tensor) -> Tensor:
        """The stage's exact output. `examine` may follow."""
        self.weights.inputs.clear()
        batch = PackedBatch.whole(*self.lengths)
        if stage == MTP:
            return self.model.mtp(self.tokens.roll(-1), self.model.norm(hidden), None, batch)[0]
        return self._block(stage)(hidden, batch)

    def examine(self, stage: str) -> Calibration:
        scales: dict[str, Tensor] = {}  # by reader
        errors: dict[str, list[Tensor]] = defaultdict(list)
        found, routed = Calibration(), self._routed_tokens(stage)
        for site in sites(self.model.config, stage):
            scale = self._smooth(site, routed, errors)
            scales |= dict.fromkeys(site.readers, scale)
            found.scales |= {site.source: scale} if (scale != 1).any() else {}
        found.errors = {group: overall(torch.cat(parts)) for group, parts in errors.items()}
        for group, error in self._attention_errors(stage, scales).items():
            found.errors[group] = max(found.errors[group], error)
        return found

    def _smooth(self, site: Site, routed: dict[str, Tensor], errors: dict[str, list[Tensor]]) -> Tensor:
        """The site's scale. The errors that it leaves, for each token, are added to `errors`."""
        weights, readers = self.weights, list(filter(W8A8.is_int8, site.readers))
        experts = [reader for reader in readers if _owner(reader) in routed]
        dense = [reader for reader in readers if _owner(reader) not in routed]
        if dense:
            x = weights.inputs[dense[0]]
            rows = [weights.sample_with_peaks(modules) for modules in (dense, experts) if modules]
            scale = choose_scale(x, torch.cat(rows))
            for reader in dense:
                errors[group_of(reader)].append(linear_errors(x, weights.sample([reader], _SAMPLED_ROWS), scale))
            for reader in experts:
                own = x[routed[_owner(reader)]]
                errors[group_of(reader)].append(linear_errors(own, weights.sample([reader], _EXPERT_ROWS), scale))
            return scale
        (down,) = experts
        expert, moe = self._block(_owner(down)), down.partition(".experts.")[0]
        assert isinstance(expert, Mlp)
        x = expert.inner(weights.inputs[f"{moe}.router.classifier"][routed[expert.path]])
        scale = choose_scale(x, weights.sample_with_peaks([down]))
        errors[group_of(down)].append(linear_errors(x, weights.sample([down], _SAMPLED_ROWS), scale))
        return scale

    def _routed_tokens(self, stage: str) -> dict[str, Tensor]:
        """The rows on which each expert is examined."""
        if stage == MTP:
            return {}
        moe = self._block(f"{stage}.mlp")
        assert isinstance(moe, Moe)
        chosen = moe.router(self.weights.inputs[f"{moe.path}.router.classifier"]).experts
        common = _draw(torch.arange(len(chosen)), _COMMON_TOKENS, seed=stage)
        return {
            f"{moe.path}.experts.{number}": torch.cat([torch.where(chosen == number)[0], common]).unique()
            for number in range(len(moe.experts))
        }

    def _attention_errors(self, stage: str, scales: dict[str, Tensor]) -> dict[str, float]:
        """Softmax magnifies an error in large scores, so queries and keys are judged by the attention's output."""
        errors, selection, inputs = {}, None, self.weights.inputs
        for attention in (block for block in self._block(stage).modules() if isinstance(block, Attention)):
            at, batch = attention.path, PackedBatch.whole(*self.lengths)
            x, exact = inputs[f"{at}.q_a_proj"], attention.linear("o_proj", inputs[f"{at}.o_proj"])
            if selection is None:  # the exact one: a near tie that flips is no damage
                selection = attention.indexer(x, inputs[f"{at}.q_b_proj"], batch)
            group = group_of(f"{at}.q_a_proj")
            self.weights.trial = {module: scale for module, scale in scales.items() if group_of(module) == group}
            errors[group] = overall(token_errors(attention(x, selection, batch)[0], exact))
            self.weights.trial = {}
        return errors

    def _block(self, path: str) -> torch.nn.Module:
        return self.model.get_submodule(path.removeprefix("model."))


def _owner(module: str) -> str:
    return module.rpartition(".")[0]


def _most_peaked(rows: Tensor, count: int) -> Tensor:
    sizes = rows.abs()
    return rows[(sizes.amax(dim=1) / sizes.mean(dim=1)).nan_to_num().topk(min(count, len(rows))).indices]


def _draw(rows: Tensor, count: int, seed: str) -> Tensor:
    """At random, since a stride would miss every pattern that it is out of step with."""
    return rows[sorted(random.Random(seed).sample(range(len(rows)), min(count, len(rows))))]
