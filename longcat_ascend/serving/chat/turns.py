"""Converts or refuses the roles and parts that vLLM or the template would drop without a word."""

from typing import Any

from vllm.exceptions import VLLMValidationError

Record = dict[str, Any]

_ROLES = ("system", "developer", "user", "assistant", "tool")
_FAILED = "The tool call failed."
# The blocks that vLLM reads, by what holds them. In the other two APIs it refuses an unknown part by itself.
_ANTHROPIC_BLOCKS = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use", "tool_result"),
    "tool_result": ("text", "tool_reference"),
}


def check_role(role: Any) -> None:
    if role not in _ROLES:
        raise VLLMValidationError(f"The model has no role {role!r}. Use one of: {', '.join(_ROLES)}.")


def keep_openai_turn(turn: Record, is_responses: bool) -> None:
    if turn.get("role") == "function":  # the form that came before tools
        turn.update(role="tool", tool_call_id=turn.get("tool_call_id", ""))
    check_role(turn.get("role", "user"))
    if isinstance(call := turn.pop("function_call", None), dict) and not turn.get("tool_calls"):
        function = call | {"arguments": call.get("arguments") or "{}"}
        turn["tool_calls"] = [{"type": "function", "id": "", "function": function}]
    if turn.get("tool_calls") and turn.get("role") != "assistant":
        raise VLLMValidationError("Only a message with the role 'assistant' can hold tool calls.")
    if is_responses and turn.get("role") == "assistant":
        _join(turn, "content", "output_text")
    elif is_responses and turn.get("type") == "reasoning":
        _join(turn, "content", "reasoning_text")
        _join(turn, "summary", "summary_text")


def keep_anthropic_blocks(blocks: Any, holder: str) -> None:
    if not isinstance(blocks, list) or holder not in _ANTHROPIC_BLOCKS:
        return
    for index, block in enumerate(blocks):
        match block:
            case {"type": "search_result", "content": list(parts)}:
                heading = [str(block[name]) for name in ("title", "source") if name in block]
                blocks[index] = {"type": "text", "text": "\n".join([*heading, *map(_text, parts)])}
            case dict() if block.get("type") not in _ANTHROPIC_BLOCKS[holder]:
                raise _unreadable(block)
            case {"type": "tool_result"}:
                keep_anthropic_blocks(block.get("content"), "tool_result")
                if block.get("is_error") is True:
                    block["content"] = _as_failure(block.get("content", ""))


def _as_failure(content: Any) -> Any:
    """vLLM drops `is_error`, and the template has no place for it but the result's text."""
    if isinstance(content, list):
        return [{"type": "text", "text": _FAILED}, *content]
    if isinstance(content, str):
        return f"{_FAILED}\n{content}" if content else _FAILED
    return content  # vLLM says what is wrong with it


def _join(item: Record, field: str, kind: str) -> None:
    """Of these parts, vLLM reads only the first one's text."""
    if isinstance(parts := item.get(field), list) and parts:
        item[field] = [{"type": kind, "text": "\n".join(map(_text, parts))}]
        if kind == "output_text":
            item[field][0]["annotations"] = []


def _text(part: Any) -> str:
    match part:
        case str(text) | {"text": str(text)} | {"refusal": str(text)}:
            return text
    raise _unreadable(part)


def _unreadable(part: Any) -> VLLMValidationError:
    kind = part.get("type") if isinstance(part, dict) else None
    return VLLMValidationError(f"The model cannot be shown a part of type {kind!r} where it stands. Send it as text.")
