"""Ports of this model disagree on two points. When text or drafts are poor, the CPU tries each reading."""

import torch
from torch import Tensor

from longcat_ascend.reference import Reference
from longcat_ascend.reference.readings import DRAFT_READINGS, MAIN_READINGS
from longcat_ascend.reference.weights import Weights

OURS = "as we serve it"
_PERPLEXITY_MARGIN, _ACCEPTANCE_MARGIN = 1.5, 0.1  # a smaller lead may be chance


def perplexities(weights: Weights, texts: list[list[int]]) -> dict[str, float]:
    following = torch.tensor([token for text in texts for token in text[1:]])
    found = {}
    for name, reading in ({OURS: Reference} | MAIN_READINGS).items():
        logits = torch.cat(reading(weights).batch_logits(text[:-1] for text in texts))
        found[name] = float(torch.nn.functional.cross_entropy(logits, following).exp())
    return found


def acceptances(weights: Weights, texts: list[list[int]]) -> dict[str, float]:
    """How often the first draft is the token that the main model would pick."""
    main = Reference(weights)
    hidden = main.hidden_states(texts)

    def picks(rows: list[Tensor]) -> Tensor:
        return main.lm_head(torch.cat(rows)).argmax(dim=-1)

    wanted = picks([rows[1 : 1 - main.config.mtp_steps] for rows in hidden])
    found = {}
    for name, reading in ({OURS: Reference} | DRAFT_READINGS).items():
        drafted = picks([steps[0] for steps in reading(weights).draft_hidden_states(texts, hidden)])
        found[name] = float((drafted == wanted).float().mean())
    return found


def compare_text(weights: Weights, texts: list[list[int]]) -> str:
    found = perplexities(weights, texts)
    best = min(found, key=found.__getitem__)
    return _verdict("perplexity", found, best if found[best] * _PERPLEXITY_MARGIN < found[OURS] else None)


def compare_drafts(weights: Weights, texts: list[list[int]]) -> str:
    found = acceptances(weights, texts)
    best = max(found, key=found.__getitem__)
    return _verdict(
        "share of first drafts accepted", found, best if found[best] > found[OURS] + _ACCEPTANCE_MARGIN else None
    )


def _verdict(measure: str, found: dict[str, float], winner: str | None) -> str:
    figures = "; ".join(f"{value:.3g} {name if name == OURS else f'if {name}'}" for name, value in found.items())
    outcome = (
        f"Another reading wins: {winner}. Please report this." if winner else "No other reading is clearly better."
    )
    return f"On the CPU, the {measure} is {figures}. {outcome}"
