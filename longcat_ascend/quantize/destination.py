"""The folder being written: whose it is, whether it has room, and files that appear whole or not at all."""

import fcntl
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from longcat_ascend.checkpoint.files import UNFINISHED_FILE
from longcat_ascend.errors import UserError

_PARTIAL = ".partial"
_SPARE_BYTES = 32 << 20  # for the index and the description


def check_destination(destination: Path, source: Path) -> None:
    if destination.resolve().is_relative_to(source.resolve()):
        raise UserError(f"{destination} is the source, or inside it. Give a new folder elsewhere.")
    if not destination.exists() or (destination / UNFINISHED_FILE).exists():
        return
    if not destination.is_dir() or any(path.name != "lost+found" for path in destination.iterdir()):
        raise UserError(f"{destination} exists and is not an empty folder. Give a new folder, or remove this one.")


def check_free_space(destination: Path, needed: int) -> None:
    nearest = next(path for path in (destination, *destination.absolute().parents) if path.exists())
    leftovers = sum(path.stat().st_size for path in destination.glob(f"*{_PARTIAL}"))  # these get overwritten
    free, needed = shutil.disk_usage(nearest).free + leftovers, needed + _SPARE_BYTES
    if free < needed:
        raise UserError(
            f"No disk space: {destination} needs {needed / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free. "
            "Free some, or give a folder on another disk."
        )


@contextmanager
def claim(destination: Path, fingerprint: str) -> Iterator[None]:
    """Marks the folder as unfinished, for one run at a time and one source, until the block has succeeded."""
    destination.mkdir(parents=True, exist_ok=True)
    note = f"Run the same `longcat-ascend quantize` again to finish this folder.\nSource: {fingerprint}\n".encode()
    with (destination / UNFINISHED_FILE).open("ab+", buffering=0) as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another `longcat-ascend quantize` is writing {destination}. Wait for it.") from None
        marker.seek(0)
        if not (earlier := marker.read()):
            marker.write(note)
            os.fsync(marker.fileno())
        elif earlier != note:
            raise UserError(
                f"{destination} was begun from another source, or the source has changed since. "
                "Remove the folder, or give a new one."
            )
        yield
        (destination / UNFINISHED_FILE).unlink()


@contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    """`path` gets its name only once all of it is on disk."""
    path.parent.mkdir(exist_ok=True)
    partial = path.with_name(path.name + _PARTIAL)
    with partial.open("wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())
    partial.replace(path)
