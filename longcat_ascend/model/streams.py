"""Independent work on a second stream."""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import torch_npu

Result = TypeVar("Result")


@functools.cache
def _second_stream() -> "torch_npu.npu.Stream":
    return torch_npu.npu.Stream()


class SideStream(Generic[Result]):
    """Starts `work` at once; `result()` waits for it.

    It overlaps only in a graph. Eager steps are bound by the host's dispatch, which a second stream would add to.
    """

    def __init__(self, work: Callable[[], Result], overlap: bool) -> None:
        self._work = work  # holds the inputs, whose memory the main stream must not reuse before the wait
        second = _second_stream()  # made by the eager warm-up, so never inside a capture
        self._stream = second if overlap and torch_npu.npu.is_current_stream_capturing() else None
        if self._stream is None:
            self._result = work()
            return
        second.wait_stream(torch_npu.npu.current_stream())
        with torch_npu.npu.stream(second):
            self._result = work()

    def result(self) -> Result:
        if self._stream is not None:
            torch_npu.npu.current_stream().wait_stream(self._stream)
        return self._result
