"""Both parsers, composed and driven as vLLM's server does it."""

import json

import pytest
import xgrammar
from hypothesis import given, settings
from hypothesis import strategies as st
from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest
from vllm.parser import ParserManager
from xgrammar.testing import _is_grammar_accept_string

from longcat_ascend.serving.chat import register_parsers
from longcat_ascend.serving.chat.markers import (
    ASSISTANT,
    CALL,
    CALL_END,
    KEY,
    KEY_END,
    THINK,
    THINK_END,
    VALUE,
    VALUE_END,
)
from longcat_ascend.serving.chat.names import REASONING_PARSER, TOOL_PARSER
from tests.serving.chat.syntax import written

VOCABULARY = {ASSISTANT: 71, THINK: 5, THINK_END: 900}
PLAIN, THINKING, NOT_THINKING = [1, 71], [1, 71, 5, 3], [1, 71, 5, 3, 900, 3]
AT_MARKER = [1, 71, 5]
SCHEMA = {
    "type": "object",
    "properties": {
        "code": {"type": "string"},
        "count": {"type": "integer"},
        "dry": {"type": "boolean"},
        "items": {"type": "array", "items": {"$ref": "#/$defs/Mode"}},
        "note": {"anyOf": [{"type": "string"}, {"type": "null"}]},
        "mode": {"$ref": "#/$defs/Mode"},
    },
    "required": ["code"],
    "$defs": {"Mode": {"type": "string", "enum": ["1", "fast"]}},
}
seeded = settings(derandomize=True, max_examples=300, deadline=None, database=None)


class Tokenizer:
    def get_vocab(self):
        return VOCABULARY


def new_parser():
    register_parsers()
    return ParserManager.get_parser(TOOL_PARSER, REASONING_PARSER, enable_auto_tools=True)(Tokenizer())


def new_request(strict=None, **fields):
    tools = [
        {"type": "function", "function": {"name": "run", "parameters": SCHEMA, "strict": strict}},
        {"type": "function", "function": {"name": "stop"}},
    ]
    return ChatCompletionRequest(messages=[{"role": "user", "content": "hi"}], tools=tools, **fields)


def whole(text, prompt=PLAIN, **fields):
    parser = new_parser()
    parser.set_prompt_token_ids(prompt)
    thought, content, calls = parser.parse(text, new_request(**fields), enable_auto_tools=True)
    return thought or "", content or "", [(call.name, json.loads(call.arguments)) for call in calls or []]


def streamed(text, cuts, prompt=PLAIN, **fields):
    parser, request = new_parser(), new_request(**fields)
    edges = [0, *sorted(cut % (len(text) + 1) for cut in cuts), len(text)]
    chunks = [text[start:end] for start, end in zip(edges, edges[1:], strict=False)]
    deltas = [
        parser.parse_delta(chunk, [0], request, prompt, finished=number == len(chunks))
        for number, chunk in enumerate(chunks, 1)
    ]
    deltas = [delta for delta in deltas if delta]
    calls = [call for delta in deltas for call in delta.tool_calls]
    assert [call.index for call in calls] == list(range(len(calls)))
    assert len({call.id for call in calls}) == len(calls)
    return (
        "".join(delta.reasoning or "" for delta in deltas),
        "".join(delta.content or "" for delta in deltas),
        [(call.function.name, json.loads(call.function.arguments)) for call in calls],
    )


def parsed(text, prompt=PLAIN, **fields):
    result = whole(text, prompt, **fields)
    assert streamed(text, range(len(text)), prompt, **fields) == result
    return result


FRAGMENTS = [
    CALL,
    CALL_END,
    KEY,
    KEY_END,
    VALUE,
    VALUE_END,
    THINK,
    THINK_END,
    "\n",
    "  ",
    "<",
    "</longcat_",
    "北京",
    "7",
]
soup = st.lists(st.sampled_from([*FRAGMENTS, "run", written("run", code="x"), written("stop")]), max_size=14)
cut_points = st.lists(st.integers(0, 999), max_size=30)


@seeded
@given(soup.map("".join), cut_points, st.sampled_from([PLAIN, THINKING, AT_MARKER]), st.sampled_from(["auto", "none"]))
def test_streaming_equals_whole_wherever_it_is_cut(text, cuts, prompt, choice):
    assert streamed(text, cuts, prompt, tool_choice=choice) == parsed(text, prompt, tool_choice=choice)


@seeded
@given(soup.map("".join))
def test_a_reply_without_a_whole_call_comes_back_unchanged(text):
    _, content, calls = whole(text)
    assert calls or content == text


@seeded
@given(st.lists(st.lists(st.sampled_from(FRAGMENTS), max_size=8).map("".join), min_size=1, max_size=3), cut_points)
def test_string_values_survive(values, cuts):
    # The one thing that the format cannot carry is a value's end followed by what may follow one.
    values = [value.replace(VALUE_END, VALUE_END + ".") for value in values]
    text = "".join(written("run", code=value, count=3) for value in values)
    assert streamed(text, cuts) == ("", "", [("run", {"code": value, "count": 3}) for value in values])


