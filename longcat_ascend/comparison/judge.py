"""Gives the reference and its twin the device's own input to a block, and measures the device's output.

Tensors are float32 or integers, on the CPU. Their rows are whole sequences of the given `lengths`, end to end.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.comparison.measure import Measure, relative_errors, scale_symptom, shortfall
from longcat_ascend.comparison.rounding import Precision, rounding_twin
from longcat_ascend.reference.model import Model
from longcat_ascend.reference.weights import Weights

_MOST_RANKED_ROWS = 512  # of one sequence; scoring a row takes memory for every head and key


class Judge:
    def __init__(self, checkpoint: Checkpoint, precision: Precision, stream: bool | None = None) -> None:
        weights = Weights(checkpoint, torch.float32, stream)
        self.config, self.precision = checkpoint.config, precision
        self.exact, self.twin = Model(weights), rounding_twin(weights, precision)

    def both(self, path: str, compute: Callable[[Any], Tensor]) -> tuple[Tensor, Tensor]:
        return compute(self.exact.get_submodule(path)), compute(self.twin.get_submodule(path))

    def values(
        self, block: str, aspect: str, found: Tensor, compute: Callable[[Any], Tensor], within: str | None = None
    ) -> Measure:
        """`compute` is handed the reference's module at `block`, or at `within` where the block has none."""
        exact, twin = self.both(block if within is None else within, compute)
        errors, noise = relative_errors(found, exact), relative_errors(self.precision.round(twin), exact)
        return Measure(block, aspect, errors, self.floored(noise), scale_symptom(found, exact))

    def floored(self, noise: Tensor) -> Tensor:
        return noise.nan_to_num(nan=0.0, posinf=0.0).clamp(min=self.precision.least_noise)

    def query_latent(self, block: str, x: Tensor, found: Tensor) -> Measure:
        return self.values(block, "query latent", found, lambda module: module.query_latent(x) * self.config.q_scale)

    def attention(self, block: str, lengths: list[int], x: Tensor, selection: Tensor, found: Tensor) -> Measure:
        selection = selection.masked_fill((selection < 0) | (selection > positions(lengths)[:, None]), -1)
        sequences = list(zip(x.split(lengths), selection.split(lengths), strict=True))
        return self.values(block, "output", found, lambda module: torch.cat([module(*one)[0] for one in sequences]))

    def selection(self, block: str, lengths: list[int], x: Tensor, latent: Tensor, found: Tensor) -> Measure:
        sequences = zip(x.split(lengths), latent.split(lengths), found.split(lengths), strict=True)
        errors, noise, symptoms, overlaps = zip(*(self._select(block, *one) for one in sequences), strict=True)
        symptom = next(filter(None, symptoms), "it passes over keys that score clearly higher")
        overlap = min((share for share in overlaps if share is not None), default=None)
        return Measure(block, "selection", torch.cat(errors), self.floored(torch.cat(noise)), symptom, overlap)

    def _select(self, block: str, x: Tensor, latent: Tensor, found: Tensor) -> tuple[Tensor, Tensor, str, float | None]:
        config, keys = self.config, torch.arange(len(x))
        t = keys[:, None]
        chosen = _as_mask(found, len(x))
        sinks, window = (keys < config.index_init_tokens) & (keys <= t), keys > t - config.index_local_tokens
        count = (keys + 1).clamp(max=config.index_topk)
        broken_rules = {
            "it names a position that the token cannot see": ((found < -1) | (found > t)).any(dim=1),
            "it misses a sink": (sinks & ~chosen).any(dim=1),
            "it misses a key of the local window": (window & (keys <= t) & ~chosen).any(dim=1),
            "it has too few keys, or one twice": (chosen.sum(dim=1) != count) | ((found >= 0).sum(dim=1) != count),
        }
        errors, noise, overlap = torch.zeros(len(x)), torch.zeros(len(x)), None
        rows = keys[config.index_topk :]
        if len(rows) and config.index_topk > config.index_init_tokens + config.index_local_tokens:
            rows = rows.flip(0)[:: -(-len(rows) // _MOST_RANKED_ROWS)]
            scores = self.both(block, lambda module: module.scores(x, latent, rows))
            errors[rows], noise[rows], overlap = shortfall(chosen[rows], ~(sinks | window)[rows], *scores)
        errors[torch.stack([*broken_rules.values()]).any(dim=0)] = torch.inf
        return errors, noise, next((rule for rule, broken in broken_rules.items() if broken.any()), ""), overlap

    def moe(self, block: str, x: Tensor, weights: Tensor, experts: Tensor, found: Tensor) -> list[Measure]:
        """The choice of experts; then, given that choice, their weights and the output."""
        exact, twin = self.both(block, lambda module: module.router.probabilities(x))
        bias: Any = self.exact.get_submodule(f"{block}.router").bias
        chosen = _as_mask(experts, len(bias))
        errors, noise, overlap = shortfall(chosen, torch.ones_like(chosen), exact + bias, twin + bias)
        errors[chosen.sum(dim=1) != self.config.moe_topk] = torch.inf
        symptom = "the router passes over experts that score clearly higher, which points to its bias or its weights"
        known, factor = experts.long().clamp(0, len(bias) - 1), self.config.routed_scaling_factor
        return [
            Measure(block, "routing", errors, self.floored(noise), symptom, overlap),
            self.values(
                block, "routing weights", weights, lambda m: m.router.probabilities(x).gather(1, known) * factor
            ),
            self.values(block, "output", found, lambda module: module(x, (known, weights))),
        ]


def positions(lengths: list[int]) -> Tensor:
    return torch.cat([torch.arange(length) for length in lengths])


def _as_mask(indices: Tensor, size: int) -> Tensor:
    """[rows, size]. Indices out of range are dropped."""
    columns = indices.long().masked_fill((indices < 0) | (indices >= size), size)
    return torch.zeros(len(indices), size + 1, dtype=torch.bool).scatter_(1, columns, True)[:, :size]
