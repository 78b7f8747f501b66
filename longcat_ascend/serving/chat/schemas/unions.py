"""A grammar has only `anyOf`. It can stand for `oneOf` when no value matches two branches."""

from collections import defaultdict
from typing import Any

from longcat_ascend.serving.chat.schemas.document import Schema, SchemaError

Owned = list[tuple[int, Schema]]  # shapes, each with the number of its branch


def exclusive_branches(schema: Schema) -> list[Schema]:
    by_type: dict[str, Owned] = defaultdict(list)
    for number, branch in enumerate(schema.branches()):
        for shape in branch.shapes():
            for kind in shape.types():
                by_type[kind].append((number, shape))
    also = []
    for kind, shapes in by_type.items():
        if len({number for number, _ in shapes}) == 1 or (kind not in ("array", "object") and _differ(shapes)):
            continue
        tags = (key for key in shapes[0][1].listed_keys() if _differ([(n, shape.property(key)) for n, shape in shapes]))
        if kind != "object" or (tag := next(tags, None)) is None:
            raise SchemaError('a value may match two branches of a "oneOf". Use "anyOf"')
        also.append({"required": [tag]})  # Pydantic leaves out a tag that has a default
    return schema.branches(*also)


def _differ(shapes: Owned) -> bool:
    """Whether each lists its values, and no value is in two branches."""
    owners: dict[Any, int] = {}
    for number, shape in shapes:
        literals = shape.literals()
        shape.document.spend(len(literals or ()))
        if literals is None or any(isinstance(value, list | dict) for value in literals.values()):
            return False
        if any(owners.setdefault(text, number) != number for text in literals):
            return False
    return True
