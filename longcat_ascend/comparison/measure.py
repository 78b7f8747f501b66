"""An error for each token, the reference's own noise on the same tokens, and the rule that compares the two."""

from dataclasses import dataclass

import torch
from torch import Tensor

TYPICAL_FACTOR = 3  # the mean error may be this many times the mean noise
WORST_FACTOR = 6  # and one token's error this many times the largest noise
_FEWEST_FOR_A_MEAN = 8
_NEAR_THE_CUT = 8


@dataclass(frozen=True)
class Measure:
    block: str  # a module path, as in the checkpoint less "model."
    aspect: str  # which of the block's results
    errors: Tensor  # [tokens]; infinite for NaN, and for a choice that no rounding explains
    noise: Tensor  # [tokens]
    symptom: str = ""  # what the numbers themselves suggest, should they be too large
    overlap: float | None = None  # for a choice: the share of the reference's that the device made too

    def excess(self, rows: Tensor | slice = slice(None)) -> float:
        """How much of the tolerance these tokens use up. Above 1, they fail."""
        errors, noise = self.errors[rows], self.noise[rows]
        worst = float(errors.max() / (WORST_FACTOR * self.noise.max())) if len(errors) else 0.0
        if len(errors) < _FEWEST_FOR_A_MEAN:
            return worst
        return max(worst, float(errors.mean() / (TYPICAL_FACTOR * noise.mean())))


def or_infinite(errors: Tensor) -> Tensor:
    return errors.nan_to_num(nan=torch.inf, posinf=torch.inf)


def relative_errors(found: Tensor, exact: Tensor) -> Tensor:
    """For each row, the length of the difference over the length of the exact row."""
    return or_infinite((found - exact).norm(dim=-1) / exact.norm(dim=-1).clamp(min=1e-30))


def scale_symptom(found: Tensor, exact: Tensor) -> str:
    if not found.isfinite().all():
        return "it holds NaN or infinity"
    factor = (found * exact).sum() / exact.square().sum()
    is_all = (found - factor * exact).norm() < (found - exact).norm() / 3
    return f"it is {factor:.3g} times the reference's, which points to a gain or a scale" if is_all else ""


def shortfall(chosen: Tensor, open_to_choice: Tensor, exact: Tensor, twin: Tensor) -> tuple[Tensor, Tensor, float]:
    """Judges a top-k as a set. All four are [rows, candidates]; the last two are scores.

    The error is how far the best candidate left out lies above the worst one taken, so a near tie costs nearly
    nothing. The noise is how far rounding moves the scores near that cut. Both count in standard deviations of the
    row's scores. The third result is the overlap with the exact choice.
    """
    taken, left_out = chosen & open_to_choice, ~chosen & open_to_choice
    count = taken.sum(dim=1, keepdim=True)
    ranked = exact.masked_fill(~open_to_choice, -torch.inf).sort(dim=1, descending=True).indices
    near = (count + torch.arange(_NEAR_THE_CUT) - _NEAR_THE_CUT // 2).clamp(0, exact.shape[1] - 1)
    noise = (twin - exact).abs().gather(1, ranked.gather(1, near)).amax(dim=1)
    gap = exact.masked_fill(~left_out, -torch.inf).amax(dim=1) - exact.masked_fill(~taken, torch.inf).amin(dim=1)
    spread = exact.std(dim=1).clamp(min=1e-30)
    shared = taken.gather(1, ranked) & (torch.arange(exact.shape[1]) < count)
    return or_infinite(gap.clamp(min=0) / spread), noise / spread, float(shared.sum() / count.sum().clamp(min=1))
