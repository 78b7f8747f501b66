"""The names under which vLLM knows our chat parts. All are on by default."""

TOOL_PARSER = "longcat_xml"
REASONING_PARSER = "longcat"
TOKENIZER_MODE = "longcat"
KEY_CHECK = "longcat_ascend.serving.auth.RequireKey"

SERVE_FLAGS = (
    *("--enable-auto-tool-choice", "--tool-call-parser", TOOL_PARSER),
    *("--reasoning-parser", REASONING_PARSER),
    *("--middleware", KEY_CHECK),
)
