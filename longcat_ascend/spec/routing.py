"""How tokens spread over the experts, for pricing a step without real weights: each pick is equally likely."""

import functools
import math
from dataclasses import dataclass
from itertools import accumulate

from longcat_ascend.checkpoint.config import LongcatConfig

_TRIALS = 100  # enough for a binomial count to be nearly normal


@dataclass(frozen=True)
class Routing:
    """Each token picks `picks` of `choices`. The first `experts` of those are real.

    The figures are for the busiest of the ranks that hold `held` experts each, since the others wait for it.
    """

    picks: int
    choices: int
    experts: int

    @classmethod
    def of(cls, config: LongcatConfig) -> "Routing":
        return cls(config.moe_topk, config.n_routed_experts + config.zero_expert_num, config.n_routed_experts)

    def experts_read(self, tokens: float, held: int) -> float:
        chance = 1 - (1 - self.picks / self.choices) ** tokens
        return _expected_most(held, chance, self._ranks(held))

    def rows(self, tokens: float, held: int) -> float:
        mean = tokens * self.picks * held / self.choices
        excess = _expected_most(_TRIALS, 0.5, self._ranks(held)) - _TRIALS / 2
        deviations = excess / math.sqrt(_TRIALS / 4)  # of the largest of so many nearly normal counts
        return max(mean + deviations * math.sqrt(mean * (1 - held / self.choices)), self.experts_read(tokens, held))

    def _ranks(self, held: int) -> int:
        return max(self.experts // held, 1)


@functools.lru_cache(1024)
def _expected_most(trials: int, chance: float, draws: int) -> float:
    """Of `draws` binomial counts."""
    exactly = (math.comb(trials, count) * chance**count * (1 - chance) ** (trials - count) for count in range(trials))
    return sum(1 - at_most**draws for at_most in accumulate(exactly))
