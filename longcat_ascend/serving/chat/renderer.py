"""Gives the chat template every field that it reads. LongCat's templates fail on one that is absent or null."""

import dataclasses
from typing import Any

from vllm.renderers.hf import HfRenderer
from vllm.renderers.params import ChatParams

from longcat_ascend.serving.chat.schemas.document import no_parameters
from longcat_ascend.serving.chat.turns import check_role


class LongcatRenderer(HfRenderer):
    """vLLM has turned a request of any API into OpenAI's chat messages by the time that it calls these."""

    def render_messages(self, messages: list[Any], params: ChatParams) -> Any:
        return super().render_messages(_with_named_results(messages), _with_whole_tools(params))

    async def render_messages_async(self, messages: list[Any], params: ChatParams) -> Any:
        return await super().render_messages_async(_with_named_results(messages), _with_whole_tools(params))


def _with_named_results(messages: list[Any]) -> list[Any]:
    """Clients tie a result to its call by an id, which the model never sees. It goes by the tool's name."""
    names: dict[str | None, str] = {}
    named = []
    for message in messages:
        check_role(message["role"])  # a batch file or a script has met no check of the HTTP server's
        if calls := message.get("tool_calls"):
            message = message | {"tool_calls": list(calls)}  # pydantic may have left an iterator
            names |= {call.get("id"): call["function"]["name"] for call in message["tool_calls"] if "function" in call}
        if message["role"] == "tool" and not message.get("name"):
            message = message | {"name": names.get(message.get("tool_call_id"), "")}
        named.append(message)
    return named


def _with_whole_tools(params: ChatParams) -> ChatParams:
    if not (tools := params.chat_template_kwargs.get("tools")):
        return params
    variables = params.chat_template_kwargs | {"tools": [_whole_tool(tool) for tool in tools]}
    return dataclasses.replace(params, chat_template_kwargs=variables)


def _whole_tool(tool: Any) -> Any:
    if not isinstance(tool, dict) or not isinstance(function := tool.get("function"), dict):
        return tool
    description, parameters = function.get("description") or "", function.get("parameters") or no_parameters()
    function = function | {"description": description, "parameters": parameters}
    return tool | {"type": tool.get("type") or "function", "function": function}
