"""Reads tool calls out of a reply as it arrives. A call is:

    CALL name, then for each argument KEY key KEY_END VALUE value VALUE_END, then CALL_END

Values are not escaped, so VALUE_END closes one only if KEY or CALL_END comes next.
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
_NAME = re.compile(r'[^\s<>{}"]+')


@dataclass(frozen=True)
class Call:
    name: str
    arguments: dict[str, str]


class CallReader:
    """Turns chunks into text and calls. A call is given only once it is whole; if it never is, it is given as text."""

    def __init__(self) -> None:
        self._splitter = Splitter(*_MARKERS)
        self._fields: list[list[str]] = []  # of the open call: each is a marker and the pieces after it
        self._blanks: list[str] = []  # white space that is only layout if no text joins it
        self._in_text = False
        self._found_call = False
        self._out: list[str | Call] = []

    def feed(self, text: str, last: bool) -> list[str | Call]:
        for piece in self._splitter.feed(text, last):
            self._read(piece)
        if last:
            self._give_up_call()
            if not self._found_call:
                self._out += self._blanks
        out, self._out = self._out, []
        return out

    def _read(self, piece: str) -> None:
        if not self._fields:
            if piece == CALL:
                self._fields.append([CALL])
            else:
                self._give_text(piece)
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
        if not _NAME.fullmatch(name) or not all(keys) or len(set(keys)) < len(keys):
            self._give_up_call()
            return
        self._out.append(Call(name, dict(zip(keys, texts(VALUE), strict=True))))
        self._fields, self._blanks, self._in_text, self._found_call = [], [], False, True

    def _give_up_call(self) -> None:
        if self._fields:
            self._give_text("".join(piece for field in self._fields for piece in field))
            self._fields = []

    def _give_text(self, text: str) -> None:
        self._blanks.append(text)
        if self._in_text or not text.isspace():
            self._out += self._blanks
            self._blanks, self._in_text = [], True
