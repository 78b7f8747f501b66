"""The markers in the model's replies, and a splitter that finds them wherever a stream is cut."""

from vllm.parser.engine.incremental_lexer import IncrementalLexer, terminals_from_literals

ASSISTANT = "<longcat_assistant>"
THINK, THINK_END = "<longcat_think>", "</longcat_think>"
CALL, CALL_END = "<longcat_tool_call>", "</longcat_tool_call>"
KEY, KEY_END = "<longcat_arg_key>", "</longcat_arg_key>"
VALUE, VALUE_END = "<longcat_arg_value>", "</longcat_arg_value>"


class Splitter:
    """Cuts a stream into pieces, each a whole marker or plain text. Holds back what may yet become a marker."""

    def __init__(self, *markers: str) -> None:
        self._lexer = IncrementalLexer(terminals_from_literals({"marker": markers}))

    def feed(self, text: str, last: bool) -> list[str]:
        tokens = self._lexer.feed(text) + (self._lexer.flush() if last else [])
        return [token.value for token in tokens if token.value]
