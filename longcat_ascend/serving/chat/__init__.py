"""Parsers for the model's XML tool calls and its reasoning."""

from longcat_ascend.spec.serve_flags import REASONING_PARSER, TOOL_PARSER


def register_parsers() -> None:
    """Make the parsers known by name. Their modules load only if a server asks for them."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.tool_parsers import ToolParserManager

    ToolParserManager.register_lazy_module(TOOL_PARSER, f"{__name__}.tool_parser", "LongcatToolParser")
    ReasoningParserManager.register_lazy_module(REASONING_PARSER, f"{__name__}.reasoning", "LongcatReasoningParser")
