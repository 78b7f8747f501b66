"""An op's schema, spelled from its function's annotations and defaults so that the two cannot disagree."""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args, get_origin


def _type(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if annotation is None:
        return "()"
    if origin is Annotated:
        return parts[1]
    if origin is types.UnionType:
        return f"{_type(parts[0])}?"
    if origin in (list, Sequence):
        return f"{_type(parts[0])}[]"
    if origin is tuple:
        return f"({', '.join(map(_type, parts))})"
    return annotation.__name__


def _argument(parameter: inspect.Parameter) -> str:
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}".replace("()", "[]")
    return f"{_type(parameter.annotation)} {parameter.name}{default}"


def schema(kernel: Callable[..., Any]) -> str:
    signature = inspect.signature(kernel)
    positional = [_argument(p) for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
    keywords = [_argument(p) for p in signature.parameters.values() if p.kind == p.KEYWORD_ONLY]
    arguments = [*positional, "*", *keywords] if keywords else positional
    return f"({', '.join(arguments)}) -> {_type(signature.return_annotation)}"
