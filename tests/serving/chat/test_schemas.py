"""Strict tools, judged by a JSON Schema validator."""

import datetime
import enum
import json
import random
import socket
import uuid
from typing import Annotated, Any, Literal

import pytest
import xgrammar
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from jsonschema import Draft202012Validator, FormatChecker
from jsonschema.validators import validator_for
from pydantic import BaseModel, ConfigDict, Field

from longcat_ascend.serving.chat import values
from longcat_ascend.serving.chat.calls import CallReader
from longcat_ascend.serving.chat.markers import CALL, CALL_END, KEY, VALUE_END
from longcat_ascend.serving.chat.schemas.document import SchemaDocument, SchemaError
from longcat_ascend.serving.chat.schemas.ebnf import accepts
from longcat_ascend.serving.chat.schemas.rules import Form, write_grammar
from longcat_ascend.serving.chat.values import typed_arguments
from tests.serving.chat.syntax import written

seeded = settings(derandomize=True, deadline=None, database=None)


class Unit(enum.Enum):
    ONE = "1"
    METRE = "m"


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    lives: Annotated[int, Field(gt=0, le=9)] = 9


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"


class Tree(BaseModel):
    label: Annotated[str, Field(min_length=2, max_length=8)]
    children: list["Tree"] = []


class Order(BaseModel):
    model_config = ConfigDict(extra="allow")
    pet: Annotated[Cat | Dog, Field(discriminator="kind")]
    unit: Unit | None = None
    size: Annotated[int, Field(ge=10)] | str = ""
    share: Annotated[float, Field(gt=0, lt=1)] = 0.5
    code: Annotated[str, Field(pattern=r"^[A-Z]{2}-\d+$")] = "AB-1"
    pair: tuple[int, str] = (1, "")
    stock: dict[Unit, list[Any]] = {}
    day: datetime.date | None = None
    ids: Annotated[list[uuid.UUID], Field(max_length=2)] = []


def closed(**properties):
    return {"type": "object", "properties": properties, "required": list(properties), "additionalProperties": False}


SAFE_INTEGER = {"type": "integer", "minimum": -(2**53) + 1, "maximum": 2**53 - 1}
ZOD_3 = {"$schema": "http://json-schema.org/draft-07/schema#"} | closed(
    home={"type": "string", "minLength": 1},
    work={"$ref": "#/properties/home"},
    note={"anyOf": [{"not": {}}, {"type": ["string", "null"]}]},
    both={"allOf": [{"type": "object", "properties": {"a": SAFE_INTEGER}}, {"required": ["a"]}]},
    point={"type": "array", "items": [{"type": "number"}, {"type": "boolean"}], "minItems": 2, "maxItems": 2},
    more={"type": "array", "items": {"$ref": "#"}},
)
ZOD_4 = {"$schema": "https://json-schema.org/draft/2020-12/schema"} | closed(
    scores={"type": "object", "propertyNames": {"type": "string"}, "additionalProperties": SAFE_INTEGER},
    path={"type": "string", "pattern": r"^/.*\.py$|s"},
    paths={"type": "array", "items": {"$ref": "#/properties/path"}},
    mixed={"enum": ["1", 2, None]},
)
ZOD_3_VALUE = {"home": "<b>", "work": "7", "note": None, "both": {"a": -3}, "point": [1.5, True], "more": []}
CHAIN = {"a": {"$ref": "#/$defs/b"}, "b": {"$ref": "#/$defs/c"}, "c": {"anyOf": [{"type": "integer"}, {"const": "x"}]}}
EXAMPLES = {
    "pydantic": (
        Order.model_json_schema(),
        {
            "pet": {"kind": "cat", "lives": 3},
            "unit": "1",
            "size": "5",
            "share": 0.25,
            "code": "XY-12",
            "pair": [1, 'a "b"\n😀'],
            "stock": {"m": [{}, 1]},
            "day": "2024-02-29",
            "ids": [str(uuid.UUID(int=7))],
            "pets": [1],
        },
    ),
    "pydantic, with a root $ref": (Tree.model_json_schema(), {"label": "123", "children": [{"label": "a\nb"}]}),
    "zod 3": (ZOD_3, ZOD_3_VALUE | {"more": [ZOD_3_VALUE]}),
    "zod 4": (ZOD_4, {"scores": {"北": 1}, "path": "my notes!", "paths": ['/"a".py'], "mixed": "1"}),
    "a chain of $ref": (closed(x={"$ref": "#/$defs/a"}) | {"$defs": CHAIN}, {"x": 4}),
    "an anchor": (closed(x={"$ref": "#n"}) | {"$defs": {"n": {"$anchor": "n", "type": "string"}}}, {"x": "4"}),
    "a root allOf": ({"allOf": [{"properties": {"x": {"type": "string"}}}, {"required": ["x"]}]}, {"x": "4"}),
    "a root anyOf": (
        {
            "anyOf": [
                closed(op={"const": "add"}, x={"type": "integer"}),
                closed(op={"const": "say"}, x={"type": "string"}),
            ]
        },
        {"op": "say", "x": "4"},
    ),
}
PIECES = [
    *map(chr, range(32, 127)),
    "\n",
    "\t",
    "北",
    "\u3000",
    "😀",
    "null",
    "true",
    "12",
    ".py",
    VALUE_END,
    f"{VALUE_END}\n",
    KEY,
]
VOCABULARY = xgrammar.TokenizerInfo([*PIECES, "<end>"], stop_token_ids=[len(PIECES)])


