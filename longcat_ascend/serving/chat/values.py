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

_STEPS_PER_ARGUMENT = 2_000  # whatever the arguments before it have cost


def typed_arguments(call: Call, parameters: dict[str, Any] | None, strict: bool) -> dict[str, Any]:
    root = SchemaDocument(parameters or {}, lenient=True).root  # only a grammar refuses a schema
    shapes = _shapes_of(call, root, strict)
    return {key: _typed(key, text, root, shapes, strict) for key, text in call.arguments.items()}


def _shapes_of(call: Call, root: Schema, strict: bool) -> list[Schema]:
    """The branches of the schema that the call may belong to. A grammar is slow to build, so it comes last."""
    shapes = [root]
    with root.document.own_budget(), contextlib.suppress(SchemaError):
        shapes = list(root.shapes())
        if strict:
            shapes = [shape for shape in shapes if call.arguments.keys() >= set(shape.required())] or shapes
        for key, text in call.arguments.items():
            if len(shapes) > 1:
                shapes = _with_tag(shapes, key, text)
    if strict and len(shapes) > 1:
        written = call.text.partition("\n")[2].removesuffix(CALL_END)
        return next(([shape] for shape in shapes if _matches(shape, Form.ARGUMENTS, written)), shapes)
    return shapes


def _with_tag(shapes: list[Schema], key: str, text: str) -> list[Schema]:
    """Leaves out the shapes that forbid the key, or list other values for it."""
    readings = {json.dumps(value, ensure_ascii=False) for value in (text, _decode(text))}
    listed = ((shape, shape.property(key).literals()) for shape in shapes)
    kept = [shape for shape, literals in listed if literals is None or any(each in literals for each in readings)]
    return kept if any(shape.lists(key) for shape in kept) else shapes


def _choices(key: str, root: Schema, shapes: list[Schema]) -> tuple[list[Schema], dict[Schema, set[str]]]:
    """An argument's schemas, and the types of each of their shapes."""
    root.document.top_up(_STEPS_PER_ARGUMENT)
    with contextlib.suppress(SchemaError):
        owners = [shape for shape in shapes if shape.lists(key)] or shapes
        schemas = list(dict.fromkeys(shape.property(key) for shape in owners))
        return schemas, {choice: choice.types() for schema in schemas for choice in schema.shapes()}
    root.document.top_up(_STEPS_PER_ARGUMENT)
    with contextlib.suppress(SchemaError):  # its unions multiply out too far, but what stands beside them holds
        unsplit = (shapes[0] if len(shapes) == 1 else root).property(key)
        return [], {unsplit: unsplit.types()}
    return [], {}


def _typed(key: str, text: str, root: Schema, shapes: list[Schema], strict: bool) -> Any:
    schemas, choices = _choices(key, root, shapes)
    types, quoted = set().union(*choices.values()) or set(TYPES), json.dumps(text, ensure_ascii=False)
    is_listed = any(quoted in (choice.literals() or {}) for choice, kinds in choices.items() if "string" in kinds)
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
        with schema.document.own_budget():
            return accepts(Grammar.from_ebnf(write_grammar(schema, form)), text)
    except SchemaError:
        return False
