"""The grammar of a number between bounds. xgrammar writes it; this keeps it from ranges that it gets wrong."""

import math
import re
from fractions import Fraction

import xgrammar

from longcat_ascend.serving.chat.schemas.document import Schema, SchemaError

BOUNDS = ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
_DECIMALS = 6  # as many as xgrammar writes
_LIMITS = {"integer": 2**62, "number": 10**9}  # past these it fails, or has no exact decimals


def bounded_rules(schema: Schema, kind: str, name: str) -> list[str]:
    """The rule called `name` and its helpers; none if no number is in range."""
    scale = 1 if kind == "integer" else 10**_DECIMALS
    if not all(abs(bound) < math.inf for keyword in BOUNDS for bound in schema.get(keyword)):
        raise SchemaError("a bound is not a finite number")
    low = max(_steps(schema, "minimum", "exclusiveMinimum", scale), default=None)
    high = max(_steps(schema, "maximum", "exclusiveMaximum", -scale), default=None)
    high = None if high is None else -high
    if low is not None and high is not None and low > high:
        return []
    limit = _LIMITS[kind] * scale
    if (low is not None and low > limit) or (high is not None and high < -limit):
        raise SchemaError(f"it asks for a number beyond {_LIMITS[kind]:.0e}")
    bounds = {"minimum": low, "maximum": high}
    steps = {keyword: max(-limit, min(limit, bound)) for keyword, bound in bounds.items() if bound is not None}
    simple = {"type": kind} | {keyword: bound if scale == 1 else bound / scale for keyword, bound in steps.items()}
    lines = str(xgrammar.Grammar.from_json_schema(simple)).splitlines()
    return [re.sub(r"\broot", name, line) for line in lines if line.startswith("root")]


def _steps(schema: Schema, inclusive: str, exclusive: str, scale: int) -> list[int]:
    """Each bound, as the least whole number of steps that meets it."""
    from_inclusive = [math.ceil(Fraction(str(bound)) * scale) for bound in schema.get(inclusive)]
    return from_inclusive + [math.floor(Fraction(str(bound)) * scale) + 1 for bound in schema.get(exclusive)]