def grammar_of(schema):
    return write_grammar(SchemaDocument(schema).root, Form.ARGUMENTS)


def arguments_text(value):
    texts = {
        key: item if isinstance(item, str) else json.dumps(item, ensure_ascii=False) for key, item in value.items()
    }
    return written("f", **texts).removeprefix(f"{CALL}f\n").removesuffix(f"{CALL_END}\n")


def read_back(schema, text, strict=True):
    """The arguments that a client gets, or None if it gets no call."""
    [call, *_] = CallReader().feed(f"{CALL}f\n{text}{CALL_END}", last=True)
    return None if isinstance(call, str) else typed_arguments(call, schema, strict)


def walks(schema, count):
    """What a model that picks its tokens at random writes under the grammar. It likes to close things."""
    compiled = xgrammar.GrammarCompiler(VOCABULARY, max_threads=1).compile_grammar(grammar_of(schema))
    mask, chance = xgrammar.allocate_token_bitmask(1, len(PIECES) + 1), random.Random(0)
    weights = [*(12 if piece in ('"', "]", "}", ",", f"{VALUE_END}\n") else 1 for piece in PIECES), 1]
    for _ in range(count):
        matcher, text = xgrammar.GrammarMatcher(compiled), ""
        while len(text) < 1500:
            matcher.fill_next_token_bitmask(mask)
            bits = int.from_bytes(mask.numpy().tobytes(), "little")
            if not (allowed := [token for token in range(len(weights)) if bits >> token & 1]):
                pytest.fail(f"The grammar has a dead end after {text!r}")
            [token] = chance.choices(allowed, [weights[token] for token in allowed])
            if token == len(PIECES):
                yield text
                break
            assert matcher.accept_token(token)
            text += PIECES[token]


def assert_only_valid_calls(schema, count):
    validator = validator_for(schema, Draft202012Validator)(schema, format_checker=FormatChecker())
    calls = [arguments for text in walks(schema, count) if (arguments := read_back(schema, text)) is not None]
    for arguments in calls:
        validator.validate(arguments)
    return len(calls)


@pytest.mark.parametrize(("schema", "value"), EXAMPLES.values(), ids=EXAMPLES)
def test_a_valid_call_passes_and_keeps_its_types_and_no_other_passes(schema, value):
    assert accepts(xgrammar.Grammar.from_ebnf(grammar_of(schema)), arguments_text(value))
    assert json.dumps(read_back(schema, arguments_text(value))) == json.dumps(value)
    assert assert_only_valid_calls(schema, 20) >= 10


def some(**keywords):
    return st.fixed_dictionaries({}, optional=keywords)


def typed(kind, **keywords):
    return some(**keywords).map(lambda schema: schema | {"type": kind})


small, keys = st.integers(0, 3), st.sampled_from(["a", "ab", "b"])
bound = st.sampled_from([-2, 0, 0.5, 1, 7, 1e-9, 1e30, -1e30])
bounds = dict.fromkeys(["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"], bound)
leaves = st.one_of(
    st.sampled_from([True, False, {}, {"type": "null"}, {"type": ["boolean", "string"]}, {"$ref": "#/$defs/shared"}]),
    typed("integer", **bounds),
    typed("number", **bounds),
    typed("string", minLength=small, maxLength=small),
    typed(
        "string",
        pattern=st.sampled_from(["^a+$", r"\d", '^[^a]"|b$', r"^(?:\\|x){1,2}", r"^.\s?$", r"^\S+$", "^(|a)*?$"]),
    ),
    st.fixed_dictionaries({"enum": st.lists(st.sampled_from(["1", 1, "a", True, None, 2.5, [1]]), max_size=3)}),
)


