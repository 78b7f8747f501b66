"""vLLM's tool parser for this model. vLLM's own `longcat` parser reads the JSON calls of LongCat-Flash-Chat."""

import json
from collections.abc import Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import (
    DeltaFunctionCall,
    DeltaMessage,
    DeltaToolCall,
    ExtractedToolCallInformation,
    FunctionCall,
    ToolCall,
)
from vllm.tool_parsers import ToolParser
from vllm.tool_parsers.structural_tag_registry import register_vllm_structural_tag
from vllm.tool_parsers.utils import get_function_tools

from longcat_ascend.serving.chat.calls import AnswerReader, Call
from longcat_ascend.serving.chat.grammar import call_grammar
from longcat_ascend.serving.chat.names import TOOL_PARSER
from longcat_ascend.serving.chat.values import typed_arguments

register_vllm_structural_tag(TOOL_PARSER)(call_grammar)


def _typed(call: Call, tools: Any) -> ToolCall:
    functions = (getattr(tool, "function", tool) for tool in get_function_tools(tools or []))
    function = next((function for function in functions if function.name == call.name), None)
    arguments = typed_arguments(call, function and function.parameters, strict=bool(function and function.strict))
    return ToolCall(function=FunctionCall(name=call.name, arguments=json.dumps(arguments, ensure_ascii=False)))


def _text_and_calls(items: Sequence[str | Call], tools: Any) -> tuple[str | None, list[ToolCall]]:
    text = "".join(item for item in items if isinstance(item, str))
    return text or None, [_typed(item, tools) for item in items if isinstance(item, Call)]


class LongcatToolParser(ToolParser):
    structural_tag_model = TOOL_PARSER
    supports_required_and_named = False  # that is, forced calls are XML too, not vLLM's JSON
    engine_based_streaming = True  # vLLM then calls finish_streaming, without which a cut-off call would be lost

    def __init__(self, tokenizer: Any, tools: Any = None) -> None:
        super().__init__(tokenizer, tools)
        self._reader = AnswerReader()
        self._calls_streamed = 0

    def adjust_request(self, request: Any) -> Any:
        if may_call(request):
            request.skip_special_tokens = False  # the markers may be special tokens
        return super().adjust_request(request)

    def extract_tool_calls(self, model_output: str, request: Any) -> ExtractedToolCallInformation:
        items = AnswerReader().feed(model_output, last=True) if may_call(request) else [model_output]
        text, calls = _text_and_calls(items, request.tools)
        return ExtractedToolCallInformation(tools_called=bool(calls), tool_calls=calls, content=text)

    def extract_tool_calls_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
        request: Any,
    ) -> DeltaMessage | None:
        items = self._reader.feed(delta_text, last=False) if may_call(request) else [delta_text]
        return self._delta(items, request.tools)

    def finish_streaming(self) -> DeltaMessage | None:
        return self._delta(self._reader.feed("", last=True), self.tools)

    def _delta(self, items: Sequence[str | Call], tools: Any) -> DeltaMessage | None:
        text, calls = _text_and_calls(items, tools)
        if not calls:
            return DeltaMessage(content=text) if text else None
        deltas = [
            DeltaToolCall(
                index=index,
                id=call.id,
                type="function",
                function=DeltaFunctionCall(name=call.function.name, arguments=call.function.arguments),
            )
            for index, call in enumerate(calls, self._calls_streamed)
        ]
        self._calls_streamed += len(calls)
        return DeltaMessage(content=text, tool_calls=deltas)


def may_call(request: Any) -> bool:
    return bool(request.tools) and request.tool_choice != "none"
