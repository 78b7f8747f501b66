"""Turns OpenAI's `allowed_tools`, which vLLM does not act on, into a shorter list of tools and a plain mode."""

from typing import Any

from vllm.exceptions import VLLMValidationError
from vllm.tool_parsers.utils import flat_namespace_tool_name

# A field that we add to the request, for the tool parser: the model may know other tools from earlier turns.
ONLY_OFFERED = "longcat_only_offered_tools"


def resolve_tool_choice(body: dict[str, Any]) -> None:
    choice = body.get("tool_choice")
    if not isinstance(choice, dict) or choice.get("type") in (None, "function", "custom"):
        return
    match choice["type"], choice.get("allowed_tools", choice):  # Chat Completions nests it
        case "allowed_tools", {"mode": "auto" | "required" as mode, "tools": list(allowed)}:
            _keep_only(body, {_name(tool) for tool in allowed})
            body |= {"tool_choice": mode, ONLY_OFFERED: True}
        case _:
            raise VLLMValidationError(
                'Give "auto", "required", "none", a function, or allowed_tools with its mode and its tools.',
                parameter="tool_choice",
            )


def _keep_only(body: dict[str, Any], allowed: set[str]) -> None:
    found: set[str] = set()

    def is_allowed(*names: str) -> bool:
        found.update(names)
        return not allowed.isdisjoint(names)

    def kept(tool: Any) -> Any:
        match tool:
            case {"type": "namespace", "name": str(space), "tools": list(members)}:
                names = [(space, name, flat_namespace_tool_name(space, name)) for name in map(_name, members)]
                members = [member for member, own in zip(members, names, strict=True) if is_allowed(*own)]
                return members and tool | {"tools": members}
        return is_allowed(_name(tool)) and tool

    items = body["input"] if isinstance(body.get("input"), list) else []  # some kinds of item declare tools
    for holder in (body, *items):
        if isinstance(holder, dict) and isinstance(holder.get("tools"), list):
            holder["tools"] = list(filter(None, map(kept, holder["tools"])))
    if missing := allowed - found:
        raise VLLMValidationError(f"The allowed tool {min(missing)!r} is not among the tools.", parameter="tool_choice")


def _name(tool: Any) -> str:
    """A built-in tool has only a type."""
    match tool:
        case {"function": {"name": str(name)}} | {"name": str(name)} | {"type": str(name)}:
            return name
    raise VLLMValidationError("A tool has neither a name nor a type.", parameter="tools")
