"""The folder being written: whose it is, whether it has room, and what an interrupted run has done."""

import fcntl
import hashlib
import json
import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from longcat_ascend.checkpoint.files import UNFINISHED_FILE
from longcat_ascend.errors import UserError
from longcat_ascend.files import PARTIAL_FILES, file_version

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
    leftovers = sum(path.stat().st_size for path in destination.glob(PARTIAL_FILES))  # `claim` removes these
    free, needed = shutil.disk_usage(nearest).free + leftovers, needed + _SPARE_BYTES
    if free < needed:
        raise UserError(
            f"No disk space: {destination} needs {needed / 2**30:.2f} GiB, and {free / 2**30:.2f} GiB are free. "
            "Free some, or give a folder on another disk."
        )


class Journal:
    """The steps that are done, each with a stamp of its inputs. A step whose inputs have changed is done again."""

    def __init__(self, file: BinaryIO, lines: list[bytes]) -> None:
        self._file = file
        self._stamps = dict(line.decode().partition(" ")[::2] for line in lines)

    def has(self, step: str, stamp: str) -> bool:
        return self._stamps.get(step) == stamp

    def record(self, step: str, stamp: str) -> None:
        self._file.write(f"\n{step} {stamp}".encode())

    def sync(self) -> None:
        os.fsync(self._file.fileno())


@contextmanager
def claim(destination: Path, job: str) -> Iterator[Journal]:
    """Marks the folder as unfinished, for one run at a time and one job, until the block has succeeded."""
    destination.mkdir(parents=True, exist_ok=True)
    note = f"Run the same `longcat-ascend quantize` again to finish this folder. Job: {job}".encode()
    with (destination / UNFINISHED_FILE).open("ab+", buffering=0) as marker:
        try:
            fcntl.flock(marker, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UserError(f"Another `longcat-ascend quantize` is writing {destination}. Wait for it.") from None
        marker.seek(0)
        if not (lines := marker.read().splitlines()):
            marker.write(note)
            os.fsync(marker.fileno())
        elif lines[0] != note:
            raise UserError(
                f"{destination} was begun from another model, or by another release. "
                "Remove the folder, or give a new one."
            )
        for leftover in destination.rglob(PARTIAL_FILES):
            leftover.unlink()
        yield Journal(marker, lines[1:])
        (destination / UNFINISHED_FILE).unlink()


def stamp_of(*inputs: object) -> str:
    """Of plain values, as JSON, and of files, which are not read."""
    return hashlib.sha256(json.dumps(inputs, sort_keys=True, default=file_version).encode()).hexdigest()
