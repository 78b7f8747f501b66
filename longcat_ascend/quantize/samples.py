"""The tokens that `quantize` calibrates on, and the other tokens on which it measures the damage."""

import random
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import read_tokenizer
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.errors import UserError

MOST_TOKENS, _MOST_BYTES = 16_384, 4 << 20  # of the user's text
_BUILT_IN_TOKENS, _FEWEST_TOKENS = 4096, 256
_PROMPT_TOKENS = 512


class Sample(NamedTuple):
    origin: str
    prompts: list[list[int]]

    @property
    def size(self) -> int:
        return sum(map(len, self.prompts))


def calibration_sample(checkpoint: Checkpoint, text_file: Path | None = None) -> Sample:
    config, tokenizer = checkpoint.config, read_tokenizer(checkpoint.folder)
    if not text_file:
        sample = _built_in(config, tokenizer, "calibration")
    elif tokenizer:
        sample = Sample(text_file.name, _prompts(config, [_read_tokens(text_file, tokenizer)], MOST_TOKENS))
    else:
        raise UserError(f"{checkpoint.folder} has no tokenizer.json to read {text_file} with. Add it, or give no text.")
    # The largest activations that are reported for this model came from one token, repeated.
    repeated = [sample.prompts[0][-1]] * min(sample.size // 8, _PROMPT_TOKENS)
    return Sample(sample.origin, [*sample.prompts, [*repeated, config.eos_token_id]])


def held_out_sample(checkpoint: Checkpoint) -> Sample:
    return _built_in(checkpoint.config, read_tokenizer(checkpoint.folder), "held_out")


def _built_in(config: LongcatConfig, tokenizer: Tokenizer | None, name: str) -> Sample:
    count = min(max(config.vocab_size, _FEWEST_TOKENS), _BUILT_IN_TOKENS)  # a test model needs only a few
    if tokenizer:
        texts = (Path(__file__).with_name("texts") / f"{name}.txt").read_text("utf-8").split("\n---\n")
        return Sample("built-in text", _prompts(config, [tokenizer.encode(text).ids for text in texts], count))
    pool = range(max(config.vocab_size, count))  # each token once, as far as the count allows
    tokens = [token % config.vocab_size for token in random.Random(name).sample(pool, count)]
    return Sample("seeded tokens", _prompts(config, [tokens], count))


def _prompts(config: LongcatConfig, documents: list[list[int]], count: int) -> list[list[int]]:
    """At most `count` tokens, in pieces from all through the documents."""
    if max(map(max, documents)) >= config.vocab_size:
        raise UserError("tokenizer.json has more tokens than config.json's vocab_size. Use the model's own tokenizer.")
    length = min(_PROMPT_TOKENS, config.max_position_embeddings, count // max(len(documents), 2))
    pieces = [tokens[start : start + length] for tokens in documents for start in range(0, len(tokens), length)]
    if sum(map(len, pieces)) <= count:
        return pieces
    kept = count // length
    return [pieces[number * len(pieces) // kept] for number in range(kept)]


def _read_tokens(path: Path, tokenizer: Tokenizer) -> list[int]:
    if path.stat().st_size > _MOST_BYTES:
        raise UserError(f"{path} is over {_MOST_BYTES >> 20} MiB. Give a part: only {MOST_TOKENS:,} tokens are used.")
    try:
        text = path.read_text("utf-8-sig").strip()
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    tokens: list[int] = tokenizer.encode(text).ids
    if len(tokens) < _FEWEST_TOKENS:
        raise UserError(f"{path} has {len(tokens)} tokens, too few to calibrate on. Give at least {_FEWEST_TOKENS}.")
    return tokens
