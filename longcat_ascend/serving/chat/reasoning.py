"""vLLM's reasoning parser for this model.

The model thinks only when the chat template ends the prompt with THINK, so a reply holds just the closing marker.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.logger import init_logger
from vllm.reasoning import ReasoningParser

from longcat_ascend.serving.chat.markers import ASSISTANT, THINK, THINK_END, Splitter

logger = init_logger(f"vllm.{__name__}")
_ENDS = (f"\n{THINK_END}", THINK_END)  # a line break on either side of the marker is layout


class _ThoughtReader:
    def __init__(self, thinking: bool) -> None:
        self._splitter = Splitter(*_ENDS)
        self._thinking = thinking
        self.answering = not thinking

    def feed(self, text: str, last: bool) -> tuple[str | None, str | None]:
        """The reasoning and the answer in this chunk."""
        thought, answer = [], []
        for piece in self._splitter.feed(text, last):
            if not self._thinking:
                answer.append(piece if self.answering else piece.removeprefix("\n"))
                self.answering = True
            elif piece in _ENDS:
                self._thinking = False
            else:
                thought.append(piece)
        return "".join(thought) or None, "".join(answer) or None


class LongcatReasoningParser(ReasoningParser):
    engine_based_streaming = True  # vLLM then calls finish_streaming, which gives back any held text
    reasoning_start_str = THINK
    reasoning_end_str = THINK_END

    def __init__(self, tokenizer: Any, *args: Any, **kwargs: Any) -> None:
        super().__init__(tokenizer, *args, **kwargs)
        self._start, self._end, self._turn = (self.vocab.get(marker) for marker in (THINK, THINK_END, ASSISTANT))
        if self._start is None or self._end is None:
            logger.warning_once("The tokenizer lacks %s or %s: reasoning stays in the content.", THINK, THINK_END)
            self._start = None
        # Stands until vLLM shows us the prompt.
        self._begin(thinking=bool((kwargs.get("chat_template_kwargs") or {}).get("enable_thinking")))

    def _begin(self, thinking: bool) -> None:
        self._asked_to_think = thinking
        self._reader = _ThoughtReader(thinking)

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        self._begin(thinking=not self.is_reasoning_end(prompt_token_ids))

    def adjust_request(self, request: Any) -> Any:
        if self._asked_to_think:
            request.skip_special_tokens = False  # the markers may be special tokens
        return request

    def is_reasoning_end(self, input_ids: Sequence[int]) -> bool:
        """True unless the last turn has an open thought. Structured output waits for this."""
        markers = (self._start, self._end, self._turn)
        latest = next((token for token in reversed(input_ids) if token in markers), -1)
        return latest != self._start

    def is_reasoning_end_streaming(self, input_ids: Sequence[int], delta_ids: Iterable[int]) -> bool:
        return self._end in delta_ids

    def has_engine_confirmed_reasoning_end(self) -> bool:
        return self._reader.answering

    def count_reasoning_tokens(self, token_ids: Sequence[int]) -> int:
        if not self._asked_to_think:
            return 0
        return token_ids.index(self._end) if self._end in token_ids else len(token_ids)

    def extract_content_ids(self, input_ids: list[int]) -> list[int]:
        return input_ids[input_ids.index(self._end) + 1 :] if self._end in input_ids else input_ids

    def extract_reasoning(self, model_output: str, request: Any) -> tuple[str | None, str | None]:
        return _ThoughtReader(self._asked_to_think).feed(model_output, last=True)

    def extract_reasoning_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
    ) -> DeltaMessage | None:
        return self._delta(delta_text, last=False)

    def finish_streaming(self) -> DeltaMessage | None:
        return self._delta("", last=True)

    def _delta(self, text: str, last: bool) -> DeltaMessage | None:
        thought, answer = self._reader.feed(text, last)
        return DeltaMessage(reasoning=thought, content=answer) if thought or answer else None
