"""The chat APIs: what a request needs before the template sees it, and the parsers of tool calls and reasoning."""

from longcat_ascend.serving.chat.names import REASONING_PARSER, TOKENIZER_MODE, TOOL_PARSER


def register_parsers() -> None:
    """Make the parsers and the renderer known by name. Their modules load only when vLLM asks for them."""
    from vllm.reasoning import ReasoningParserManager
    from vllm.renderers.registry import RENDERER_REGISTRY
    from vllm.tokenizers.registry import TokenizerRegistry
    from vllm.tool_parsers import ToolParserManager

    ToolParserManager.register_lazy_module(TOOL_PARSER, f"{__name__}.tool_parser", "LongcatToolParser")
    ReasoningParserManager.register_lazy_module(REASONING_PARSER, f"{__name__}.reasoning", "LongcatReasoningParser")
    if TOKENIZER_MODE not in RENDERER_REGISTRY.renderers:  # vLLM picks a renderer by the tokenizer mode
        TokenizerRegistry.register(TOKENIZER_MODE, *TokenizerRegistry.tokenizers["hf"])
        RENDERER_REGISTRY.register(TOKENIZER_MODE, f"{__name__}.renderer", "LongcatRenderer")
