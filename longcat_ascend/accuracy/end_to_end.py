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
_FEWEST_TOKENS = {0.5: 1, 0.9: 100}
_ROOM_FOR_ONE_REQUEST = 2  # one near tie early in a short request moves all its tokens


@dataclass
class Runs:
    """What an engine or a server answered."""

    main: list[Answer]
    tokens_per_step: float | None  # with MTP
    variants: dict[str, list[Answer]] = field(default_factory=dict)
    prefills: dict[tuple[int, ...], Scores] = field(default_factory=dict)  # of each answer, fed again as a prompt

    def against_prefill(self, answer: Answer, start: int) -> tuple[Scores, Scores]:
        return answer.generated[start:], self.prefills[tuple(answer.tokens)][len(answer.prompt) - 1 + start :]


def main_run(client: Any, prompts: list[Prompt], **how: Any) -> Runs:
    before = client.drafts()
    answers = client.complete([prompt.tokens for prompt in prompts], NEW_TOKENS, True, **how)
    proposals, accepted = (after - earlier for after, earlier in zip(client.drafts(), before, strict=True))
    return Runs(answers, 1 + accepted / proposals if proposals > 0 else None)


def run_again(client: Any, runs: Runs, graphs: bool = False, mtp: bool = False) -> None:
    """Without graphs and without drafts, for an engine that has them; then every answer as one prefill."""
    prompts = [answer.prompt for answer in runs.main]
    if graphs:
        runs.variants["graph against eager"] = client.complete(prompts, NEW_TOKENS, False, graphs=False)
    if mtp:
        runs.variants["MTP on against off"] = client.complete(prompts, NEW_TOKENS, False, drafts=False)
    distinct = dict.fromkeys(tuple(answer.tokens) for run in (runs.main, *runs.variants.values()) for answer in run)
    runs.prefills = {tuple(again.prompt): again.prefilled for again in client.complete([*map(list, distinct)], 1, True)}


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
    comparisons = {"decode against prefill": [difference(*runs.against_prefill(answer, 1)) for answer in runs.main]}
    for name, answers in runs.variants.items():
        comparisons[name] = [_between(runs, *pair) for pair in zip(runs.main, answers, strict=True)]
    for name, by_request in comparisons.items():
        found = Difference(*map(torch.cat, zip(*by_request, strict=True)))
        worst_request = max(_excess(request.errors, noise) for request in by_request) / _ROOM_FOR_ONE_REQUEST
        cause = "the same tokens get other logprobs; `check --level blocks` may name the block"
        findings.append(_finding(name, found, noise, max(_excess(found.errors, noise), worst_request), cause))
    return findings


def _between(runs: Runs, one: Answer, other: Answer) -> Difference:
    """Step against step, until the two pick different tokens. From there on, each against its own prefill."""
    differ = (i for i, (a, b) in enumerate(zip(one.new_tokens, other.new_tokens, strict=True)) if a != b)
    parted = next(differ, len(one.new_tokens)) + 1
    in_step = one.generated[1:parted], other.generated[1:parted]
    sides = zip(in_step, runs.against_prefill(one, parted), runs.against_prefill(other, parted), strict=True)
    return difference(*map(Scores.joined, sides))


def _excess(errors: Tensor, noise: Tensor) -> float:
    if errors.isinf().any():
        return torch.inf
    shares = [share for share, fewest in _FEWEST_TOKENS.items() if len(errors) >= fewest]
    ratios = [errors.quantile(share) / noise.quantile(share) for share in shares]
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
