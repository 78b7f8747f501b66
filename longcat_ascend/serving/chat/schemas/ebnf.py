"""Small pieces of xgrammar's EBNF."""

import json
from collections.abc import Iterable

import xgrammar

from longcat_ascend.serving.chat.schemas.document import SchemaError


def literal(text: str) -> str:
    if any("\ud800" <= character <= "\udfff" for character in text):
        raise SchemaError("it holds half of a surrogate pair")
    return json.dumps(text, ensure_ascii=False)


def either(choices: Iterable[str | None]) -> str | None:
    """Here and in the grammar's other parts, None is a rule that no text can match."""
    possible = list(dict.fromkeys(choice for choice in choices if choice is not None))
    return f"({' | '.join(possible)})" if possible else None


def repeat(rule: str, least: int, most: int | None) -> str:
    return f"({rule}){{{least},{'' if most is None else most}}}"


def code_point(number: int) -> str:
    """As it is written in a character class."""
    return f"\\u{number:04x}" if number <= 0xFFFF else f"\\U{number:08x}"


def accepts(grammar: xgrammar.Grammar, text: str) -> bool:
    compiler = xgrammar.GrammarCompiler(xgrammar.TokenizerInfo([]), max_threads=1, cache_enabled=False)
    matcher = xgrammar.GrammarMatcher(compiler.compile_grammar(grammar), terminate_without_stop_token=True)
    return matcher.accept_string(text) and matcher.is_terminated()
