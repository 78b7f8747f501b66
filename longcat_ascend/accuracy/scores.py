"""Logprobs as an engine or a server reports them: a few for each position, never the whole vocabulary."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from longcat_ascend.comparison.measure import or_infinite

TOP = 16  # within vLLM's default --max-logprobs
_ROWS_AT_ONCE = 512


@dataclass(frozen=True)
class Scores:
    """[positions, 1 + TOP]: the token that came next, then the likeliest ones, best first."""

    tokens: Tensor
    logprobs: Tensor

    @classmethod
    def reported(cls, rows: Sequence[Mapping[int, float]], next_tokens: Sequence[int]) -> "Scores":
        tokens = [
            [token, *sorted(row, key=row.__getitem__, reverse=True)[:TOP]]
            for row, token in zip(rows, next_tokens, strict=True)
        ]
        # NaN logits can make a server name fewer tokens than were asked for.
        tokens = [ids + ids[-1:] * (1 + TOP - len(ids)) for ids in tokens]
        logprobs = [[row.get(token, torch.nan) for token in ids] for row, ids in zip(rows, tokens, strict=True)]
        return cls(torch.tensor(tokens, dtype=torch.int64).view(-1, 1 + TOP), torch.tensor(logprobs).view(-1, 1 + TOP))

    @classmethod
    def computed(cls, lm_head: Callable[[Tensor], Tensor], normed: Tensor, next_tokens: Tensor) -> "Scores":
        parts = []
        for rows, following in zip(normed.split(_ROWS_AT_ONCE), next_tokens.split(_ROWS_AT_ONCE), strict=True):
            logprobs = lm_head(rows).log_softmax(dim=-1)
            tokens = torch.cat([following[:, None], logprobs.topk(TOP).indices], dim=1)
            parts.append(cls(tokens, logprobs.gather(1, tokens)))
        return cls.joined(parts)

    @classmethod
    def joined(cls, parts: Iterable["Scores"]) -> "Scores":
        tokens, logprobs = zip(*((part.tokens, part.logprobs) for part in parts), strict=True)
        return cls(torch.cat(tokens), torch.cat(logprobs))

    def __getitem__(self, rows: slice | Tensor) -> "Scores":
        return Scores(self.tokens[rows], self.logprobs[rows])


@dataclass(frozen=True)
class Answer:
    prompt: list[int]
    new_tokens: list[int]
    prefilled: Scores  # of the prompt's tokens but the first; empty unless asked for
    generated: Scores  # of the new tokens. The first row still comes from the prefill.

    @property
    def tokens(self) -> list[int]:
        return self.prompt + self.new_tokens


class Difference(NamedTuple):
    """For each position, over the tokens that both sides report."""

    errors: Tensor  # the mean absolute difference of the logprobs
    same_top: Tensor
    kl: Tensor  # with all other tokens as one, so a lower bound


def difference(found: Scores, expected: Scores) -> Difference:
    matches = expected.tokens[:, :, None] == found.tokens[:, None, :]
    shared = matches.any(dim=2)
    shared[:, 0] &= (expected.tokens[:, 1:] != expected.tokens[:, :1]).all(dim=1)  # else it would count twice
    ours, theirs = found.logprobs.gather(1, matches.int().argmax(dim=2)).double(), expected.logprobs.double()
    errors = torch.where(shared, (ours - theirs).abs(), 0).sum(dim=1) / shared.sum(dim=1)
    p, q = (_with_the_rest(torch.where(shared, side.exp(), 0)) for side in (theirs, ours))
    kl = (torch.xlogy(p, p) - torch.xlogy(p, q)).sum(dim=1).clamp(min=0)
    return Difference(or_infinite(errors.float()), found.tokens[:, 1] == expected.tokens[:, 1], or_infinite(kl.float()))


def _with_the_rest(probabilities: Tensor) -> Tensor:
    return torch.cat([probabilities, (1 - probabilities.sum(dim=1, keepdim=True)).clamp(min=1e-7)], dim=1)
