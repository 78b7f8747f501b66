"""`torch.npu`: devices, memory figures, streams and graphs."""

import contextlib
import functools
import itertools
import types
import weakref
from collections.abc import Iterator
from typing import Any, Self

import torch

from longcat_ascend.emulator import cores, native, streams
from longcat_ascend.emulator.native import SETTINGS

_NAME, _SOC_VERSION = {"A2": ("Ascend910B1", 220), "A3": ("Ascend910_9391", 250)}[SETTINGS.chip]
Device = torch.device | str | int | None

config = types.SimpleNamespace(allow_internal_format=False)
matmul = types.SimpleNamespace(allow_hf32=False)
memory = types.SimpleNamespace(NPUPluggableAllocator=None, MemPool=None)  # named in vllm-ascend's annotations


def _no_effect(*args: Any, **kwargs: Any) -> None:
    pass


init = empty_cache = empty_host_cache = set_compile_mode = set_op_timeout_ms = _no_effect

# Devices


def is_available() -> bool:
    return True


is_initialized = is_bf16_supported = is_available
device_count = SETTINGS.visible_devices


def _is_in_bad_fork() -> bool:
    return False


def get_soc_version() -> int:
    return _SOC_VERSION


def get_device_name(device: Device = None) -> str:
    return _NAME


def get_device_properties(device: Device = None) -> types.SimpleNamespace:
    """Few cores, because kernels start one Triton program a core and the interpreter runs them in turn."""
    return types.SimpleNamespace(name=_NAME, total_memory=SETTINGS.memory_bytes, cube_core_num=1, vector_core_num=2)


def get_amp_supported_dtype() -> list[torch.dtype]:
    return [torch.float16, torch.bfloat16]


def current_device() -> int:
    return torch.accelerator.current_device_index()


def _index(device: Device) -> int:
    index = device if device is None or isinstance(device, int) else torch.device(device).index
    return current_device() if index is None else index


def set_device(device: Device) -> None:
    torch.accelerator.set_device_index(_index(device))


class device(torch.accelerator.device_index):
    def __init__(self, device: Device) -> None:
        super().__init__(_index(device))


def synchronize(device: Device = None) -> None:
    streams.synchronize_device()


# Random numbers come from the CPU's generator.


def manual_seed(seed: int) -> None:
    torch.default_generator.manual_seed(seed)


manual_seed_all = manual_seed


def get_rng_state(device: Device = None) -> torch.Tensor:
    return torch.get_rng_state()


def set_rng_state(state: torch.Tensor, device: Device = None) -> None:
    torch.set_rng_state(state)


# Memory. Nothing is cached, so all that is reserved is allocated.


def memory_allocated(device: Device = None) -> int:
    return native.allocated()


def max_memory_allocated(device: Device = None) -> int:
    return native.peak()


memory_reserved, max_memory_reserved = memory_allocated, max_memory_allocated


def reset_peak_memory_stats(device: Device = None) -> None:
    native.reset_peak()


def mem_get_info(device: Device = None) -> tuple[int, int]:
    return SETTINGS.memory_bytes - native.allocated(), SETTINGS.memory_bytes


get_memory_info = mem_get_info


def memory_stats(device: Device = None) -> dict[str, int]:
    figures = {"current": native.allocated(), "peak": native.peak()}
    return {f"{kind}_bytes.all.{when}": figures[when] for kind in ("allocated", "reserved") for when in figures}


# Streams


class Event(torch.Event):
    def __new__(cls, enable_timing: bool = False, blocking: bool = False, interprocess: bool = False) -> Self:
        return super().__new__(cls, device="npu", enable_timing=enable_timing)

    def elapsed_time(self, end_event: torch.Event) -> float:
        """Milliseconds, of which the emulator counts none. torch's own method refuses a subclass."""
        return 0.0


class Stream(torch.Stream):
    def __new__(cls, device: Device = None, priority: int = 0, **identity: int) -> Self:
        return super().__new__(cls, **identity) if identity else super().__new__(cls, device="npu")


ExternalEvent = Event


def _stream_numbered(number: int) -> Stream:
    kind = torch.accelerator.current_stream().device_type
    return Stream(stream_id=number, device_index=current_device(), device_type=kind)


def current_stream(device: Device = None) -> Stream:
    return _stream_numbered(native.current_stream())


def default_stream(device: Device = None) -> Stream:
    return _stream_numbered(0)


def set_stream(stream: torch.Stream) -> None:
    torch.accelerator.set_stream(stream)


@contextlib.contextmanager
def stream(stream: torch.Stream | None) -> Iterator[None]:
    previous = current_stream()
    set_stream(previous if stream is None else stream)
    try:
        yield
    finally:
        set_stream(previous)


def set_stream_limit(stream: torch.Stream, cube_num: int = -1, vector_num: int = -1) -> None:
    cores.set_limit(stream.stream_id, cube_num, vector_num)


def reset_stream_limit(stream: torch.Stream) -> None:
    cores.limits.pop(stream.stream_id, None)


def get_device_limit(device: int) -> dict[str, int]:
    return {"cube_core_num": cores.ALL.cube, "vector_core_num": cores.ALL.vector}


# Graphs


class _Pool:
    """Graphs that share a pool hold, between them, the working memory of the hungriest."""

    size = 0
    held: torch.Tensor | None = None


_pools: weakref.WeakValueDictionary[tuple[int, int], _Pool] = weakref.WeakValueDictionary()
_pool_numbers = itertools.count(1)


def graph_pool_handle() -> tuple[int, int]:
    return 0, next(_pool_numbers)


def is_current_stream_capturing() -> bool:
    return streams.capture is not None and native.current_stream() in streams.capture.streams


class NPUGraph:
    """A capture runs nothing. A replay runs its launches on the same buffers and scalars, with none of its Python."""

    _captured: streams.Capture | None = None
    _pool: _Pool | None = None

    def capture_begin(self, pool: tuple[int, int] | None = None, capture_error_mode: str = "global") -> None:
        streams.begin_capture()
        self._handle = pool or graph_pool_handle()
        self._pool = _pools.setdefault(self._handle, _Pool())
        self._pool.held = None

    def capture_end(self) -> None:
        self._captured = streams.end_capture()
        assert self._pool
        self._pool.size = max(self._pool.size, self._captured.peak_bytes - native.allocated())
        self._pool.held = torch.empty(self._pool.size, dtype=torch.uint8, device="npu")

    def replay(self) -> None:
        if self._captured is None:
            raise RuntimeError("this NPU graph holds no finished capture")
        streams.replay(self._captured)

    def pool(self) -> tuple[int, int]:
        return self._handle

    def reset(self) -> None:
        self._captured = self._pool = None


@contextlib.contextmanager
def graph(
    npu_graph: NPUGraph,
    pool: tuple[int, int] | None = None,
    stream: torch.Stream | None = None,
    auto_dispatch_capture: bool = False,
    capture_error_mode: str = "global",
) -> Iterator[None]:
    synchronize()
    with _on_stream(_capture_stream() if stream is None else stream):
        npu_graph.capture_begin(pool=pool)
        try:
            yield
        except BaseException:
            with contextlib.suppress(RuntimeError):  # the first error is the one to read
                streams.end_capture()
            raise
        npu_graph.capture_end()


_on_stream, _capture_stream = stream, functools.cache(Stream)
