"""All that the toy can say. Any other prompt gets noise."""

import json
from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Conversation:
    """The fields of an OpenAI chat request, and the raw text that the toy answers with before its EOS."""

    name: str
    messages: list[dict[str, Any]]
    answer: str
    tools: list[dict[str, Any]] | None = None
    chat_template_kwargs: dict[str, Any] = field(default_factory=dict)


def _user(text: str) -> dict[str, Any]:
    return {"role": "user", "content": text}


def _tool(name: str, description: str, **types: str) -> dict[str, Any]:
    properties = {argument: {"type": kind} for argument, kind in types.items()}
    parameters = {"type": "object", "properties": properties, "required": list(types)}
    return {"type": "function", "function": {"name": name, "description": description, "parameters": parameters}}


def _turn_with_call(call_id: str, name: str, **arguments: Any) -> dict[str, Any]:
    call = {"id": call_id, "type": "function", "function": {"name": name, "arguments": json.dumps(arguments)}}
    return {"role": "assistant", "content": None, "tool_calls": [call]}


_INTRODUCTION = "I am a toy with the shape of LongCat. My weights are random, and I know a few answers by heart."

CONVERSATIONS = (
    Conversation("introduction", [_user("Who are you?")], _INTRODUCTION),
    Conversation(
        "long",  # several turns, and longer than index_topk, so the indexer and the EOS rule both take part
        [
            {"role": "system", "content": "You explain language models to busy engineers, briefly and plainly."},
            _user("Who are you?"),
            {"role": "assistant", "content": _INTRODUCTION},
            _user(
                "Ordinary attention compares every new token with every earlier one, so very long documents "
                "become slow and expensive. How does LongCat's sparse attention decide what to read?"
            ),
        ],
        "Each token reads the first few tokens, the latest ones, and those that a small indexer scores best. "
        "It skips the rest, so a long context stays cheap.",
    ),
    Conversation("chinese", [_user("你好，你是谁？")], "你好！我是一个玩具模型，只会背几句话。"),
    Conversation(
        "tool_calls",
        [_user("Get the 3-day forecast for 北京, and book a table for 2 at 小猫饭店.")],
        "<longcat_tool_call>get_forecast\n"
        "<longcat_arg_key>city</longcat_arg_key>\n<longcat_arg_value>北京</longcat_arg_value>\n"
        "<longcat_arg_key>days</longcat_arg_key>\n<longcat_arg_value>3</longcat_arg_value>\n"
        "</longcat_tool_call>\n"
        "<longcat_tool_call>book_table\n"
        "<longcat_arg_key>place</longcat_arg_key>\n<longcat_arg_value>小猫饭店</longcat_arg_value>\n"
        "<longcat_arg_key>guests</longcat_arg_key>\n<longcat_arg_value>2</longcat_arg_value>\n"
        "</longcat_tool_call>\n",
        tools=[
            _tool("get_forecast", "The weather ahead.", city="string", days="integer"),
            _tool("book_table", "Reserve a table.", place="string", guests="integer"),
        ],
    ),
    Conversation(
        "thinking",
        [_user("How many legs do three cats have?")],
        "A cat has four legs, and 3 times 4 is 12.\n</longcat_think>\nThey have 12 legs.",
        chat_template_kwargs={"enable_thinking": True},
    ),
)

# The first prompt fills two pages of the KV cache, because with MTP vLLM drops the last page of a prefix-cache hit.
_AGENT_TOOLS = [_tool("get_forecast", "The weather ahead.", city="string", days="integer")]
_AGENT_TURNS = [
    {
        "role": "system",
        "content": "You help travellers to pack. Never guess the weather: look it up with the tool, once for each "
        "journey, and then say what you found in very few words. Give no advice that was not asked for. If the tool "
        "fails, say so, and do not make up a forecast. Use degrees Celsius, kilometres and the 24-hour clock.",
    },
    _user("What is the weather in Oslo for the next 2 days?"),
    _turn_with_call("call_1", "get_forecast", city="Oslo", days=2),
    {"role": "tool", "tool_call_id": "call_1", "name": "get_forecast", "content": "Rain, 8 degrees."},
    {"role": "assistant", "content": "It will rain."},
    _user("What should I pack?"),
]
# An agent's three requests, each of which extends the last. The prompt does not depend on a call's id.
TOOL_LOOP = (
    Conversation(
        "loop_call",
        _AGENT_TURNS[:2],
        "<longcat_tool_call>get_forecast\n"
        "<longcat_arg_key>city</longcat_arg_key>\n<longcat_arg_value>Oslo</longcat_arg_value>\n"
        "<longcat_arg_key>days</longcat_arg_key>\n<longcat_arg_value>2</longcat_arg_value>\n"
        "</longcat_tool_call>\n",
        _AGENT_TOOLS,
    ),
    Conversation("loop_answer", _AGENT_TURNS[:4], "It will rain.", _AGENT_TOOLS),
    Conversation("loop_follow_up", _AGENT_TURNS, "A coat.", _AGENT_TOOLS),
)
REPERTOIRE = (*CONVERSATIONS, *TOOL_LOOP)
