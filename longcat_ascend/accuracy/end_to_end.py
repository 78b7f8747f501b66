"""Level 3: logprobs against the reference's, and the engine's ways of running against each other."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from longcat_ascend.accuracy.expected import Expected
from longcat_ascend.accuracy.findings import END_TO_END, Finding
from longcat_ascend.accuracy.prompts import Prompt
from longcat_ascend.accuracy.scores import Answer, Difference, Scores, difference
from longcat_ascend.comparison import quantiles
from longcat_ascend.comparison.judge import positions

NEW_TOKENS = 12
GRAPHS, MTP, HOST_CACHE = "graph against eager", "MTP on against off", "host cache against prefill"
# How each variant is run, and the counter that shows whether that took effect.
_VARIANTS: dict[str, tuple[dict[str, bool], str]] = {
    GRAPHS: ({"graphs": False}, "replays"),
    MTP: ({"drafts": False}, "drafts"),
    HOST_CACHE: ({"from_host": True}, "host hits"),
}


@dataclass
class Runs:
    """What an engine or a server answered."""

    main: list[Answer]
    counts: dict[str, float]  # of drafts, replays and so on, in the main run
    variants: dict[str, list[Answer]] = field(default_factory=dict)
    prefills: dict[tuple[int, ...], Scores] = field(default_factory=dict)  # of each answer, fed again as a prompt
    dead_switches: dict[str, str] = field(default_factory=dict)  # variants that ran as the main run did

    @property
    def tokens_per_step(self) -> float | None:
        return 1 + self.counts["accepted"] / self.counts["drafts"] if self.counts["drafts"] else None

    def against_prefill(self, answer: Answer, start: int) -> tuple[Scores, Scores]:
        return answer.generated[start:], self.prefills[tuple(answer.tokens)][len(answer.prompt) - 1 + start :]


def main_run(client: Any, prompts: list[Prompt], **how: Any) -> Runs:
    return Runs(*_counted(client, [prompt.tokens for prompt in prompts], True, **how))


def _counted(client: Any, prompts: list[list[int]], score: bool, **how: Any) -> tuple[list[Answer], dict[str, float]]:
    before = client.counters()
    answers = client.complete(prompts, NEW_TOKENS, score, **how)
    return answers, {name: count - before[name] for name, count in client.counters().items()}


def run_again(client: Any, runs: Runs, variants: Iterable[str] = ()) -> None:
    """In each of the other ways; then every answer as one prefill."""
    for name in variants:
        how, counter = _VARIANTS[name]
        runs.variants[name], counts = _counted(client, [answer.prompt for answer in runs.main], False, **how)
        # Not "none": vLLM counts the padding of a one-token prompt as drafts.
        fewer, more = (runs.counts, counts) if name == HOST_CACHE else (counts, runs.counts)
        if not 4 * fewer[counter] < more[counter]:
            runs.dead_switches[name] = (
                f"{runs.counts[counter]:g} {counter} in one run and {counts[counter]:g} in the other"
            )
    distinct = dict.fromkeys(tuple(answer.tokens) for run in (runs.main, *runs.variants.values()) for answer in run)
    runs.prefills = {tuple(again.prompt): again.prefilled for again in client.complete([*map(list, distinct)], 1, True)}


def compare(runs: Runs, expected: Expected, topk: int, least_noise: float) -> list[Finding]:
    noise = difference(expected.twin, expected.exact).errors.clamp(min=least_noise)
    lengths = [len(answer.prompt) - 1 for answer in runs.main]
    is_sparse = positions(lengths) >= topk
    found = difference(Scores.joined(answer.prefilled for answer in runs.main), expected.exact)
    excess = {
        rows: quantiles.excess(found.errors[is_sparse == rows], noise[is_sparse == rows]) for rows in (False, True)
    }
    # Generated tokens have no reference, so they take the noise of the prompts' noisier part. So does a lone prompt.
    noisier = max(noise[is_sparse], noise[~is_sparse], key=lambda part: float(part.median()))
    by_prompt = [errors for errors in found.errors.split(lengths) if len(errors) >= NEW_TOKENS]
    worst = max(*excess.values(), quantiles.excess_of_requests(by_prompt, noisier))
    where = f"only from position {topk} on" if excess[True] > 1 else "only in some prompts"
    where = "from the first positions on" if excess[False] > 1 else where
    cause = f"{where}; if the weights are the right ones, `check --level blocks` names the block"
    findings = [_finding("prefill against the reference", found, noise, worst, cause, lengths)]

    comparisons = {"decode against prefill": [difference(*runs.against_prefill(answer, 1)) for answer in runs.main]}
    for name, answers in runs.variants.items():
        comparisons[name] = [_between(runs, *pair) for pair in zip(runs.main, answers, strict=True)]
    for name, by_request in comparisons.items():
        found = Difference(*map(torch.cat, zip(*by_request, strict=True)))
        worst = quantiles.excess_of_requests([request.errors for request in by_request], noisier)
        cause = "the same tokens get other logprobs; `check --level blocks` may name the block"
        shortfall = quantiles.excess(_largest_shortfall(runs.variants.get(name, runs.main)), noisier)
        if shortfall > max(worst, 1):
            worst, cause = shortfall, "a token was chosen that the engine's own logprobs do not rank first"
        if counts := runs.dead_switches.get(name):
            worst, cause = torch.inf, f"the switch took no effect, so this proves nothing: there were {counts}"
        findings.append(_finding(name, found, noisier, worst, cause))
    return findings


def _largest_shortfall(answers: list[Answer]) -> Tensor:
    """How far a chosen token's logprob lies below the best one. Greedy sampling leaves no gap, with drafts too."""
    logprobs = Scores.joined(answer.generated for answer in answers).logprobs
    return (logprobs[:, 1] - logprobs[:, 0]).amax(dim=0, keepdim=True)


def _between(runs: Runs, one: Answer, other: Answer) -> Difference:
    """Step against step, until the two pick different tokens. From there on, each against its own prefill."""
    differ = (i for i, (a, b) in enumerate(zip(one.new_tokens, other.new_tokens, strict=True)) if a != b)
    parted = next(differ, len(one.new_tokens)) + 1
    in_step = one.generated[1:parted], other.generated[1:parted]
    sides = zip(in_step, runs.against_prefill(one, parted), runs.against_prefill(other, parted), strict=True)
    return difference(*map(Scores.joined, sides))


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
