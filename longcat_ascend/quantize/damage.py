"""How far the W8A8 model's predictions lie from the original's."""

from dataclasses import dataclass

import torch
from torch import Tensor

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.maths.int8 import through_int8
from longcat_ascend.reference import Reference
from longcat_ascend.reference.weights import Weights

# Loose on purpose: they part a broken model from a working one, not a good one from a weaker one.
MOST_KL, MOST_PERPLEXITY_RATIO = 0.1, 1.1
_LOGIT_ROWS = 256


@dataclass(frozen=True)
class Damage:
    kl: float  # of the W8A8 model's next-token distribution from the original's: the mean, in nats
    top1_agreement: float
    perplexity: float
    original_perplexity: float

    @property
    def is_broken(self) -> bool:
        return not (self.kl <= MOST_KL and self.perplexity <= MOST_PERPLEXITY_RATIO * self.original_perplexity)


class Int8Activations(Weights):
    """Rounds the input of each int8 module, as the device does."""

    def linear(self, module: str, x: Tensor) -> Tensor:
        return super().linear(module, through_int8(x) if self.checkpoint.weight_format.is_int8(module) else x)


def measure_damage(original: Checkpoint, quantized: Checkpoint, prompts: list[list[int]]) -> Damage:
    prompts = [prompt for prompt in prompts if len(prompt) > 1]
    hidden = [
        torch.cat(Reference(kind(checkpoint, torch.float32)).hidden_states(prompt[:-1] for prompt in prompts))
        for kind, checkpoint in ((Weights, original), (Int8Activations, quantized))
    ]
    following = torch.tensor([token for prompt in prompts for token in prompt[1:]])
    head = original.tensor("lm_head.weight").float()  # `quantize` leaves it as it is
    chunks = zip(*(rows.split(_LOGIT_ROWS) for rows in (*hidden, following)), strict=True)
    kl, agreement, loss, original_loss = torch.cat([_compare(head, *chunk) for chunk in chunks]).double().mean(dim=0)
    return Damage(float(kl), float(agreement), float(loss.exp()), float(original_loss.exp()))


def _compare(head: Tensor, original: Tensor, quantized: Tensor, following: Tensor) -> Tensor:
    """For each token: the KL divergence, whether the first choices agree, and each model's loss."""
    exact, found = ((hidden @ head.T).log_softmax(dim=1) for hidden in (original, quantized))
    kl = (exact.exp() * (exact - found)).sum(dim=1)
    losses = (-logprobs.gather(1, following[:, None])[:, 0] for logprobs in (found, exact))
    return torch.stack([kl, exact.argmax(dim=1) == found.argmax(dim=1), *losses], dim=1)
