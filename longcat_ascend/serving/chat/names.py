"""The names under which vLLM knows our chat parts. All are on by default."""

TOOL_PARSER = "longcat_xml"
REASONING_PARSER = "longcat"
TOKENIZER_MODE = "longcat"
KEY_CHECK = "longcat_ascend.serving.auth.RequireKey"
