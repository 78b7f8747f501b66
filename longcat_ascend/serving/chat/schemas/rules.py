"""Writes the EBNF of a strict tool's arguments. A subschema gets one rule, however often it is used.

The grammar may be narrower than the schema, as in the order of keys, but never wider.
"""

import enum
import itertools
import json
import re
from collections import defaultdict
from collections.abc import Iterator

from jsonschema import Draft202012Validator

from longcat_ascend.serving.chat.markers import KEY, KEY_END, VALUE, VALUE_END
from longcat_ascend.serving.chat.schemas.document import TYPES, UNENFORCED, Schema, SchemaDocument, SchemaError, type_of
from longcat_ascend.serving.chat.schemas.ebnf import code_point, either, literal, repeat
from longcat_ascend.serving.chat.schemas.patterns import FAST_COUNT, FORMATS, pattern_rule
from longcat_ascend.serving.chat.schemas.ranges import BOUNDS, bounded_rules
from longcat_ascend.serving.chat.schemas.unions import exclusive_branches

_FREE_BYTES, _BYTES_PER_BYTE = 100_000, 40
_LARGEST_MINIMUM = 10_000
_LONGEST = 10**9  # xgrammar counts in 32 bits
_BASICS = rf"""
space ::= [ \n\t]*
null ::= "null"
boolean ::= "true" | "false"
integer ::= "-"? ("0" | [1-9] [0-9]*)
number ::= integer ("." [0-9]+)? ([eE] [+-]? [0-9] [0-9]?)?
string ::= "\"" string_rest
string_rest ::= "\"" | [^\0-\x1f"\\] string_rest | "\\" escape string_rest (=([ \n\t]* [,}}\]:]))
escape ::= ["\\/bfnrt] | "u" ([0-9a-ce-fA-CE-F] hex | [dD] ([0-7] | [89abAB] hex hex "\\u" [dD] [c-fC-F])) hex hex
character ::= [^\0-\x1f"\\] | "\\" escape
characters ::= "" | [^\0-\x1f"\\] characters | "\\" escape characters (=("\""))
hex ::= [0-9a-fA-F]
text ::= TagDispatch(loop_after_dispatch=false, excludes=({literal(VALUE_END)}))
# Never the start of VALUE_END.
text_start ::= [^<] | "<" [^/<] | "</" [^l<] | "</l" [^o<]
"""
_KEY_PREFIX = 32  # another key must differ from the listed ones within so many characters
_ARGUMENT = " {} ".join(map(literal, (KEY, f"{KEY_END}\n{VALUE}", f"{VALUE_END}\n")))
ANY_ARGUMENTS = "root ::= (" + _ARGUMENT.format(r"[^<\n]+", "text") + ")*" + _BASICS
_COMMA = 'space "," space'
_LIMITS_BY_TYPE = {
    "array": ("items", "prefixItems", "minItems", "maxItems"),
    "object": ("properties", "required", "additionalProperties", "propertyNames"),
}


class Form(enum.Enum):
    JSON = enum.auto()
    VALUE = enum.auto()  # an argument's value: as JSON, but a string is bare
    ARGUMENTS = enum.auto()  # an object, as a call's keys and values


def write_grammar(schema: Schema, form: Form) -> str:
    try:
        return _RuleWriter(schema.document).grammar(schema, form)
    except RecursionError:
        raise SchemaError("it is nested too deeply") from None


