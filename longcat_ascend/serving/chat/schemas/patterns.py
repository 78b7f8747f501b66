"""Turns a string's `pattern` into EBNF. xgrammar's own conversion skips what it cannot enforce, and adds anchors."""

import functools
import itertools
import json
import re
import warnings

from longcat_ascend.serving.chat.schemas.document import SchemaError
from longcat_ascend.serving.chat.schemas.ebnf import code_point, either, literal

FAST_COUNT = 128  # past this, xgrammar takes seconds a token to repeat anything but a simple class
_DAY = r"((0[1-9]|1[0-2])-(0[1-9]|1\d|2[0-8])|(0[13-9]|1[0-2])-(29|30)|(0[13578]|1[02])-31)"
_LEAP_YEAR = r"([1-9]\d(0[48]|[2468][048]|[13579][26])|([2468][048]|[13579][26])00)"
_DATE = rf"([1-9]\d{{3}}-{_DAY}|{_LEAP_YEAR}-02-29)"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d+)?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
FORMATS = {
    "date": f"^{_DATE}$",
    "time": f"^{_TIME}$",
    "date-time": f"^{_DATE}T{_TIME}$",
    "uuid": r"^[\da-fA-F]{8}(-[\da-fA-F]{4}){3}-[\da-fA-F]{12}$",
    "email": r"^[\w%+-]+(\.[\w%+-]+)*@[a-zA-Z\d-]+(\.[a-zA-Z\d-]+)+$",
}
_TOKEN = re.compile(
    r"""(?P<open> \( (?: \?: | \?P?<\w+> | (?!\?) ) )
      | (?P<count> [*+?] | \{\d{1,6}(?:,\d{0,6})?\} ) \??
      | (?P<mark> [)|^$] )
      | (?P<atom> \[ (?:\\.|[^\]\\])+ \] | \\(?:x\w\w|u\w{4}|[dDsSwWfnrtv]|[^a-zA-Z0-9]) | (?!\{[\d,]+\})[^\\(\[] )
      | (?P<other> .{1,4} )""",
    re.VERBOSE | re.DOTALL,
)
# JavaScript's white space. Python's differs, with re.ASCII and without.
_SPACES = "\t\n\v\f\r \xa0\u1680\u2028\u2029\u202f\u205f\u3000\ufeff" + "".join(map(chr, range(0x2000, 0x200B)))
# The first plane without its surrogates, and then one character that stands for all the other planes.
_SAMPLES = ("".join(map(chr, range(0xD800))), "".join(map(chr, range(0xE000, 0x10001))))


def pattern_rule(pattern: str, in_json: bool) -> str:
    """Every text that the rule matches also matches the pattern."""
    branches: list[list[tuple[str, str]]] = [[]]
    depth = 0
    for match in _TOKEN.finditer(pattern):
        kind = match.lastgroup or ""
        depth += (kind == "open") - (match[kind] == ")")
        if depth == 0 and match[kind] == "|":
            branches.append([])
        else:
            branches[-1].append((kind, match[kind]))
    _compile(pattern)
    return f"({' | '.join(_branch(tokens, in_json) for tokens in branches)})"


def _branch(tokens: list[tuple[str, str]], in_json: bool) -> str:
    """A pattern may match anywhere in a string, unless it is anchored."""
    anything = [("atom", r"[\s\S]"), ("count", "*")]
    tokens = tokens[1:] if tokens[:1] == [("mark", "^")] else anything + tokens
    tokens = tokens[:-1] if tokens[-1:] == [("mark", "$")] else tokens + anything
    rule = ['""']
    for (kind, text), (_, following) in itertools.pairwise([*tokens, ("end", "")]):
        if kind == "atom":
            rule.append(_character(text, in_json, is_counted=following.startswith("{")))
        elif kind == "open" or text == "|":
            rule.append('(""' if kind == "open" else '| ""')
        elif text == ")" or (kind == "count" and _is_fast(rule[-1], text)):
            rule.append(text)
        else:
            raise SchemaError(f'"pattern" cannot be enforced where it has {text!r}')
    return " ".join(rule)


def _is_fast(repeated: str, count: str) -> bool:
    is_small = all(int(number) <= FAST_COUNT for number in re.findall(r"\d+", count))
    spans = [(int(first, 16), int(last, 16)) for first, last in re.findall(r"\\[uU](\w+)-\\[uU](\w+)", repeated)]
    return repeated[0] not in "*+?{" and (is_small or (repeated[0] == "[" and _is_simple(spans)))


def _is_simple(spans: list[tuple[int, int]]) -> bool:
    """Whether they hold nothing beyond ASCII but white space."""
    return all(chr(point) in _SPACES for first, last in spans for point in range(max(first, 0x80), last + 1))


@functools.lru_cache(maxsize=1024)
def _character(atom: str, in_json: bool, is_counted: bool) -> str:
    """Outside JSON it is never "<", or the marker that ends a value could pass for text."""
    unwritable = r'"\\\x00-\x1f' if in_json else r"<\x00"
    source = _as_in_javascript(atom)
    writable = f"(?![{unwritable}]){source}"
    others = _spans(rf"(?!{writable})[\s\S]")
    # A simple negated class is far faster in xgrammar than ranges beyond ASCII.
    plain = f"[^{_ranges(others)}]" if _is_simple(others) else f"[{_ranges(_spans(writable))}]"
    escapable = [character for character in '"\\\n\r\t' if in_json and _compile(source).match(character)]
    escapes = [literal(json.dumps(character)[1:-1]) for character in escapable]
    if plain != "[]" and (is_counted or not escapes):
        return plain
    if rule := either([None if plain == "[]" else plain, *escapes]):
        return rule
    raise SchemaError(f'"pattern" cannot be enforced where it has {atom!r}')


def _as_in_javascript(atom: str) -> str:
    if atom == ".":
        return r"[^\n\r\u2028\u2029]"
    if not {r"\s", r"\S"} & set(re.findall(r"\\.", atom, re.DOTALL)):
        return atom
    classes = {r"\s": _ranges(_spans(f"[{_SPACES}]")), r"\S": _ranges(_spans(f"[^{_SPACES}]"))}
    bracketed = atom if atom.startswith("[") else f"[{atom}]"
    return re.sub(r"\\.", lambda escape: classes.get(escape[0], escape[0]), bracketed, flags=re.DOTALL)


def _spans(one_character: str) -> list[tuple[int, int]]:
    runs = _compile(f"(?:{one_character})+")
    return [(ord(run[0]), ord(run[-1])) for sample in _SAMPLES for run in runs.findall(sample)]


def _ranges(spans: list[tuple[int, int]]) -> str:
    return "".join(f"{code_point(first)}-{code_point(0x10FFFF if last == 0x10000 else last)}" for first, last in spans)


def _compile(pattern: str) -> re.Pattern[str]:
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.compile(re.sub(r"\(\?<(?=\w+>)", "(?P<", pattern), re.ASCII)  # \d and \w are as in JavaScript
    except (re.error, OverflowError) as error:
        raise SchemaError(f'a "pattern" cannot be read: {error}') from None
