"""Compares the server's replies with the CPU reference."""

from dataclasses import dataclass
from pathlib import Path

import torch

from longcat_ascend import reference
from longcat_ascend.demo.client import ChatReply

# The server computes in bfloat16, so it may stray from float32 this many times as far as the reference does in it.
TOLERANCE = 2


@dataclass(frozen=True)
class Agreement:
    tokens: int
    same_tokens: int
    error: float  # mean logprob distance of the server from the float32 reference
    noise: float  # the same, of the bfloat16 reference

    @property
    def holds(self) -> bool:
        return self.same_tokens == self.tokens and self.error <= TOLERANCE * self.noise


def compare(checkpoint: Path, replies: list[ChatReply]) -> Agreement:
    """Feeds the reference the server's own tokens, so that every position is compared on the same history."""

    def logprobs(dtype: torch.dtype) -> torch.Tensor:
        logits = reference.load(checkpoint, dtype).batch_logits(reply.prompt + reply.tokens for reply in replies)
        rows = [all_rows[len(reply.prompt) - 1 : -1] for reply, all_rows in zip(replies, logits, strict=True)]
        return torch.cat(rows).float().log_softmax(-1)

    exact, rounded = logprobs(torch.float32), logprobs(torch.bfloat16)
    tokens = torch.tensor([token for reply in replies for token in reply.tokens])
    steps = [step for reply in replies for step in reply.logprobs]
    likeliest, served = torch.tensor([[*step] for step in steps]), torch.tensor([[*step.values()] for step in steps])
    return Agreement(
        tokens=len(tokens),
        same_tokens=int((exact.argmax(-1) == tokens).sum()),
        error=float((served - exact.gather(1, likeliest)).abs().mean()),
        noise=float((rounded - exact).gather(1, likeliest).abs().mean()),
    )
