"""vLLM's reasoning parser for this model.

The model thinks only when the chat template ends the prompt with THINK, so a reply holds just the closing marker.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from vllm.entrypoints.generate.base.protocol import DeltaMessage
from vllm.logger import init_logger
from vllm.reasoning import ReasoningParser

from longcat_ascend.serving.chat.grammar import request_allows
from longcat_ascend.serving.chat.markers import ASSISTANT, THINK, THINK_END
from longcat_ascend.serving.chat.thoughts import ThoughtReader
from longcat_ascend.serving.chat.tool_parser import LongcatToolParser, may_call

logger = init_logger(f"vllm.{__name__}")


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
        self._request: Any = None
        # Stands until vLLM shows us the prompt.
        self._begin(thinking=bool((kwargs.get("chat_template_kwargs") or {}).get("enable_thinking")))

    def _begin(self, thinking: bool, at_marker: bool = False) -> None:
        self._asked_to_think, self._at_marker = thinking, at_marker
        self._reader = ThoughtReader(thinking, at_marker)

    def set_prompt_token_ids(self, prompt_token_ids: Sequence[int]) -> None:
        thinking = not self.is_reasoning_end(prompt_token_ids)
        self._begin(thinking, at_marker=thinking and prompt_token_ids[-1] == self._start)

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
        reader = ThoughtReader(self._asked_to_think, self._at_marker)
        thought, answer, calls = reader.finish(model_output, lambda calls: _may_end_with(calls, request))
        return thought or None, answer + calls or None

    def extract_reasoning_streaming(
        self,
        previous_text: str,
        current_text: str,
        delta_text: str,
        previous_token_ids: Sequence[int],
        current_token_ids: Sequence[int],
        delta_token_ids: Sequence[int],
    ) -> DeltaMessage | None:
        return _delta(*self._reader.feed(delta_text))

    def get_streaming_fallback_content(self, _text: str, request: Any) -> None:
        """If a stream ends with no answer, vLLM calls this before `finish_streaming`, which gets no request."""
        self._request = request

    def finish_streaming(self) -> DeltaMessage | None:
        thought, answer, calls = self._reader.finish("", lambda calls: _may_end_with(calls, self._request))
        if not calls:
            return _delta(thought, answer)
        tool_parser = LongcatToolParser(self.model_tokenizer)  # vLLM's own is not fed once the stream has ended
        delta = tool_parser.extract_tool_calls_streaming("", calls, calls, [], [], [], self._request)
        return delta and delta.model_copy(update={"reasoning": thought or None})


def _may_end_with(calls: str, request: Any) -> bool:
    """No grammar binds a thought, so calls written there are held to the request's grammar afterwards."""
    return may_call(request) and request_allows(request, calls.rstrip())


def _delta(thought: str, answer: str) -> DeltaMessage | None:
    return DeltaMessage(reasoning=thought or None, content=answer or None) if thought or answer else None
