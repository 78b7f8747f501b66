"""What several packages ask of the file system and of virtual memory."""

import mmap
import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

PARTIAL_FILES = ".*.partial"  # what `write_whole` leaves behind if its process is killed
# Without it, Linux refuses a private map that is larger than memory. Python names it only from 3.13 on.
_MAP_NORESERVE = 0x4000 if sys.platform == "linux" else 0


@contextmanager
def write_whole(path: Path) -> Iterator[BinaryIO]:
    """`path` gets its name only once all of it is on disk."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def private_map(size: int = 0, file: BinaryIO | None = None) -> mmap.mmap:
    """`size` zeros, or all of `file`. Only the pages that are touched take memory, and no write reaches the file."""
    return mmap.mmap(file.fileno() if file else -1, size, flags=mmap.MAP_PRIVATE | _MAP_NORESERVE)


def file_version(path: Path) -> tuple[int, ...]:
    """Two models' shards can share a size and an mtime, but no tool can set the inode or the ctime."""
    stat = path.stat()
    return stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns
