"""Fits an output head, so that a random model recites given answers from its main output and its draft steps."""

import torch
from torch import Tensor

from longcat_ascend.reference import Reference

Example = tuple[list[int], list[int]]  # the token ids of a prompt, and of its answer with the EOS

_LOGIT = 20.0  # so far above the other tokens' 0 that even sampling at temperature 1 almost never strays
_RIDGE = 2.0  # keeps the head small, so that it does not magnify rounding


def answer_states(model: Reference, examples: list[Example]) -> tuple[Tensor, Tensor]:
    """Every hidden state from which a server predicts or drafts a token of an answer, and that token."""
    sequences = [prompt + answer for prompt, answer in examples]
    main = model.hidden_states(sequences)
    drafts = model.draft_hidden_states([*tokens, 0] for tokens in sequences)  # the filler lets step 0 reach the EOS
    states, targets = [], []
    for (prompt, answer), outputs, steps in zip(examples, main, drafts, strict=True):
        for ahead, hidden in enumerate([outputs, *steps]):
            states.append(hidden[len(prompt) - 1 :][: len(answer) - ahead])
            targets += answer[ahead:]
    return torch.cat(states), torch.tensor(targets)


def margins(logits: Tensor, targets: Tensor) -> Tensor:
    """By how much each row's target beats the best other token."""
    return logits.gather(1, targets[:, None])[:, 0] - logits.scatter(1, targets[:, None], -torch.inf).amax(dim=1)


def fit_head(model: Reference, examples: list[Example]) -> Tensor:
    """Least squares: there are fewer states than dimensions, so each can get its own token's logit and no other."""
    states, targets = answer_states(model, examples)
    wanted = _LOGIT * torch.nn.functional.one_hot(targets, model.config.vocab_size).double()
    gram = states.double() @ states.double().T + _RIDGE * torch.eye(len(states))
    head = torch.linalg.solve(gram, wanted).T.float() @ states
    if margins(states @ head.T, targets).min() < _LOGIT / 2:
        raise RuntimeError("The toy's head cannot hold its conversations. Shorten their answers.")
    return head
