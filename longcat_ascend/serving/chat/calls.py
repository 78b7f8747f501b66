"""Reads tool calls out of a reply as it arrives. A call is:

    CALL name, then for each argument KEY key KEY_END VALUE value VALUE_END, then CALL_END

Values are not escaped, so VALUE_END closes one only if KEY or CALL_END comes next.

vLLM's parser engine lends its lexer. Its state machine cannot do this job: it sends a call's name before the call is
whole, so it cannot give a cut-off call back as text, and it ends a call at any CALL_END, even inside a value.
"""

import re
from dataclasses import dataclass

from longcat_ascend.serving.chat.markers import CALL, CALL_END, KEY, KEY_END, VALUE, VALUE_END, Splitter

# The reader's state is the last marker that it accepted.
_MAY_FOLLOW = {
    CALL: (KEY, CALL_END),
    KEY: (KEY_END,),
    KEY_END: (VALUE,),
    VALUE: (VALUE_END,),
    VALUE_END: (KEY, CALL_END),
}
_MARKERS = (*_MAY_FOLLOW, CALL_END)
TOOL_NAME = re.compile(r'[^\s<>{}"]+')


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, str]
    text: str  # as it was written, with its markers


class CallReader:
    """Turns chunks into text and calls. A call is given only once it is whole; if it never is, it is given as text."""

    def __init__(self) -> None:
        self._splitter = Splitter(*_MARKERS)
        self._fields: list[list[str]] = []  # of the open call: each is a marker and the pieces after it
        self._out: list[str | Call] = []

    def feed(self, text: str, last: bool) -> list[str | Call]:
        for piece in self._splitter.feed(text, last):
            self._read(piece)
        if last:
            self._give_up_call()
        out, self._out = self._out, []
        return out

    def _read(self, piece: str) -> None:
        if not self._fields:
            if piece == CALL:
                self._fields.append([CALL])
            else:
                self._out.append(piece)
            return
        state = self._fields[-1][0]
        if piece in _MAY_FOLLOW[state]:
            self._fields.append([piece])
            if piece == CALL_END:
                self._close_call()
        elif state == VALUE or piece.isspace() or (state in (CALL, KEY) and piece not in _MARKERS):
            self._fields[-1].append(piece)
        elif state == VALUE_END:  # that marker was part of the value after all
            false_end = self._fields.pop()
            self._fields[-1] += false_end
            self._read(piece)
        else:
            self._give_up_call()
            self._read(piece)

    def _close_call(self) -> None:
        def texts(marker: str) -> list[str]:
            return ["".join(field[1:]) for field in self._fields if field[0] == marker]

        name, keys = texts(CALL)[0].strip(), [key.strip() for key in texts(KEY)]
        if not TOOL_NAME.fullmatch(name) or not all(keys) or len(set(keys)) < len(keys):
            self._give_up_call()
            return
        self._out.append(Call(name, dict(zip(keys, texts(VALUE), strict=True)), self._take_text()))

    def _give_up_call(self) -> None:
        if self._fields:
            self._out.append(self._take_text())

    def _take_text(self) -> str:
        fields, self._fields = self._fields, []
        return "".join(piece for field in fields for piece in field)


class AnswerReader:
    """As CallReader, but drops white space that only lays out calls."""

    def __init__(self) -> None:
        self._reader = CallReader()
        self._blanks: list[str] = []  # layout, unless text joins them
        self._in_text = self._found_call = False

    def feed(self, text: str, last: bool) -> list[str | Call]:
        out: list[str | Call] = []
        for item in self._reader.feed(text, last):
            if isinstance(item, Call):
                out.append(item)
                self._blanks, self._in_text, self._found_call = [], False, True
            elif self._in_text or not item.isspace():
                out += [*self._blanks, item]
                self._blanks, self._in_text = [], True
            else:
                self._blanks.append(item)
        if last and not self._found_call:
            out += self._blanks
            self._blanks = []
        return out
