"""The device's side of a check: one vLLM engine, in a child process whose output goes to a log."""

import contextlib
import multiprocessing
import os
import threading
import traceback
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import psutil

from longcat_ascend.accuracy.scores import Answer
from longcat_ascend.errors import UserError

_LOG_LINES = 30


class Engine:
    """Each method of `Driver` is called through `call`."""

    def __init__(self, log: Path, variables: dict[str, str]) -> None:
        self.log = log
        log.touch()
        self.pool = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _prepare_child, (log, variables))
        self.process = psutil.Process(self.pool.submit(os.getpid).result())

    def call(self, method: str | Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        """A method of the driver, or a function that takes the driver."""
        try:
            return self.pool.submit(_call, method, arguments, named).result()
        except (UserError, ModuleNotFoundError):
            raise
        except Exception as error:
            last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-_LOG_LINES:])
            raise UserError(
                f"The engine failed ({error}). `longcat-ascend doctor` or `check --level ops` may say why. "
                f"Its log ends:\n{last_lines}"
            ) from error

    def complete(self, prompts: list[list[int]], count: int, score_prompts: bool, **how: Any) -> list[Answer]:
        return self.call("complete", prompts, count, score_prompts, **how)

    def counters(self) -> dict[str, float]:
        return self.call("counters")


@contextlib.contextmanager
def opened(log: Path, variables: dict[str, str] | None = None) -> Iterator[Engine]:
    """No worker outlives this, whatever state the device is in."""
    engine = Engine(log, variables or {})
    try:
        yield engine
        engine.call("stop")
    except BaseException:
        _kill_with_children(engine.process)
        raise
    finally:
        engine.pool.shutdown()


def _kill_with_children(parent: psutil.Process) -> None:
    with contextlib.suppress(psutil.NoSuchProcess):
        for process in (*parent.children(recursive=True), parent):
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()


def _end_with(parent: Any) -> None:
    """A check that is killed must not leave an engine behind on the devices."""
    parent.join()
    _kill_with_children(psutil.Process())


def _prepare_child(log: Path, variables: dict[str, str]) -> None:
    threading.Thread(target=_end_with, args=(multiprocessing.parent_process(),), daemon=True).start()
    with log.open("ab") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    # The driver needs the scheduler in its own process, and workers must not inherit a device that is in use.
    os.environ.update(VLLM_ENABLE_V1_MULTIPROCESSING="0", VLLM_WORKER_MULTIPROC_METHOD="spawn", VLLM_NO_USAGE_STATS="1")
    os.environ.update(variables)
    os.environ.setdefault("VLLM_HOST_IP", "127.0.0.1")


def _call(method: str | Callable[..., Any], arguments: tuple, named: dict[str, Any]) -> Any:
    from longcat_ascend.accuracy.driver import DRIVER, Driver

    try:
        return (getattr(Driver, method) if isinstance(method, str) else method)(DRIVER, *arguments, **named)
    except (UserError, ModuleNotFoundError):
        raise
    except Exception as error:  # the parent could not unpickle vLLM's own exceptions without importing it
        traceback.print_exc()
        raise RuntimeError(repr(error)) from error
