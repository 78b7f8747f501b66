"""The markers in the model's replies, and a splitter that finds them wherever a stream is cut."""

import re

ASSISTANT = "<longcat_assistant>"
THINK, THINK_END = "<longcat_think>", "</longcat_think>"
CALL, CALL_END = "<longcat_tool_call>", "</longcat_tool_call>"
KEY, KEY_END = "<longcat_arg_key>", "</longcat_arg_key>"
VALUE, VALUE_END = "<longcat_arg_value>", "</longcat_arg_value>"


class Splitter:
    """Cuts a stream into pieces, each a whole marker or plain text. Holds back what may yet become a marker."""

    def __init__(self, *markers: str) -> None:
        self._marker = re.compile(f"({'|'.join(map(re.escape, markers))})")
        beginnings = sorted({marker[:length] for marker in markers for length in range(1, len(marker))})
        self._unfinished = re.compile(f"(?:{'|'.join(map(re.escape, beginnings))})?\\Z")
        self._longest = max(map(len, markers))
        self._held = ""

    def feed(self, text: str, last: bool) -> list[str]:
        *pieces, tail = self._marker.split(self._held + text)
        unfinished = None if last else self._unfinished.search(tail, max(0, len(tail) - self._longest))
        self._held = unfinished.group() if unfinished else ""
        return [piece for piece in (*pieces, tail.removesuffix(self._held)) if piece]
