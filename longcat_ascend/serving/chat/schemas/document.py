"""Reads a tool's JSON Schema: follows `$ref`, joins `allOf`, and splits unions. Nothing is ever fetched."""

import contextlib
import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from referencing import Registry, Resource, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012

TYPES = ("null", "boolean", "integer", "number", "string", "array", "object")
_SUBSCHEMA, _NUMBER = (dict, bool), (int, float)
# Each keyword that limits a value, bar those that combine schemas, with what it must hold. Others only annotate.
_KEYWORDS: dict[str, Any] = {
    "type": (str, list),
    "enum": list,
    "const": object,
    "pattern": str,
    "format": str,
    "properties": dict,
    "required": list,
    "items": (*_SUBSCHEMA, list),
    "prefixItems": list,
    **dict.fromkeys(("additionalProperties", "propertyNames", "additionalItems"), _SUBSCHEMA),
    **dict.fromkeys(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"), _NUMBER),
    **dict.fromkeys(("minLength", "maxLength", "minItems", "maxItems"), int),
}
UNENFORCED = (
    *("not", "if", "multipleOf", "uniqueItems", "contains", "unevaluatedItems", "$dynamicRef", "$recursiveRef"),
    *("patternProperties", "minProperties", "maxProperties", "unevaluatedProperties"),
    *("dependentRequired", "dependentSchemas", "dependencies"),
)
_KEYWORDS |= dict.fromkeys(UNENFORCED, object)
_COMBINERS = {"$ref": str, "allOf": list, "anyOf": list, "oneOf": list}
_NOTHING: dict[str, Any] = {"enum": []}
_FREE_STEPS, _STEPS_PER_BYTE = 20_000, 2


class SchemaError(ValueError):
    """The schema is malformed, or a grammar cannot enforce it."""


class _Node(NamedTuple):
    contents: Any
    resolver: Any  # knows what a `$ref` in it is relative to


class _Literals(NamedTuple):
    by_json: dict[str, Any]
    types: set[str]


def no_parameters() -> dict[str, Any]:
    return {"type": "object", "properties": {}}


def type_of(value: Any) -> str:
    return TYPES[(type(None), bool, int, float, str, list, dict).index(type(value))]


@dataclass(eq=False)
class Schema:
    """Subschemas that one value must all satisfy. Equal sets of them are one object, so work on them can be shared."""

    document: "SchemaDocument"
    nodes: tuple[_Node, ...]
    unions: tuple[tuple[str, _Node], ...]  # each "anyOf" or "oneOf" that is still to be split
    _split: list["Schema"] | None = field(default=None, init=False)

    def get(self, keyword: str) -> list[Any]:
        """The keyword's value in each subschema that has it."""
        return [node.contents[keyword] for node in self._having(keyword)]

    def branches(self, *also: dict[str, Any]) -> list["Schema"]:
        """The first union's branches, each with the rest of this schema and with `also`."""
        (keyword, union), *others = self.unions
        added = [_Node(contents, union.resolver) for contents in also]
        return [
            self.document.join([self.document.child(union, branch), *added], self.nodes, others)
            for branch in union.contents[keyword]
        ]

    def shapes(self) -> Iterator["Schema"]:
        """What is left when every union is split."""
        seen, pending = {self}, [self]
        while pending:
            schema = pending.pop()
            if not schema.unions:
                yield schema
                continue
            unseen = [branch for branch in schema._distinct_branches() if branch not in seen]
            seen.update(unseen)
            pending += reversed(unseen)

    def types(self) -> set[str]:
        types = set(TYPES)
        for declared in self.get("type"):
            names = [declared] if isinstance(declared, str) else declared
            if unknown := [name for name in names if name not in TYPES]:
                self.document.fault(f"{unknown[0]!r} is not a type")
                names = [name for name in (str(name).lower() for name in names) if name in TYPES] or TYPES
            types &= {*names, "integer"} if "number" in names else set(names)
        literals = self.document.literals(self.nodes)
        return types if literals is None else types & literals.types

    def literals(self) -> dict[str, Any] | None:
        """The only values allowed, by their JSON. None if there is no `enum` or `const`."""
        literals = self.document.literals(self.nodes)
        return None if literals is None else literals.by_json

    def required(self) -> list[str]:
        keys = [key for keys in self.get("required") for key in keys]
        if not all(isinstance(key, str) for key in keys):
            self.document.fault('"required" must list names')
        return [key for key in keys if isinstance(key, str)]

    def lists(self, key: str) -> bool:
        return any(key in keys for keys in (*self.get("properties"), *self.get("required")))

    def listed_keys(self) -> list[str]:
        """The properties that the schema names, in its own order."""
        return list(dict.fromkeys([*(key for listed in self.get("properties") for key in listed), *self.required()]))

    def property(self, key: str | None) -> "Schema":
        """None stands for any property that the schema does not name."""

        def pick(contents: dict[str, Any]) -> Any:
            return (_get(contents, "properties") or {}).get(key, _get(contents, "additionalProperties"))

        return self.document.join(self.document.child(node, pick(node.contents)) for node in self.nodes)

    def property_names(self) -> "Schema":
        return self.document.join(
            self.document.child(node, node.contents["propertyNames"]) for node in self._having("propertyNames")
        )

    def tuple_length(self) -> int:
        return max((len(_items(node.contents)[0]) for node in self.nodes), default=0)

    def item(self, index: int) -> "Schema":
        def pick(leading: list[Any], others: Any) -> Any:
            return leading[index] if index < len(leading) else others

        return self.document.join(self.document.child(node, pick(*_items(node.contents))) for node in self.nodes)

    def _distinct_branches(self) -> list["Schema"]:
        if self._split is None:
            self._split = list(dict.fromkeys(self.branches()))
        self.document.spend(len(self._split))
        return self._split

    def _having(self, keyword: str) -> list[_Node]:
        return [node for node in self.nodes if _has(node.contents, keyword)]


class SchemaDocument:
    """One tool's `parameters`. The work spent on it is limited in proportion to its size.

    If it is `lenient`, whatever is malformed counts as absent, and the rest still holds.
    """

    def __init__(self, parameters: dict[str, Any], lenient: bool = False) -> None:
        self.size, self._lenient = len(json.dumps(parameters)), lenient
        self._steps = self._budget = _FREE_STEPS + _STEPS_PER_BYTE * self.size
        self._joined: dict[Any, Schema] = {}
        self._literals: dict[tuple[int, ...], _Literals] = {}
        uri, resource = "", Specification.OPAQUE.create_resource(parameters)
        with self._following("#"):
            declared = Resource.from_contents(parameters, default_specification=DRAFT202012)
            uri, resource = declared.id() or "", declared
        registry: Registry = Registry().with_resource(uri, resource)
        with contextlib.suppress(AttributeError, TypeError, ValueError):  # with a null in it, pointers still work
            registry = registry.crawl()
        self.root = self.join([_Node(parameters, registry.resolver(uri))])

    def fault(self, cause: str) -> None:
        if not self._lenient:
            raise SchemaError(cause) from None

    @contextlib.contextmanager
    def own_budget(self) -> Iterator[None]:
        """For work that must neither starve nor be starved by the rest."""
        saved, self._steps = self._steps, self._budget
        try:
            yield
        finally:
            self._steps = saved

    def top_up(self, steps: int) -> None:
        self._steps = max(self._steps, steps)

    def spend(self, steps: int) -> None:
        self._steps -= steps
        if self._steps < 0:
            raise SchemaError("its combinations make it far larger than it is written")

    def join(self, new: Iterable[_Node], old: Iterable[_Node] = (), unions: Iterable[tuple[str, _Node]] = ()) -> Schema:
        """`old` and `unions` come from a schema that has been joined already."""
        nodes = {id(node.contents): node for node in old}
        splits = {(keyword, id(node.contents)): (keyword, node) for keyword, node in unions}
        for node in self._flatten(new):
            if any(keyword in _KEYWORDS and _has(node.contents, keyword) for keyword in node.contents):
                nodes[id(node.contents)] = node
            splits |= {
                (kind, id(node.contents)): (kind, node) for kind in ("anyOf", "oneOf") if _has(node.contents, kind)
            }
        self.spend(1 + len(nodes) + len(splits))
        schema = Schema(self, tuple(nodes.values()), tuple(splits.values()))
        return self._joined.setdefault((*nodes, *splits), schema)

    def literals(self, nodes: Iterable[_Node]) -> _Literals | None:
        """Worked out once, however many schemas share an `enum`."""
        listing = [node.contents for node in nodes if _has(node.contents, "enum") or "const" in node.contents]
        if (key := tuple(map(id, listing))) and key not in self._literals:
            enums = [contents["enum"] for contents in listing if _has(contents, "enum")]
            common: dict[str, Any] = {}
            for number, values in enumerate(enums + [[each["const"]] for each in listing if "const" in each]):
                self.spend(len(values))
                written = ((json.dumps(value, ensure_ascii=False), value) for value in map(_whole, values))
                common = {text: value for text, value in written if number == 0 or text in common}
            self._literals[key] = _Literals(common, {type_of(value) for value in common.values()})
        return self._literals.get(key)

    def child(self, parent: _Node, contents: Any) -> _Node:
        if isinstance(contents, dict) and isinstance(contents.get("$id"), str):
            with self._following(contents["$id"]):
                return _Node(contents, parent.resolver.in_subresource(DRAFT202012.create_resource(contents)))
        return _Node(contents, parent.resolver)

    def _flatten(self, nodes: Iterable[_Node]) -> Iterator[_Node]:
        """The nodes, and all that their `$ref` and `allOf` lead to."""
        seen, pending = set(), list(nodes)[::-1]
        while pending:
            node = pending.pop()
            node = _Node(self._as_object(node.contents), node.resolver)
            self.spend(1)
            if node.contents and id(node.contents) not in seen:
                seen.add(id(node.contents))
                self.spend(len(node.contents))  # only once, so that the root always fits the budget
                for keyword, value in node.contents.items():
                    if value is not None and not _has(node.contents, keyword):
                        self.fault(f'"{keyword}" cannot be of type {type_of(value)}')
                yield node
                pending += [self.child(node, part) for part in reversed(_get(node.contents, "allOf") or [])]
                if (reference := _get(node.contents, "$ref")) is not None:
                    with self._following(reference):
                        target = node.resolver.lookup(reference)
                        pending.append(_Node(target.contents, target.resolver))

    @contextlib.contextmanager
    def _following(self, reference: str) -> Iterator[None]:
        try:
            yield
        except (Unresolvable, AttributeError, TypeError, ValueError):  # the last three, from a malformed schema
            self.fault(f"the reference {reference!r} leads to nothing inside it")

    def _as_object(self, contents: Any) -> dict[str, Any]:
        if contents is False or (isinstance(contents, dict) and contents.get("not") in ({}, True)):  # Zod's `never`
            return _NOTHING
        if isinstance(contents, dict):
            return contents
        if contents is not True and contents is not None:
            self.fault(f"a {type_of(contents)} stands where a schema should")
        return {}


def _whole(value: Any) -> Any:
    """To JSON Schema, 100.0 is an integer."""
    return int(value) if isinstance(value, float) and value.is_integer() else value


def _has(contents: dict[str, Any], keyword: str) -> bool:
    """Whether it is there, with a value of its type. Some clients write null for a keyword that they leave out."""
    if (value := contents.get(keyword)) is None:
        return keyword == "const" and keyword in contents
    kind = _KEYWORDS.get(keyword) or _COMBINERS.get(keyword, object)
    return isinstance(_whole(value), kind) and not (kind in (int, _NUMBER) and isinstance(value, bool))


def _get(contents: dict[str, Any], keyword: str) -> Any:
    return contents[keyword] if _has(contents, keyword) else None


def _items(contents: dict[str, Any]) -> tuple[list[Any], Any]:
    """The schemas of an array's first items, and of the others. Draft 7 and 2020-12 spell them differently."""
    if isinstance(contents.get("items"), list):
        return contents["items"], _get(contents, "additionalItems")
    return _get(contents, "prefixItems") or [], _get(contents, "items")
