"""Gives each argument of a call its schema's type. The model writes strings bare and the rest as JSON."""

import contextlib
import json
from typing import Any

from vllm.tool_parsers.utils import safe_literal_eval
from xgrammar import Grammar

from longcat_ascend.serving.chat.calls import Call
from longcat_ascend.serving.chat.markers import CALL_END
from longcat_ascend.serving.chat.schemas.document import TYPES, Schema, SchemaDocument, SchemaError, type_of
from longcat_ascend.serving.chat.schemas.ebnf import accepts
from longcat_ascend.serving.chat.schemas.rules import Form, write_grammar


def typed_arguments(call: Call, parameters: dict[str, Any] | None, strict: bool) -> dict[str, Any]:
    try:
        shapes = list(SchemaDocument(parameters or {}).root.shapes())
    except SchemaError:  # only a strict tool is refused for its schema
        shapes = []
    if strict and len(shapes) > 1:
        written = call.text.partition("\n")[2].removesuffix(CALL_END)
        shapes = next(([shape] for shape in shapes if _matches(shape, Form.ARGUMENTS, written)), shapes)
    return {key: _typed(key, text, shapes, strict) for key, text in call.arguments.items()}


def _typed(key: str, text: str, shapes: list[Schema], strict: bool) -> Any:
    try:
        schemas = [shape.property(key) for shape in [shape for shape in shapes if key in shape.listed_keys()] or shapes]
        choices = [choice for schema in schemas for choice in schema.shapes()]
        types = {kind for choice in choices for kind in choice.types()} or set(TYPES)
        is_listed = any(text in (choice.literals() or {}).values() for choice in choices if "string" in choice.types())
    except SchemaError:
        schemas, types, is_listed = [], set(TYPES), False
    if types == {"string"} or is_listed:
        return text
    value = _decode(text)
    if isinstance(value, float) and value.is_integer() and abs(value) < 2**53 and "number" not in types:
        value = int(value)
    if type_of(value) not in types or (isinstance(value, str) and types != set(TYPES)):
        return text
    if strict and "string" in types and schemas and not any(_matches(schema, Form.JSON, text) for schema in schemas):
        return text  # the grammar let it through as a string
    return value


def _decode(text: str) -> Any:
    """JSON, else a Python literal, else the text itself."""
    for parse in (json.loads, safe_literal_eval):
        with contextlib.suppress(ValueError, SyntaxError, TypeError, OverflowError, RecursionError, MemoryError):
            value = parse(text.strip())
            if not isinstance(value, tuple) or text.lstrip().startswith("("):  # to Python, 1,000 is a pair
                # Going through JSON rules out sets, complex numbers, NaN and lone surrogates.
                return json.loads(json.dumps(value, allow_nan=False, ensure_ascii=False).encode())
    return text


def _matches(schema: Schema, form: Form, text: str) -> bool:
    try:
        return accepts(Grammar.from_ebnf(write_grammar(schema, form)), text)
    except SchemaError:
        return False
