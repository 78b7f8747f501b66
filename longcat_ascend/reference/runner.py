"""Runs the reference model on prompts, layer by layer, so that any number of them share one pass over the weights."""

import operator
from collections.abc import Iterable, Sequence
from pathlib import Path

import torch
from torch import Tensor
from tqdm import tqdm

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.errors import UserError
from longcat_ascend.reference.batch import Cache, PackedBatch, pack
from longcat_ascend.reference.model import Model
from longcat_ascend.reference.weights import Weights

Prompt = Sequence[int] | Tensor


def load(
    source: str | Path, dtype: torch.dtype = torch.float32, *, stream: bool | None = None, revision: str | None = None
) -> "Reference":
    """From a folder or a hub name. Unless `stream` says otherwise, only large checkpoints are streamed from disk."""
    if dtype not in (torch.float32, torch.bfloat16):
        raise UserError(f"The reference does not run in {dtype!r}. Use torch.float32 or torch.bfloat16.")
    return Reference(Weights(Checkpoint.open(source, revision), dtype, stream))


class Reference(Model):
    def logits(self, token_ids: Prompt) -> Tensor:
        """[len, vocab]"""
        return self.batch_logits([token_ids])[0]

    def generate(self, token_ids: Prompt, count: int, stop_at_eos: bool = False) -> list[int]:
        """The next `count` greedy tokens; if `stop_at_eos`, only up to and including the first EOS."""
        return self.batch_generate([token_ids], count, stop_at_eos)[0]

    def draft_logits(self, token_ids: Prompt) -> Tensor:
        """Teacher-forced, [3, len - 3, vocab]: step s, row r predicts token r + s + 2."""
        return self.lm_head(self.draft_hidden_states([token_ids])[0])

    def batch_logits(self, prompts: Iterable[Prompt]) -> list[Tensor]:
        hidden = self.hidden_states(prompts)
        return list(self.lm_head(torch.cat(hidden)).split([len(rows) for rows in hidden]))

    def batch_generate(self, prompts: Iterable[Prompt], count: int, stop_at_eos: bool = False) -> list[list[int]]:
        if not isinstance(count, int) or count < 0:
            raise UserError(f"Cannot generate {count!r} tokens. Give a whole number, 0 or more.")
        pending = dict(enumerate(self._checked(prompts, spare=count)))
        caches = [Cache(len(prompt) + count) for prompt in pending.values()]
        answers: list[list[int]] = [[] for _ in pending]
        for _ in range(count):
            hidden = self._advance([caches[i] for i in pending], list(pending.values()))
            chosen = self.lm_head(torch.stack([rows[-1] for rows in hidden])).argmax(dim=-1, keepdim=True)
            for i, token in zip(list(pending), chosen, strict=True):
                answers[i].append(int(token))
                pending[i] = token
                if stop_at_eos and token == self.config.eos_token_id:
                    del pending[i]
            if not pending:
                break
        return answers

    def hidden_states(self, prompts: Iterable[Prompt]) -> list[Tensor]:
        """What `lm_head` takes: [len, hidden] for each prompt."""
        tokens = self._checked(prompts)
        return self._advance([Cache(len(prompt)) for prompt in tokens], tokens)

    def draft_hidden_states(self, prompts: Iterable[Prompt], main: list[Tensor] | None = None) -> list[Tensor]:
        """What `lm_head` takes from the draft steps: [3, len - 3, hidden] for each prompt.

        `main` is `hidden_states(prompts)`, if that is at hand.
        """
        tokens, steps = self._checked(prompts), self.config.mtp_steps
        lengths = [len(prompt) - steps for prompt in tokens]
        if min(lengths) < 1:
            raise UserError(f"Drafting {steps} steps needs at least {steps + 1} tokens. Give a longer prompt.")
        main = main or self.hidden_states(prompt[:-steps] for prompt in tokens)
        outputs = [torch.cat([rows[:length] for rows, length in zip(main, lengths, strict=True)])]
        inputs = list(map(self.draft_input, tokens))
        selections: dict[int, Tensor] = {}
        for step in range(steps):
            batches = pack([Cache(length) for length in lengths], lengths)
            shifted = torch.cat([prompt[step + 1 :][:length] for prompt, length in zip(inputs, lengths, strict=True)])
            hidden = _split(outputs[-1], batches)
            for i, token_ids in enumerate(_split(shifted, batches)):
                hidden[i], selections[i] = self.mtp(token_ids, hidden[i], selections.get(i), batches[i])
            outputs.append(torch.cat(hidden))
        return list(torch.stack(outputs[1:]).split(lengths, dim=1))

    def draft_input(self, token_ids: Tensor) -> Tensor:
        """What `mtp.embed` is given for each token of a prompt."""
        return token_ids

    def _advance(self, caches: list[Cache], tokens: list[Tensor]) -> list[Tensor]:
        """Feed each sequence its next tokens, and return their normed outputs."""
        counts = [len(new) for new in tokens]
        batches = pack(caches, counts)
        hidden = list(map(self.embedding, _split(torch.cat(tokens), batches), batches))
        layers = tqdm(self.layers, desc="reference", unit="layer", leave=False) if self.weights.stream else self.layers
        for layer in layers:
            hidden = list(map(layer, hidden, batches))
        return list(self.norm(torch.cat(hidden)).split(counts))

    def _checked(self, prompts: Iterable[Prompt], spare: int = 0) -> list[Tensor]:
        tokens = [self._checked_prompt(prompt, spare) for prompt in prompts]
        if not tokens:
            raise UserError("The list of prompts is empty. Give at least one.")
        return tokens

    def _checked_prompt(self, prompt: Prompt, spare: int) -> Tensor:
        vocab_size, longest = self.config.vocab_size, self.config.max_position_embeddings
        try:
            ids = [operator.index(token) for token in prompt]
        except TypeError as error:
            raise UserError(f"A prompt must be a flat list of token ids ({error}). Tokenize text first.") from error
        if not ids:
            raise UserError("The prompt is empty. Give at least one token id.")
        if len(ids) + spare > longest:
            raise UserError(
                f"{len(ids) + spare:,} tokens are more than max_position_embeddings. Use {longest:,} or fewer."
            )
        for position, token in enumerate(ids):
            if not 0 <= token < vocab_size:
                raise UserError(
                    f"Token id {token} at position {position} is outside 0..{vocab_size - 1}. "
                    "Use this checkpoint's own tokenizer."
                )
        return torch.tensor(ids)


def _split(rows: Tensor, batches: list[PackedBatch]) -> list[Tensor]:
    return list(rows.split([batch.size for batch in batches]))
