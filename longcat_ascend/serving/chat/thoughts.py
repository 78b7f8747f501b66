"""Splits a reply into its thought and its answer, as it arrives."""

from collections.abc import Callable

from longcat_ascend.serving.chat.calls import Call, CallReader
from longcat_ascend.serving.chat.markers import THINK_END, Splitter

_ENDS = (f"\n{THINK_END}", THINK_END)  # a line break next to either marker of a thought is layout


class ThoughtReader:
    """A call in a thought is held back. If more follows, it was only a draft; if the reply ends there, it is a call."""

    def __init__(self, thinking: bool, at_marker: bool) -> None:
        """`at_marker`: the prompt ends with THINK itself, and the model writes the line break after it."""
        self._splitter, self._call_reader = Splitter(*_ENDS), CallReader()
        self._thinking, self._at_marker = thinking, at_marker
        self.answering = not thinking
        self._thought: list[str] = []
        self._answer: list[str] = []
        self._calls: list[str] = []

    def feed(self, text: str) -> tuple[str, str]:
        """The thought and the answer in this chunk."""
        self._read(text, last=False)
        return self._take()

    def finish(self, text: str, may_end_with: Callable[[str], bool]) -> tuple[str, str, str]:
        """As `feed`, for the last chunk. The third text holds the calls with which the thought ended the reply."""
        self._read(text, last=True)
        self._think("", last=True)
        if self._calls and may_end_with(calls := "".join(self._calls)):
            self._calls, self._answer = [], []
            return *self._take(), calls
        self._begin_answer()
        return *self._take(), ""

    def _read(self, text: str, last: bool) -> None:
        for piece in self._splitter.feed(text, last):
            if not self._thinking:
                self._answer.append(piece)
                if not (self._calls and piece.isspace()):
                    self._begin_answer()
            elif piece in _ENDS:
                self._think("", last=True)
                self._thinking = False
            else:
                self._think(piece.removeprefix("\n") if self._at_marker else piece, last=False)
                self._at_marker = False

    def _think(self, text: str, last: bool) -> None:
        for item in self._call_reader.feed(text, last):
            if isinstance(item, Call):
                self._calls.append(item.text)
            elif self._calls and item.isspace():
                self._calls.append(item)
            else:
                self._thought += [*self._calls, item]
                self._calls = []

    def _begin_answer(self) -> None:
        if not self.answering:
            self._thought += self._calls
            self._calls, self._answer, self.answering = [], ["".join(self._answer).removeprefix("\n")], True

    def _take(self) -> tuple[str, str]:
        thought, self._thought = "".join(self._thought), []
        if not self.answering:
            return thought, ""
        answer, self._answer = "".join(self._answer), []
        return thought, answer
