"""Level 3: logprobs against the reference's, and the engine's ways of running against each other."""

from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from longcat_ascend.accuracy.expected import Expected
from longcat_ascend.accuracy.findings import END_TO_END, Finding
from longcat_ascend.accuracy.prompts import Prompt
from longcat_ascend.accuracy.scores import Answer, Difference, Scores, difference
from longcat_ascend.comparison.judge import positions

NEW_TOKENS = 12
# Here errors pile up, and a near tie that falls the other way moves a token far. So quantiles are compared, each
# only where enough tokens lie above it, and with more room than a block gets.
_FACTOR = 4
_FEWEST_TOKENS = {0.5: 6, 0.9: 100}


@dataclass
class Runs:
    """What an engine or a server answered."""

    main: list[Answer]
    tokens_per_step: float | None  # with MTP
    prefilled_again: list[Answer] = field(default_factory=list)
    variants: dict[str, list[Answer]] = field(default_factory=dict)


def main_run(client: Any, prompts: list[Prompt], **how: Any) -> Runs:
    before = client.drafts()
    answers = client.complete([prompt.tokens for prompt in prompts], NEW_TOKENS, True, **how)
    proposals, accepted = (after - earlier for after, earlier in zip(client.drafts(), before, strict=True))
    return Runs(answers, 1 + accepted / proposals if proposals > 0 else None)


def run_again(client: Any, runs: Runs, graphs: bool = False, mtp: bool = False) -> None:
    """As one prefill; then without graphs and without drafts, for an engine that has them."""
    prompts = [answer.prompt for answer in runs.main]
    runs.prefilled_again = client.complete([answer.tokens for answer in runs.main], 1, True)
    if graphs:
        runs.variants["graph against eager"] = client.complete(prompts, NEW_TOKENS, False, graphs=False)
    if mtp:
        runs.variants["MTP on against off"] = client.complete(prompts, NEW_TOKENS, False, drafts=False)


def compare(runs: Runs, expected: Expected, topk: int, least_noise: float) -> list[Finding]:
    noise = difference(expected.twin, expected.exact).errors.clamp(min=least_noise)
    lengths = [len(answer.prompt) - 1 for answer in runs.main]
    is_sparse = positions(lengths) >= topk
    found = difference(Scores.joined(answer.prefilled for answer in runs.main), expected.exact)
    excess = {rows: _excess(found.errors[is_sparse == rows], noise[is_sparse == rows]) for rows in (False, True)}
    where = "from the first positions on" if excess[False] > 1 else f"only from position {topk} on"
    cause = f"{where}; if the weights are the right ones, `check --level blocks` names the block"
    findings = [_finding("prefill against the reference", found, noise, max(excess.values()), cause, lengths)]

    # Generated tokens have no reference, so they take the noise of the prompts' noisier part.
    noise = max(noise[is_sparse], noise[~is_sparse], key=lambda part: float(part.median()))
    again = zip(runs.main, runs.prefilled_again, strict=True)
    pairs = {"decode against prefill": [(a.generated[1:], b.prefilled[len(a.prompt) :]) for a, b in again]}
    for name, answers in runs.variants.items():
        pairs[name] = [_while_in_step(a, b) for a, b in zip(runs.main, answers, strict=True)]
    for name, sides in pairs.items():
        found = difference(*map(Scores.joined, zip(*sides, strict=True)))
        if len(found.errors):
            cause = "the same tokens get other logprobs; `check --level blocks` names the block"
            findings.append(_finding(name, found, noise, _excess(found.errors, noise), cause))
    return findings


def _while_in_step(one: Answer, other: Answer) -> tuple[Scores, Scores]:
    """The decode steps up to the one that picks another token; after it, the two have different inputs."""
    differ = (i for i, (a, b) in enumerate(zip(one.new_tokens, other.new_tokens, strict=True)) if a != b)
    rows = slice(1, next(differ, len(one.new_tokens)) + 1)
    return one.generated[rows], other.generated[rows]


def _excess(errors: Tensor, noise: Tensor) -> float:
    if errors.isinf().any():
        return torch.inf
    shares = [share for share, fewest in _FEWEST_TOKENS.items() if len(errors) >= fewest]
    ratios = [errors.quantile(share) / noise.quantile(share) for share in shares] or [errors.min() / noise.max()]
    return float(max(ratios)) / _FACTOR


def _finding(
    aspect: str, found: Difference, noise: Tensor, excess: float, cause: str, lengths: list[int] | None = None
) -> Finding:
    return Finding(
        *(END_TO_END, "logits", aspect, excess, float(found.errors.mean()), float(noise.mean())),
        cause=cause if excess > 1 else "",
        figures={
            "positions": len(found.errors),
            "top1_agreement": float(found.same_top.float().mean()),
            "kl": float(found.kl.mean()),
        },
        by_token=(found.errors, noise) if lengths else None,
        lengths=lengths or [],
    )