def nest(inner):
    lists = st.lists(inner, min_size=1, max_size=3)
    fields = {"properties": st.dictionaries(keys, inner), "required": st.lists(keys, unique=True, max_size=2)}
    return st.one_of(
        typed("array", items=inner, prefixItems=lists, minItems=small, maxItems=small),
        typed("object", **fields, additionalProperties=inner, propertyNames=st.just({"enum": ["a", "b"]})),
        st.fixed_dictionaries({"allOf": lists}),
        st.fixed_dictionaries({"anyOf": lists}, optional={"type": st.sampled_from(["string", "number", "object"])}),
        st.fixed_dictionaries({"oneOf": lists}),
    )


subschemas = st.recursive(leaves, nest, max_leaves=6)


@settings(seeded, max_examples=300)
@given(subschemas, leaves.filter(lambda schema: schema is True or schema is False or "$ref" not in schema))
def test_whatever_the_grammar_of_any_schema_allows_is_valid(subschema, shared):
    schema = closed(bare=subschema, nested=closed(x=subschema)) | {"$defs": {"shared": shared}}
    try:
        grammar_of(schema)
    except SchemaError:
        assume(False)
    assert_only_valid_calls(schema, 3)


anything = st.recursive(
    st.sampled_from([None, True, -1, 2.5, 10**400, float("inf"), "", "#", "string", "#/$defs/a", "(", "\ud800"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(
                ["type", "properties", "required", "items", "$ref", "$defs", "$id", "$schema", "a", "allOf", "oneOf"]
                + ["enum", "const", "pattern", "minimum", "maxLength", "minItems", "maxItems", "propertyNames"]
            ),
            inner,
            max_size=4,
        )
    ),
)


@settings(seeded, max_examples=400)
@given(anything, st.booleans())
def test_a_malformed_schema_gets_a_clear_error_and_spares_the_parser(part, at_root):
    schema = part if at_root and isinstance(part, dict) else {"properties": {"a": part}}
    assert read_back(schema, arguments_text({"a": "hello"})) == {"a": "hello"}
    beside = {"allOf": [schema], "properties": {"b": {"type": "string"}}}
    assert read_back(beside, arguments_text({"a": "hello", "b": "1.10"}), strict=False)["b"] == "1.10"
    try:
        grammar = grammar_of(schema)
    except SchemaError:
        return
    xgrammar.Grammar.from_ebnf(grammar)


@pytest.mark.parametrize(
    ("subschema", "cause"),
    [
        ({"type": "number", "multipleOf": 0.1}, "multipleOf"),
        ({"type": "string", "pattern": "^(?!a)"}, "pattern"),
        ({"type": "string", "pattern": r"(a)\1"}, "pattern"),
        ({"type": "string", "pattern": "^(ab|c){1,2000}$"}, "1,2000"),
        ({"type": "string", "pattern": "^[一-龥]{1,2000}$"}, "1,2000"),
        ({"type": "string", "pattern": "a", "maxLength": 3}, "together with a length"),
        ({"oneOf": [{"type": "integer"}, {"type": "number"}]}, "two branches"),
        ({"not": {"type": "string"}}, '"not"'),
        ({"$ref": "#/nowhere"}, "leads to nothing"),
        ({"type": "text"}, "not a type"),
        ({"allOf": [{"type": "string"}, {"type": "null"}]}, "no value"),
        ({"allOf": [{"anyOf": [{"minLength": n}, {"maxLength": n}]} for n in range(30)]}, "far larger"),
    ],
)
def test_what_cannot_be_enforced_is_refused(subschema, cause):
    with pytest.raises(SchemaError, match=cause):
        grammar_of(closed(x=subschema))


@pytest.mark.parametrize(
    ("pattern", "matching", "others"),
    [
        (r"^\S+$", "a北😀", " \u3000\xa0\ufeff\u2003"),
        (r"^[^\s]{1,500}$", "a北😀", " \u3000\xa0"),
        (r"^[a\s-]{1,500}$", "a- \u3000\xa0", "北\x85"),
        (r"^[^\S\n]$", " \u3000", "a\n北"),
        (r"^[\s\S]{1,500}$", "a\n\u3000😀", ""),
        (r"^[\\s]$", "\\s", " "),
        (r"^.{1,500}$", "a北\u3000", "\n\r\u2028"),
    ],
)
def test_white_space_in_a_pattern_is_javascripts(pattern, matching, others):
    grammar = xgrammar.Grammar.from_ebnf(grammar_of(closed(x={"type": "string", "pattern": pattern})))
    assert "".join(each for each in matching + others if accepts(grammar, arguments_text({"x": each}))) == matching


