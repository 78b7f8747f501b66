"""How far the W8A8 model's predictions lie from the original's."""

import math
from dataclasses import dataclass

import torch
from torch import Tensor

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.maths.int8 import through_int8
from longcat_ascend.reference import Reference
from longcat_ascend.reference.model import Indexer
from longcat_ascend.reference.weights import Weights

# Loose on purpose: they part a broken model from a working one, not a good one from a weaker one.
MOST_KL, MOST_PERPLEXITY_RATIO, LEAST_INDEXER_AGREEMENT = 0.1, 1.1, 0.3
_LOGIT_ROWS, _INDEXER_ROWS = 256, 128
_BEST_KEYS = 1 / 8  # which is also the agreement of an indexer that guesses


@dataclass(frozen=True)
class Damage:
    kl: float  # of the W8A8 model's next-token distribution from the original's: the mean, in nats
    top1_agreement: float
    perplexity: float
    original_perplexity: float
    indexer_agreement: float  # the share of its best-scored keys that are the original's too, in the worst layer

    @property
    def is_broken(self) -> bool:
        return not (
            self.kl <= MOST_KL
            and self.perplexity <= MOST_PERPLEXITY_RATIO * self.original_perplexity
            and self.indexer_agreement >= LEAST_INDEXER_AGREEMENT
        )


class Int8Activations(Weights):
    """Rounds the input of each int8 module, as the device does."""

    def linear(self, module: str, x: Tensor) -> Tensor:
        return super().linear(module, through_int8(x) if self.checkpoint.weight_format.is_int8(module) else x)


def measure_damage(original: Checkpoint, quantized: Checkpoint, prompts: list[list[int]]) -> Damage:
    prompts = [prompt for prompt in prompts if len(prompt) > 1]
    exact, exact_scores = _run(Weights(original, torch.float32), prompts)
    found, found_scores = _run(Int8Activations(quantized, torch.float32), prompts)
    indexer_agreement = min(map(_shared_keys, exact_scores, found_scores))
    following = torch.tensor([token for prompt in prompts for token in prompt[1:]])
    head = original.tensor("lm_head.weight").float()  # `quantize` leaves it as it is
    chunks = zip(*(rows.split(_LOGIT_ROWS) for rows in (exact, found, following)), strict=True)
    kl, agreement, loss, original_loss = torch.cat([_compare(head, *chunk) for chunk in chunks]).double().mean(dim=0)
    return Damage(float(kl), float(agreement), float(loss.exp()), float(original_loss.exp()), indexer_agreement)


def _run(weights: Weights, prompts: list[list[int]]) -> tuple[Tensor, list[Tensor]]:
    """The hidden states, and how each indexer's last queries score all the tokens, taken as one sequence.

    No prompt is as long as the published index_topk, so the hidden states say nothing of the indexers. A smaller
    top-K would make them tell, but would also count each near tie that flips as damage.
    """
    model, scores = Reference(weights), []

    def score(indexer: Indexer, inputs: tuple[Tensor, ...]) -> None:
        scores.append(indexer.scores(inputs[0], inputs[1], slice(-_INDEXER_ROWS, None)))

    for block in model.layers.modules():
        if isinstance(block, Indexer):
            block.register_forward_pre_hook(score)
    return torch.cat(model.hidden_states(prompt[:-1] for prompt in prompts)), scores


def _shared_keys(exact: Tensor, found: Tensor) -> float:
    """By score and not by position, so that either of two tied keys is right."""
    count = math.ceil(_BEST_KEYS * exact.shape[1])
    least = exact.topk(count).values[:, -1:]
    return float((exact.gather(1, found.topk(count).indices) >= least).float().mean())


def _compare(head: Tensor, original: Tensor, quantized: Tensor, following: Tensor) -> Tensor:
    """For each token: the KL divergence, whether the first choices agree, and each model's loss."""
    exact, found = ((hidden @ head.T).log_softmax(dim=1) for hidden in (original, quantized))
    kl = (exact.exp() * (exact - found)).sum(dim=1)
    losses = (-logprobs.gather(1, following[:, None])[:, 0] for logprobs in (found, exact))
    return torch.stack([kl, exact.argmax(dim=1) == found.argmax(dim=1), *losses], dim=1)
