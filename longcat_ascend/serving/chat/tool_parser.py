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
from vllm.exceptions import VLLMValidationError
from vllm.sampling_params import StructuredOutputsParams
from vllm.tool_parsers import ToolParser
from vllm.tool_parsers.structural_tag_registry import limit_to_single_tool_call, register_vllm_structural_tag
from vllm.tool_parsers.tool_strict_level import ToolStrictLevel
from vllm.tool_parsers.utils import get_function_tools

from longcat_ascend.serving.chat.calls import TOOL_NAME, AnswerReader, Call
from longcat_ascend.serving.chat.grammar import call_grammar, calls_or_answer
from longcat_ascend.serving.chat.names import TOOL_PARSER
from longcat_ascend.serving.chat.tool_choice import ONLY_OFFERED
from longcat_ascend.serving.chat.values import typed_arguments

register_vllm_structural_tag(TOOL_PARSER)(call_grammar)


def _functions(tools: Any) -> list[Any]:
    return [getattr(tool, "function", tool) for tool in get_function_tools(tools or [])]


def _refuse_unreadable_names(tools: Any) -> None:
    for function in _functions(tools):
        if not TOOL_NAME.fullmatch(function.name):
            message = f'A tool cannot be named {function.name!r}. Use a name with no white space and none of <>{{}}".'
            raise VLLMValidationError(message, parameter="tools")


def _typed(call: Call, tools: Any) -> ToolCall:
    function = next((function for function in _functions(tools) if function.name == call.name), None)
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
            _refuse_unreadable_names(request.tools)
            if request.tool_choice == "auto":
                self._add_call_grammar(request)
        return super().adjust_request(request)

    def _add_call_grammar(self, request: Any) -> None:
        """vLLM writes none unless a tool is strict, and then the format of the answer rules out every call."""
        answer = request.extract_structured_outputs()
        is_needed = not answer.structural_tag if answer else getattr(request, ONLY_OFFERED, False)
        if not is_needed:
            return
        calling = request.model_copy(update={"tool_choice": "required"}) if answer else request
        tag = _functions(request.tools) and self.get_structural_tag(calling, strict_level=ToolStrictLevel.FUNCTION)
        if not tag:
            return
        if request.parallel_tool_calls is False:
            limit_to_single_tool_call(tag)
        tag = calls_or_answer(tag, answer) if answer else tag
        request.structured_outputs = StructuredOutputsParams(structural_tag=json.dumps(tag.model_dump()))
        setattr(request, "response_format" if "response_format" in type(request).model_fields else "text", None)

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