def test_a_remote_reference_is_never_fetched():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        schema = closed(x={"$ref": f"http://127.0.0.1:{listener.getsockname()[1]}/schema.json"})
        with pytest.raises(SchemaError, match="leads to nothing"):
            grammar_of(schema)
        assert read_back(schema, arguments_text({"x": 1})) == {"x": 1}
        listener.setblocking(False)
        with pytest.raises(BlockingIOError):
            listener.accept()


def widely_shared(size):
    shared = {"anyOf": [closed(**{f"field{n}": {"type": "integer"}}) for n in range(size)]}
    uses = {f"use{n}": {"$ref": "#/$defs/shared", "description": "It."} for n in range(size)}
    return {"properties": uses, "$defs": {"shared": shared}}


def doubling(depth):
    levels = {f"d{n}": closed(a={"$ref": f"#/$defs/d{n + 1}"}, b={"$ref": f"#/$defs/d{n + 1}"}) for n in range(depth)}
    return {"$ref": "#/$defs/d0", "$defs": levels | {f"d{depth}": {"type": "null"}}}


@pytest.mark.parametrize("schema", [widely_shared(60), widely_shared(600), doubling(6), doubling(60)])
def test_the_grammar_is_linear_in_the_schema(schema):
    assert len(grammar_of(schema)) < 1000 + 5 * len(json.dumps(schema))


@pytest.mark.parametrize(
    "fault",
    [
        *({"required": True}, {"required": [1]}, {"maxLength": "100"}, {"enum": "a"}, {"properties": []}),
        *({"$ref": "#/nowhere"}, {"$ref": 1}, {"allOf": ["a"]}, {"anyOf": {}}, {"$id": 1}, {"$schema": 1}),
        *({"type": ["string", "text"]}, {"type": "STRING"}),
    ],
    ids=json.dumps,
)
def test_a_malformed_keyword_is_absent_when_a_call_is_read(fault):
    value = {"id": "1.10", "count": 3}
    schema = fault | {"type": "object", "properties": {"id": {"type": "string"} | fault, "count": {"type": "integer"}}}
    assert read_back(schema, arguments_text(value), strict=False) == value


def test_a_root_that_repeats_one_reference_is_read():
    wide = closed(id={"type": "string"}) | {f"x-{n}": 0 for n in range(500)}
    schema = {"allOf": [{"$ref": "#/$defs/wide"}] * 500, "$defs": {"wide": wide}}
    assert read_back(schema, arguments_text({"id": "1.10"})) == {"id": "1.10"}


def test_a_whole_float_is_a_length():
    schema = closed(id={"type": "string", "minLength": 1.0, "maxLength": 4.0})
    assert read_back(schema, arguments_text({"id": "1.10"})) == {"id": "1.10"}
    assert assert_only_valid_calls(schema, 5)


ZONES = {"type": "string", "enum": [str(n) for n in range(600)]}
EXPLOSIVE = {"type": "string", "allOf": [{"anyOf": [{"minLength": n}, {"maxLength": n}]} for n in range(30)]}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("shared", [ZONES, {"anyOf": [{"const": zone} for zone in ZONES["enum"]]}, EXPLOSIVE])
def test_costly_arguments_keep_their_types_and_spare_the_next(shared, strict):
    uses = {f"use{n}": {"anyOf": [{"$ref": "#/$defs/shared"}, {"type": "null"}]} for n in range(60)}
    if shared is EXPLOSIVE:
        uses = {f"use{n}": {"$ref": "#/$defs/shared"} for n in range(5)}
    schema = closed(**uses, last={"type": "string"}) | {"$defs": {"shared": shared}}
    value = dict.fromkeys(uses, "7") | {"last": "1.10"}
    assert read_back(json.loads(json.dumps(schema)), arguments_text(value), strict) == value


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("tag", [lambda n: {"op": {"const": n}}, lambda n: {f"op{n}": {"type": "integer"}}])
def test_a_shape_is_found_by_its_tag_or_keys_with_no_grammar(monkeypatch, tag, strict):
    monkeypatch.delattr(values, "write_grammar")
    kinds = ["number"] * 59 + ["string"]
    shapes = [closed(zone={"$ref": "#/$defs/zone"}, **tag(n), x={"type": kind}) for n, kind in enumerate(kinds)]
    value = {"zone": "7", **dict.fromkeys(tag(59), 59), "x": "1.10"}
    assert read_back({"anyOf": shapes, "$defs": {"zone": ZONES}}, arguments_text(value), strict) == value
