"""Independent work on a second stream, used as Huawei's recipe for LongCat-Flash-Lite uses it.

Two ops that each wait for all of their cores can deadlock if they run at once. So the streams divide the cores, as in
the recipe, and they overlap only in decode steps, whose ops are too small to use all.
"""

import functools
from collections.abc import Callable
from typing import Generic, TypeVar

import torch_npu
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available

Result = TypeVar("Result")


class SideStream(Generic[Result]):
    """Starts `work`, which must hold no collective, on a `share` of the cores, until `result()` waits for it."""

    def __init__(self, work: Callable[[], Result], overlap: bool, share: float = 1 / 3) -> None:
        self._work = work  # holds the inputs, whose memory the main stream must not reuse before the wait
        side = _side_stream() if overlap else None  # made by the eager warm-up, so never inside a capture
        self._stream = side if overlap and _is_capturing_a_decode_step() else None
        if self._stream is None:
            self._result = work()
            return
        main = torch_npu.npu.current_stream()
        side_cores, main_cores = _shares(share)
        torch_npu.npu.set_stream_limit(self._stream, *side_cores)
        self._stream.wait_stream(main)
        try:
            with torch_npu.npu.stream(self._stream):
                self._result = work()
        finally:  # torch_npu hands out its streams again and again
            torch_npu.npu.reset_stream_limit(self._stream)
        torch_npu.npu.set_stream_limit(main, *main_cores)

    def result(self) -> Result:
        if self._stream is not None:
            main = torch_npu.npu.current_stream()
            main.wait_stream(self._stream)
            torch_npu.npu.reset_stream_limit(main)
        return self._result


@functools.cache
def _side_stream() -> "torch_npu.npu.Stream":
    return torch_npu.npu.Stream()


def _shares(share: float) -> tuple[tuple[int, int], tuple[int, int]]:
    """The cube and vector cores of the side stream, and of the main one. Each cube core keeps its vector cores."""
    cores = torch_npu.npu.get_device_limit(torch_npu.npu.current_device())
    cube, vector = cores["cube_core_num"], cores["vector_core_num"]
    taken = round(cube * share)
    side = taken, taken * (vector // cube)
    return side, (cube - side[0], vector - side[1])


def _is_capturing_a_decode_step() -> bool:
    """Eager steps are bound by the host's dispatch, which a second stream would add to."""
    if not torch_npu.npu.is_current_stream_capturing():
        return False
    return not is_forward_context_available() or get_forward_context().cudagraph_runtime_mode != CUDAGraphMode.PIECEWISE
