"""The toy's byte-level BPE tokenizer and its chat template."""

import copy
import functools
import json
import re
import shutil
from pathlib import Path

import jinja2
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, trainers

from longcat_ascend.checkpoint.files import write_json
from longcat_ascend.toy.conversations import REPERTOIRE, Conversation

EOS = "</longcat_s>"
_PAD, _BOS = "<longcat_pad>", "<longcat_s>"
_ROLES = ("system", "user", "assistant", "observation")
_TAGS = ("think", "tool_declare", "tool_call", "arg_key", "arg_value", "tool_response")
# Ids count from 0, so EOS is 2. All are special tokens: the harder case for a parser, since decoding drops them.
MARKERS = (
    *(_PAD, _BOS, EOS),
    *(f"<longcat_{role}>" for role in _ROLES),
    *(f"<{slash}longcat_{tag}>" for tag in _TAGS for slash in ("", "/")),
)
_TEMPLATE = Path(__file__).with_name("chat_template.jinja")


def render_prompt(conversation: Conversation) -> str:
    """What vLLM makes of the conversation."""
    messages = copy.deepcopy(conversation.messages)
    for call in (call["function"] for message in messages for call in message.get("tool_calls", ())):
        call["arguments"] = json.loads(call["arguments"])
    environment = jinja2.Environment(trim_blocks=True, lstrip_blocks=True)
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(_TEMPLATE.read_text(encoding="utf-8")).render(
        messages=messages,
        tools=conversation.tools,
        add_generation_prompt=True,
        **conversation.chat_template_kwargs,
    )


def write_tokenizer(folder: Path, vocab_size: int) -> Tokenizer:
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=vocab_size,
        special_tokens=list(MARKERS),
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    # Most merges go to the answers: the fewer their tokens, the wider the margins that the head can give them.
    texts = [text for c in REPERTOIRE for text in (render_prompt(c), *[c.answer] * 24)]
    tokenizer.train_from_iterator((piece for text in texts for piece in re.split("|".join(MARKERS), text)), trainer)

    tokenizer.save(str(folder / "tokenizer.json"))
    settings = {"tokenizer_class": "PreTrainedTokenizerFast", "pad_token": _PAD, "bos_token": _BOS, "eos_token": EOS}
    write_json(folder / "tokenizer_config.json", settings | {"clean_up_tokenization_spaces": False})
    shutil.copyfile(_TEMPLATE, folder / _TEMPLATE.name)
    return tokenizer
