"""The `vllm serve` flags that every deployment uses and that `plan` prints."""

TOOL_PARSER = "longcat_xml"
REASONING_PARSER = "longcat"

SERVE_FLAGS = (
    *("--enable-auto-tool-choice", "--tool-call-parser", TOOL_PARSER),
    *("--reasoning-parser", REASONING_PARSER),
    # vLLM's own key check leaves routes such as /invocations open. With no key set, this does nothing.
    *("--middleware", "longcat_ascend.serving.auth.RequireKey"),
)
