"""What the check feeds the model: built-in prompts that cross every boundary, then the user's own."""

import json
import random
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from tokenizers import Tokenizer

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.errors import UserError

ENGLISH, CHINESE, QUESTION = "English", "Chinese", "question"
QUESTION_TEXT = "Question: What is the capital of France?\nAnswer:"
MOST_PROMPTS, MOST_TOKENS, _MOST_BYTES = 32, 8192, 1 << 20
_RUN = 16  # tokens of text that the long prompt keeps together
_FORMS = 'A prompt must be a JSON string, a list of token ids, or an object with "prompt", "text" or "prompt_token_ids"'


@dataclass(frozen=True)
class Prompt:
    name: str
    tokens: list[int]
    text: str = ""


def built_in(config: LongcatConfig, tokenizer: Tokenizer | None) -> list[Prompt]:
    """The long one holds an EOS and passes the sinks, the window and index_topk. A short one decodes past the sinks."""
    draw = random.Random(0)
    if tokenizer:
        folder = Path(__file__).with_name("texts")
        texts = {name: (folder / f"{name.lower()}.txt").read_text("utf-8").strip() for name in (ENGLISH, CHINESE)}
        texts[QUESTION] = QUESTION_TEXT
        prompts = [Prompt(name, tokenizer.encode(text).ids, text) for name, text in texts.items()]
        pool = [token for prompt in prompts for token in prompt.tokens]
    else:
        pool = draw.choices(range(config.vocab_size), k=4096)
        prompts = [Prompt("short", pool[:11]), Prompt("ending in EOS", [*pool[11:40], config.eos_token_id])]
    length = config.index_topk + max(config.index_topk // 8, 64)
    tokens: list[int] = []
    while len(tokens) < length:
        start = draw.randrange(len(pool))
        tokens += pool[start : start + _RUN]
    tokens[length // 3] = config.eos_token_id
    return _checked([Prompt("long", tokens[:length]), *prompts], config)


def read_file(path: Path, config: LongcatConfig, tokenizer: Tokenizer | None) -> list[Prompt]:
    """JSON Lines or a JSON array if the name ends in .jsonl, .ndjson or .json, else text with one prompt a line."""
    with path.open("rb") as file:
        content = file.read(_MOST_BYTES + 1)
    if len(content) > _MOST_BYTES:
        raise UserError(f"{path} is over 1 MiB. Keep to {MOST_PROMPTS} prompts of {MOST_TOKENS:,} tokens in all.")
    try:
        text = content.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise UserError(f"{path} is not UTF-8 ({error}). Save it as UTF-8.") from error
    if "\0" in text:
        raise UserError(f"{path} holds NUL bytes, as UTF-16 does. Save it as UTF-8.")
    entries = _entries(path, text.replace("\r\n", "\n").replace("\r", "\n"))
    if not 1 <= len(entries) <= MOST_PROMPTS:
        raise UserError(f"{path} has {len(entries):,} entries. Give 1 to {MOST_PROMPTS} prompts, one on each line.")
    prompts = [_prompt(f"{path.name}, {place}", value, tokenizer) for place, value in entries.items()]
    if (total := sum(len(prompt.tokens) for prompt in prompts)) > MOST_TOKENS:
        raise UserError(f"{path} holds {total:,} tokens. Keep to {MOST_TOKENS:,} in all.")
    return _checked(prompts, config)


def _entries(path: Path, text: str) -> dict[str, Any]:
    lines = {f"line {number}": line.strip() for number, line in enumerate(text.split("\n"), 1) if line.strip()}
    if path.suffix.lower() not in (".jsonl", ".ndjson", ".json"):
        return lines
    entries, decoder, rest = dict[str, Any](), json.JSONDecoder(), text.lstrip()
    while rest and len(entries) <= MOST_PROMPTS:  # JSON values one after another, on any number of lines
        line = text.count("\n", 0, len(text) - len(rest)) + 1
        try:
            value, end = decoder.raw_decode(text, len(text) - len(rest))
        except (ValueError, RecursionError) as error:
            raise UserError(f"{path.name}, line {line} is not valid JSON ({error}). {_FORMS}.") from error
        is_array = isinstance(value, list) and any(isinstance(item, (str, list, dict)) for item in value)
        for item in value if is_array else [value]:
            entries[f"prompt {len(entries) + 1}" if is_array or f"line {line}" in entries else f"line {line}"] = item
        rest = text[end:].lstrip()
    return entries


def _prompt(name: str, value: Any, tokenizer: Tokenizer | None) -> Prompt:
    if isinstance(value, dict):
        value = next((value[key] for key in ("prompt_token_ids", "prompt", "text") if value.get(key)), None)
    if isinstance(value, list) and all(type(token) is int for token in value):
        return Prompt(name, value)
    if not isinstance(value, str):
        raise UserError(f"{name} holds no prompt. {_FORMS}.")
    if tokenizer is None:
        raise UserError(f"{name} is text, but the checkpoint has no tokenizer.json. Give token ids in a .jsonl file.")
    try:
        return Prompt(name, tokenizer.encode(value).ids, value)
    except TypeError as error:
        raise UserError(f"{name} holds half of a Unicode surrogate pair. Remove that escape.") from error


def _checked(prompts: list[Prompt], config: LongcatConfig) -> list[Prompt]:
    for prompt in prompts:
        if not prompt.tokens:
            raise UserError(f"The prompt at {prompt.name} is empty. Give it a token, or remove it.")
        if not 0 <= min(prompt.tokens) <= max(prompt.tokens) < config.vocab_size:
            raise UserError(
                f"The prompt at {prompt.name} has a token outside 0..{config.vocab_size - 1}. "
                "Use this checkpoint's own tokenizer."
            )
    return prompts
