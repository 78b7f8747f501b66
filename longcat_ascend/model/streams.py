"""Independent work on a second stream, used as Huawei's recipe for LongCat-Flash-Lite uses it.

Two ops that each wait for all of their cores can deadlock if they run at once. So the streams divide the cores, as in
the recipe, and they overlap only in decode steps, whose ops are too small to use all.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TypeVar

import torch_npu
from vllm.config import CUDAGraphMode
from vllm.forward_context import get_forward_context, is_forward_context_available

Result = TypeVar("Result")
MOST_QUERIES = 256  # with more, fixed costs are too small a part to be worth dividing the cores


@contextmanager
def on_side_stream(work: Callable[[], Result], share: float) -> Iterator[Result]:
    """Runs `work`, which must hold no collective, beside the block. Its result may be read only after the block.

    It gets a `share` of the cores or, with 0, goes first. Until the end `work` holds its inputs, whose memory the main
    stream must not reuse.
    """
    side = _side_stream() if share else None  # made by the eager warm-up, so never inside a capture
    if side is None or not _is_capturing_a_decode_step():
        yield work()
        return
    main = torch_npu.npu.current_stream()
    side_cores, main_cores = _shares(share)
    torch_npu.npu.set_stream_limit(side, *side_cores)
    side.wait_stream(main)
    try:
        with torch_npu.npu.stream(side):
            result = work()
        torch_npu.npu.set_stream_limit(main, *main_cores)
        yield result
    finally:  # a capture cannot end with a stream open, and torch_npu hands out its streams again and again
        main.wait_stream(side)
        for stream in (side, main):
            torch_npu.npu.reset_stream_limit(stream)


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
