"""The CPU time that Python would take on a real host: this thread's, less the emulator's share."""

import signal
import time
from collections.abc import Callable
from types import FrameType

_SAMPLE_SECONDS = 2e-4
_EMULATOR = ("longcat_ascend.emulator", "triton.")


def cpu_time_outside_the_emulator(work: Callable[[], None], repeats: int) -> float:
    """The mean seconds of `work`. Each sample books the CPU time since the last to whatever is running."""
    outside, last = 0.0, time.thread_time()

    def sample(number: int, frame: FrameType | None) -> None:
        nonlocal outside, last
        now = time.thread_time()
        outside += 0 if _is_emulating(frame) else now - last
        signal.setitimer(signal.ITIMER_REAL, _SAMPLE_SECONDS)
        last = time.thread_time()

    before = signal.signal(signal.SIGALRM, sample)
    signal.setitimer(signal.ITIMER_REAL, _SAMPLE_SECONDS)
    try:
        for _ in range(repeats):
            work()
    finally:
        signal.signal(signal.SIGALRM, signal.SIG_IGN)  # first, or a last sample could start the timer again
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before)
    return outside / repeats


def _is_emulating(frame: FrameType | None) -> bool:
    while frame and not frame.f_globals.get("__name__", "").startswith(_EMULATOR):
        frame = frame.f_back
    return frame is not None
