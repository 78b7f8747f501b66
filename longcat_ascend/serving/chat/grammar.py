"""The grammar that holds the model to its own call syntax, for `tool_choice` and for strict tools."""

from dataclasses import replace
from typing import Any

from vllm import SamplingParams
from vllm.exceptions import VLLMValidationError
from vllm.parser.abstract_parser import structured_outputs_to_format
from vllm.sampling_params import StructuredOutputsParams
from vllm.v1.structured_output.backend_xgrammar import validate_xgrammar_grammar
from xgrammar import Grammar, StructuralTag
from xgrammar import structural_tag as formats

from longcat_ascend.serving.chat.markers import CALL, CALL_END
from longcat_ascend.serving.chat.schemas.document import SchemaDocument, SchemaError, no_parameters
from longcat_ascend.serving.chat.schemas.ebnf import accepts
from longcat_ascend.serving.chat.schemas.rules import ANY_ARGUMENTS, Form, write_grammar


def call_grammar(tools: list[Any], _builtin_tools: list[Any], tool_choice: str, *_: Any) -> StructuralTag:
    calls = [_call(tool.function) for tool in tools]
    if tool_choice == "auto":
        return StructuralTag(format=formats.TriggeredTagsFormat(triggers=[CALL], tags=calls))
    only_calls = formats.TagsWithSeparatorFormat(
        tags=calls, separator="\n", at_least_one=True, stop_after_first=tool_choice == "forced"
    )
    last_line_break = formats.OptionalFormat(content=formats.ConstStringFormat(value="\n"))
    return StructuralTag(format=formats.SequenceFormat(elements=[only_calls, last_line_break]))


def calls_or_answer(calls: StructuralTag, answer: StructuredOutputsParams) -> StructuralTag:
    try:
        validate_xgrammar_grammar(SamplingParams(structured_outputs=replace(answer)))  # it edits what it is given
    except (TypeError, ValueError, VLLMValidationError) as error:
        message = f"The format of the answer cannot be combined with tools. Change it, or drop the tools: {error}"
        raise VLLMValidationError(message) from None
    return StructuralTag(format=formats.OrFormat(elements=[calls.format, structured_outputs_to_format(answer)]))


def request_allows(request: Any, calls: str) -> bool:
    grammar = request.structured_outputs and request.structured_outputs.structural_tag
    return not grammar or accepts(Grammar.from_structural_tag(grammar), calls)


def _call(function: Any) -> formats.TagFormat:
    arguments = formats.GrammarFormat(grammar=_arguments(function))
    return formats.TagFormat(begin=f"{CALL}{function.name}\n", content=arguments, end=CALL_END)


def _arguments(function: Any) -> str:
    if not function.strict:
        return ANY_ARGUMENTS
    try:
        return write_grammar(SchemaDocument(function.parameters or no_parameters()).root, Form.ARGUMENTS)
    except SchemaError as error:
        message = f'The schema of the tool {function.name!r} cannot be enforced: {error}. Change it, or drop "strict".'
        raise VLLMValidationError(message, parameter="tools") from None