class _RuleWriter:
    def __init__(self, document: SchemaDocument) -> None:
        self._lines = [_BASICS]
        self._room = _FREE_BYTES + _BYTES_PER_BYTE * document.size
        self._new_names = (f"r{number}x" for number in itertools.count())
        self._names: dict[tuple[Schema, Form], str | None] = {}
        self._reused: set[str | None] = set()

    def grammar(self, schema: Schema, form: Form) -> str:
        if (root := self._rule(schema, form)) is None:
            raise SchemaError("no value that the model can write matches it")
        return "\n".join([f"root ::= {root}", *self._lines])

    def _rule(self, schema: Schema, form: Form) -> str | None:
        if (schema, form) in self._names:
            self._reused.add(self._names[schema, form])
            return self._names[schema, form]
        name = self._names[schema, form] = next(self._new_names)  # first, since the rule may refer to itself
        if schema.unions:
            branches = exclusive_branches(schema) if schema.unions[0][0] == "oneOf" else schema.branches()
            body = either([self._rule(branch, form) for branch in branches])
        else:
            body = either(self._choices(schema, form))
        if body is not None:
            self._write(f"{name} ::= {body}")
        elif name in self._reused:
            raise SchemaError("a recursive part of it matches no value")
        else:
            self._names[schema, form] = None
        return self._names[schema, form]

    def _write(self, *lines: str) -> None:
        self._lines += lines
        self._room -= sum(map(len, lines))
        if self._room < 0:
            raise SchemaError("its combinations make it far larger than it is written")

    def _named(self, body: str, attributes: str = "") -> str:
        name = next(self._new_names)
        self._write(f"{name}{attributes} ::= {body}")
        return name

    def _choices(self, schema: Schema, form: Form) -> Iterator[str | None]:
        for keyword in UNENFORCED:
            if any(value is not False or keyword != "uniqueItems" for value in schema.get(keyword)):
                raise SchemaError(f'"{keyword}" is not supported')
        types = schema.types() & ({"object"} if form is Form.ARGUMENTS else set(TYPES))
        if (literals := schema.literals()) is not None:
            schema.document.spend(len(literals))
            yield from (_literal(schema, value, form) for value in literals.values() if type_of(value) in types)
            return
        yield from sorted(types & {"null", "boolean"})
        if "integer" in types:
            yield self._number(schema, "number" if "number" in types else "integer")
        if "string" in types:
            yield self._string(schema, in_json=form is Form.JSON)
        if "array" in types:
            yield self._array(schema)
        if "object" in types:
            yield self._object(schema, in_json=form is not Form.ARGUMENTS)

    def _number(self, schema: Schema, kind: str) -> str | None:
        if not any(schema.get(keyword) for keyword in BOUNDS):
            return kind
        name = next(self._new_names)
        self._write(*(lines := bounded_rules(schema, kind, name)))
        return name if lines else None

    def _string(self, schema: Schema, in_json: bool) -> str | None:
        least, most = _counts(schema, "minLength", "maxLength")
        is_counted = least > 0 or most is not None
        formats = [FORMATS[name] for name in schema.get("format") if name in FORMATS and not is_counted]
        patterns = set(schema.get("pattern") or formats)
        if len(patterns) + is_counted > 1:
            raise SchemaError('a "pattern" cannot be enforced together with a length or with another pattern')
        if most is not None and least > most:
            return None
        if patterns:
            body = pattern_rule(patterns.pop(), in_json)
            return self._named(rf'"\"" {body} "\""' if in_json else body)
        if is_counted:
            return self._counted_string(least, most, in_json)
        return "string" if in_json else "text"

    def _counted_string(self, least: int, most: int | None, in_json: bool) -> str:
        """Counted repeats are slow, so only the minimum is one. `max_chars` ends a rule as soon as it can end."""
        if most == 0:
            return literal('""' if in_json else "")
        start, rest = ("character", "characters") if in_json else ("text_start", "text")
        if not in_json and most is not None and most < len("</lx") * least:
            start = "[^<]"
        starts = [repeat(start, count, count) for count in (*[FAST_COUNT] * (least // FAST_COUNT), least % FAST_COUNT)]
        name = self._named(" ".join([*starts, rest]), "" if most is None else f"[max_chars={most}]")
        return rf'"\"" {name} "\""' if in_json else name

    def _array(self, schema: Schema) -> str | None:
        least, most = _counts(schema, "minItems", "maxItems")
        rules = [self._rule(schema.item(index), Form.JSON) for index in range(max(1, schema.tuple_length()) + 1)]
        items = [rule for rule in itertools.takewhile(bool, rules) if rule]
        if len(items) < len(rules):
            most = len(items) if most is None else min(most, len(items))
        if most is not None and least > most:
            return None
        leading, rest = items[: len(rules) - 1][:most], '""'
        if most is None or most > len(leading):
            rest = repeat(f"{_COMMA} {items[-1]}", max(0, least - len(leading)), most and most - len(leading))
        for index, item in reversed(list(enumerate(leading))):
            rest = self._named(f"({_COMMA if index else ''} {item} {rest}){'' if index < least else '?'}")
        return f'"[" space {rest} space "]"'

    def _object(self, schema: Schema, in_json: bool) -> str | None:
        keys, other_key = self._keys(schema, in_json)
        required, comma = set(schema.required()), _COMMA if in_json else ""
        members = {key: self._member(_key(key, in_json), schema.property(key), in_json) for key in keys}
        if not all(members.get(key) for key in required):
            return None
        # What may come from here on, if no member has been written yet, and if one has.
        first = later = '""'
        if other_key and (other := self._member(other_key, schema.property(None), in_json)):
            later = self._named(f"({comma} {other})*")
            first = f"({other} {later})?"
        for key, member in reversed(members.items()):
            if member and key in required:
                first, later = f"{member} {later}", self._named(f"{comma} {member} {later}")
            elif member:
                first, later = self._named(f"{member} {later} | {first}"), self._named(f"({comma} {member})? {later}")
        return f'"{{" space {first} space "}}"' if in_json else first

    def _member(self, key: str, schema: Schema, in_json: bool) -> str | None:
        if (value := self._rule(schema, Form.JSON if in_json else Form.VALUE)) is None:
            return None
        return self._named(f'{key} space ":" space {value}' if in_json else _ARGUMENT.format(key, value))

    def _keys(self, schema: Schema, in_json: bool) -> tuple[list[str], str | None]:
        """The keys that are listed, and the rule of any other. Beside listed keys, others must be asked for."""
        keys, names = schema.listed_keys(), schema.property_names()
        is_open = not schema.get("properties") or bool(schema.get("additionalProperties"))
        if names.unions or any(names.get(keyword) for keyword in UNENFORCED):
            raise SchemaError('this use of "propertyNames" is not supported')
        if "string" not in names.types():
            return [], None
        if (literals := names.literals()) is not None:
            schema.document.spend(len(literals))
            return [
                name for name in literals.values() if isinstance(name, str) and _literal(names, name, Form.JSON)
            ], None
        if (rule := self._string(names, in_json=True)) == "string":
            return keys, self._named(_other_key(keys, in_json)) if is_open else None
        if keys or not in_json:
            raise SchemaError('this use of "propertyNames" is not supported')
        return [], rule


def _counts(schema: Schema, lower: str, upper: str) -> tuple[int, int | None]:
    least, most = int(max([0, *schema.get(lower)])), int(min(schema.get(upper), default=_LONGEST))
    if least > _LARGEST_MINIMUM:
        raise SchemaError(f'"{lower}" is over {_LARGEST_MINIMUM}')
    return least, most if most < _LONGEST else None


def _key(key: str, in_json: bool) -> str:
    if not in_json and not re.fullmatch(r"[^<\s]([^<]*[^<\s])?", key):
        raise SchemaError(f"a call cannot have an argument named {key!r}")
    return literal(json.dumps(key, ensure_ascii=False) if in_json else key)


def _other_key(keys: list[str], in_json: bool) -> str:
    """Any key but these: it departs from them all at some character, or stops short."""
    if in_json and not keys:
        return "string"
    never = r'\0-\x1f"\\' if in_json else r"\0-\x20<\x85\xa0\u1680\u2000-\u202f\u205f\u3000"
    following: dict[str, set[str]] = defaultdict(set, {"": set()})
    for key in keys:
        plain = re.split(r'[\0-\x1f"\\]' if in_json else r"\s", key[:_KEY_PREFIX])[0]
        for length, character in enumerate(plain):
            following[plain[:length]].add(character)
        if len(key) < _KEY_PREFIX:
            following.setdefault(plain, set())
    listed, choices = {"", *keys}, []
    for prefix, characters in following.items():
        taken = "".join(code_point(ord(character)) for character in sorted(characters))
        choices.append(f"{literal(prefix)} ([^{never}{taken}] [^{never}]*){'' if prefix in listed else '?'}")
    return rf'"\"" {either(choices)} "\""' if in_json else f"{either(choices)}"


def _literal(schema: Schema, value: object, form: Form) -> str | None:
    """A value of an `enum`, unless the keywords beside it rule it out."""
    beside = _LIMITS_BY_TYPE.get(type_of(value), ("pattern",) if isinstance(value, str) else ())
    if form is Form.ARGUMENTS or any(schema.get(keyword) for keyword in beside):
        raise SchemaError('"enum" and "const" can stand only beside a type, a length or a range')
    limits = [{keyword: limit} for keyword in (*BOUNDS, "minLength", "maxLength") for limit in schema.get(keyword)]
    if not all(Draft202012Validator(limit).is_valid(value) for limit in limits):
        return None
    if isinstance(value, str) and form is Form.VALUE:
        return None if VALUE_END in value else literal(value)
    return literal(json.dumps(value, ensure_ascii=False))