@pytest.mark.parametrize(
    ("key", "text", "value"),
    [
        ("code", "42", "42"),
        ("code", "    if a < b:\n\tprint('你好')\n", "    if a < b:\n\tprint('你好')\n"),
        ("code", f"a{VALUE_END}", f"a{VALUE_END}"),
        ("count", " 42\n", 42),
        ("count", "many", "many"),
        ("count", "NaN", "NaN"),
        ("count", "1,000", "1,000"),
        ("count", "3.0", 3),
        ("count", "3.5", "3.5"),
        ("count", "true", "true"),
        ("count", '"3"', '"3"'),
        pytest.param("count", "9" * 400, 10**400 - 1, id="400 digits"),
        pytest.param("count", "9" * 400 + "+1j", "9" * 400 + "+1j", id="400 digits, complex"),
        pytest.param("count", "9" * 5000, "9" * 5000, id="5000 digits"),
        ("count", "+1j", "+1j"),
        ("dry", "1", "1"),
        ("items", "1,000", "1,000"),
        ("items", "('fast',)", ["fast"]),
        ("unlisted", "1,000", "1,000"),
        ("count", "1e999", "1e999"),
        ("dry", "false", False),
        ("dry", "True", True),
        ("items", '["fast"]', ["fast"]),
        ("items", "['fast']", ["fast"]),
        ("items", "{1, 2}", "{1, 2}"),
        ("items", '["\\ud800"]', '["\\ud800"]'),
        pytest.param("items", "[" * 2000, "[" * 2000, id="deep"),
        ("note", "null", None),
        ("note", "12", "12"),
        ("mode", "1", "1"),
        ("unlisted", '{"a": 1}', {"a": 1}),
    ],
)
def test_arguments_take_the_types_of_the_schema(key, text, value):
    [(_, arguments)] = parsed(written("run", **{key: text}))[2]
    assert arguments == {key: value}
    assert type(arguments[key]) is type(value)


def test_reasoning_text_and_parallel_calls():
    reply = f"Two steps.\n{THINK_END}\nOn it.\n" + written("run", code="ls") + written("stop")
    assert parsed(reply, THINKING) == ("Two steps.", "On it.\n", [("run", {"code": "ls"}), ("stop", {})])


def test_a_call_cut_off_anywhere_is_text():
    call = written("run", code="ls", count=2).rstrip()
    for length in range(1, len(call)):
        assert parsed(call[:length]) == ("", call[:length], [])


@pytest.mark.parametrize(
    "broken",
    [
        f'{CALL}{{"name": "run"}}{CALL_END}',
        f"{CALL}{CALL_END}",
        f"{CALL}run\n{KEY}code{KEY_END}\n{CALL_END}",
        f"{CALL}run\n",
        written("run", code=1, count=2).replace("count", "code"),
    ],
)
def test_a_malformed_call_is_text_and_spares_the_next(broken):
    assert parsed(broken + written("stop")) == ("", broken, [("stop", {})])


def test_with_tool_choice_none_a_call_is_text():
    assert parsed(written("stop"), tool_choice="none") == ("", written("stop"), [])


@pytest.mark.parametrize("prompt", [PLAIN, NOT_THINKING, [5, *PLAIN], [1, 2]])
def test_only_an_open_thought_in_the_last_turn_starts_reasoning(prompt):
    assert parsed("Hello", prompt) == ("", "Hello", [])
    assert new_parser().is_reasoning_end(prompt)


def test_cut_off_reasoning_is_kept():
    assert parsed("Hmm\n</longcat_th", THINKING) == ("Hmm\n</longcat_th", "", [])


@pytest.mark.parametrize("ending", ["", THINK_END, f"\n{THINK_END}\n\n"])
def test_calls_with_which_a_thought_ends_the_reply_are_calls(ending):
    calls = written("run", code="12") + written("stop")
    assert parsed(f"Go. {calls}{ending}", THINKING) == ("Go. ", "", [("run", {"code": "12"}), ("stop", {})])


def test_any_other_call_in_a_thought_is_a_draft():
    draft = written("stop").rstrip()
    assert parsed(f"{draft} No.", THINKING) == (f"{draft} No.", "", [])
    assert parsed(f"{draft}{THINK_END}\nNo.", THINKING) == (draft, "No.", [])
    assert parsed(f"{draft}{THINK_END}\n{written('run')}", THINKING) == (draft, "", [("run", {})])
    assert parsed(draft, THINKING, tool_choice="none") == (draft, "", [])
    assert parsed(draft[:-1], THINKING) == (draft[:-1], "", [])


def test_a_call_in_a_thought_cannot_evade_the_grammar():
    parser, wrong = new_parser(), written("run", code="x", count="many")
    parser.set_prompt_token_ids(THINKING)
    request = parser.adjust_request(new_request(strict=True))
    thought, _, calls = parser.parse(wrong, request, enable_auto_tools=True)
    assert (thought, calls or []) == (wrong, [])


def test_the_line_break_after_a_prompt_that_ends_at_the_marker_is_layout():
    assert parsed(f"\n\nHm.\n{THINK_END}\nYes.", AT_MARKER) == ("\nHm.", "Yes.", [])


def allows(text, **fields):
    request = new_parser().adjust_request(new_request(**fields))
    return _is_grammar_accept_string(
        xgrammar.Grammar.from_structural_tag(request.structured_outputs.structural_tag), text
    )


def test_tool_choice_becomes_a_grammar():
    run, stop = written("run", code="a < b\n"), written("stop")
    assert allows(run + stop, tool_choice="required")
    assert not allows("No.", tool_choice="required")
    assert not allows(written("other"), tool_choice="required")
    assert not allows(run + stop, tool_choice="required", parallel_tool_calls=False)
    named = {"type": "function", "function": {"name": "stop"}}
    assert allows(stop, tool_choice=named)
    assert not allows(run, tool_choice=named)


def test_a_strict_tool_is_held_to_its_schema():
    good = {"code": "x", "count": 3, "items": '["fast"]', "note": "hi", "mode": "fast"}
    assert allows("Well. " + written("run", **good), strict=True)
    for wrong in ({"count": "three"}, {"items": '["slow"]'}, {"mode": "slow"}, {"other": 1}):
        assert not allows(written("run", **good | wrong), strict=True)
    assert not allows(written("run", count=3), strict=True)
