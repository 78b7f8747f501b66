"""A start-up step that may hang or kill its process. It is bounded in time, and the next start knows if it did.

A process holds a locked note while it is in the step. A note that nobody holds is therefore a dead process's.
"""

import contextlib
import faulthandler
import fcntl
import hashlib
import logging
import os
import uuid
from collections.abc import Iterator
from pathlib import Path

from longcat_ascend import versions

SECONDS_ALLOWED = 300
_STANDARD_ERROR = 2

logger = logging.getLogger("vllm.longcat_ascend")


def notes_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longcat-ascend" / "self-test"


@contextlib.contextmanager
def time_limit() -> Iterator[None]:
    """Past it, the process prints its stacks and exits with status 1, even from a device call that never returns."""
    faulthandler.dump_traceback_later(SECONDS_ALLOWED, exit=True, file=_STANDARD_ERROR)
    try:
        yield
    finally:
        faulthandler.cancel_dump_traceback_later()


class RiskyStep:
    """It is tried afresh once its `circumstances` or a package's version change."""

    def __init__(self, name: str, circumstances: str) -> None:
        packages = [versions.installed(package) for package in ("longcat-ascend", *versions.ENGINE, *versions.TORCH)]
        self.name = name
        self._key = hashlib.sha256(repr((name, circumstances, packages)).encode()).hexdigest()[:16]

    def earlier_failure(self) -> str:
        """A clause for the user, or "" if no earlier start died in this step."""
        if not any(map(_is_abandoned, notes_folder().glob(f"{self._key}-*"))):
            return ""
        return (
            f"{self.name} hung, crashed or broke the device at an earlier start "
            f"(to try it again, delete {notes_folder()}/{self._key}-*)"
        )

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if note := self._write_note(stack):
                stack.callback(note.unlink, missing_ok=True)  # before its lock goes
            with time_limit():
                yield

    def record_failure(self) -> None:
        with contextlib.ExitStack() as stack:
            self._write_note(stack)

    def _write_note(self, stack: contextlib.ExitStack) -> Path | None:
        """It gets its name only once it is locked, and stays so until `stack` closes."""
        note = notes_folder() / f"{self._key}-{uuid.uuid4().hex[:8]}"
        try:
            note.parent.mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(note.with_name(f".{note.name}").open("w"))
            fcntl.flock(file, fcntl.LOCK_EX)
            print(self.name, file=file, flush=True)
            return Path(file.name).rename(note)
        except OSError as error:
            logger.warning("LongCat self-test: should %s crash, the next start will not know (%s).", self.name, error)
            return None


def _is_abandoned(note: Path) -> bool:
    try:
        with note.open() as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            return note.exists()  # its process may just have finished
    except OSError:
        return False
