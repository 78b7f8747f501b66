"""Prepares a chat request's JSON before vLLM validates it, alike for the three APIs."""

from collections.abc import Iterator
from typing import Any

from starlette.requests import Request
from vllm.exceptions import VLLMValidationError

from longcat_ascend.serving.chat.schemas.document import no_parameters
from longcat_ascend.serving.chat.tool_choice import resolve_tool_choice
from longcat_ascend.serving.chat.turns import Record, keep_anthropic_blocks, keep_openai_turn

_THINKS = {"enabled": True, "adaptive": True, "disabled": False, "between_tools": False}
# The fields under which records nest. Schemas and arguments are the user's own data, and stay as they are.
_NESTING = ("messages", "system", "content", "summary", "output", "tools", "tool_calls", "function")
_EMPTY_BY_TYPE = {
    **dict.fromkeys(("text", "input_text", "output_text", "reasoning_text", "summary_text"), {"text": ""}),
    "function_call": {"arguments": "{}"},
    "function_call_output": {"output": ""},
}
_MEDIA = {
    "an image": ("image", "image_url", "input_image", "image_embeds"),
    "audio": ("audio_url", "input_audio", "audio_embeds"),
    "a video": ("video_url", "video_embeds"),
    "a file": ("file", "input_file", "document"),
}


async def prepare_body(request: Request) -> None:
    """A dependency of every route. Starlette keeps the parsed body, so vLLM sees what is changed here."""
    if request.method != "POST" or "json" not in request.headers.get("content-type", "").lower():
        return
    try:
        body = await request.json()
    except ValueError:
        return  # the route says what is wrong with it
    if isinstance(body, dict) and ("messages" in body or "input" in body):
        is_anthropic = "/v1/messages" in request.url.path
        for field, record in _records(body):
            _fill_in(field, record, is_anthropic)
            if field in ("content", "system", "output", "input"):
                _refuse_media(record)
        prepare = _prepare_anthropic if is_anthropic else _prepare_openai
        prepare(body)
        _switch_thinking(body, is_anthropic)


def _prepare_anthropic(body: Record) -> None:
    keep_anthropic_blocks(body.get("system"), "system")
    for field, record in _records(body):
        if field == "messages":
            keep_anthropic_blocks(record.get("content"), str(record.get("role")))


def _prepare_openai(body: Record) -> None:
    if body.get("functions"):
        raise VLLMValidationError('The model would not see these. Send them as "tools".', parameter="functions")
    for field, record in _records(body):
        if field in ("messages", "input"):
            keep_openai_turn(record, is_responses=field == "input")
    resolve_tool_choice(body)


def _records(body: Record) -> Iterator[tuple[str, Record]]:
    """The request, its messages, their parts and its tools, each with the field that holds it."""
    pending: list[tuple[str, Any]] = [("input", body.get("input")), ("", body)]
    while pending:
        field, item = pending.pop()
        if isinstance(item, list):
            pending += [(field, element) for element in item]
        elif isinstance(item, dict):
            yield field, item
            pending += [(inner, item[inner]) for inner in _NESTING if inner in item]


def _fill_in(field: str, record: Record, is_anthropic: bool) -> None:
    """Null means absent, and an absent field that vLLM insists on is empty."""
    for name in [name for name, value in record.items() if value is None]:
        del record[name]
    empty: Record = _EMPTY_BY_TYPE.get(str(record.get("type")), {})
    if "role" in record:
        empty = {"content": ""}
    elif field == "tools" and is_anthropic:
        empty = {"input_schema": no_parameters()}
    elif field == "tool_calls" and isinstance(function := record.get("function"), dict):
        empty = {"type": "function", "id": ""}
        function["arguments"] = function.get("arguments") or "{}"
    record.update(empty | record)


def _refuse_media(part: Record) -> None:
    for medium, types in _MEDIA.items():
        if part.get("type") in types or ("type" not in part and not part.keys().isdisjoint(types)):
            raise VLLMValidationError(f"The request holds {medium}, but this server reads only text. Leave it out.")


def _switch_thinking(body: Record, is_anthropic: bool) -> None:
    """The template's own switch, if the request sets it, wins."""
    if (thinking := body.get("thinking")) is None:
        return
    if not isinstance(thinking, dict) or str(thinking.get("type")) not in _THINKS:
        raise VLLMValidationError('Write {"type": "enabled"} or {"type": "disabled"}.', parameter="thinking")
    variables: Record = {"enable_thinking": _THINKS[thinking["type"]]}
    if (budget := thinking.get("budget_tokens")) is not None:
        if type(budget) is not int or budget < 1:
            raise VLLMValidationError("Give a positive whole number.", parameter="thinking.budget_tokens")
        variables["thinking_budget"] = budget
        if "messages" in body and not is_anthropic:
            body.setdefault("thinking_token_budget", budget)
    elif thinking["type"] == "enabled":
        thinking["type"] = "adaptive"  # Anthropic's name for thinking with no budget
    if isinstance(chosen := body.get("chat_template_kwargs", {}), dict):
        body["chat_template_kwargs"] = variables | {name: value for name, value in chosen.items() if value is not None}
