"""Host memory that is filled once for all of a node's processes, and freed with the last of them.

It is a System V segment, marked for removal at once. Linux still lets others attach, and frees it when its last user
ends, even by SIGKILL. Unlike a file in /dev/shm, it cannot be left behind, and that folder's size does not limit it.
"""

import contextlib
import ctypes
import hashlib
import mmap
import os
import platform
import re
from collections.abc import Callable, Iterator
from pathlib import Path

from filelock import FileLock

from longcat_ascend.errors import UserError
from longcat_ascend.files import private_map
from longcat_ascend.host.memory import available_bytes, needed_for

_ALIGNMENT = 2 << 20  # a huge page. vllm-ascend reports wrong device reads on A3 below 64 KiB.
_IPC_PRIVATE, _IPC_RMID, _IPC_CREAT, _SHM_REMAP = 0, 0, 0o1000, 0o40000
_TABLES = "The n-gram tables"
_TABLES_FIX = "Or keep the tables on the devices: use more of them, with LONGCAT_ASCEND_NGRAM_TABLES=device."

_libc = ctypes.CDLL(None, use_errno=True)
_libc.shmat.restype = ctypes.c_ssize_t


def shared_bytes(
    identity: str, size: int, fill: Callable[[memoryview], None], content: str = _TABLES, fix: str = _TABLES_FIX
) -> memoryview:
    """`size` bytes: those that a process of this user already holds under `identity`, else new ones from `fill`.

    `content`, a plural, and `fix` word the error when memory is short.
    """
    stamp = hashlib.sha256(identity.encode()).digest()  # follows the content, and is written last
    total = size + len(stamp)
    with FileLock(f"/dev/shm/longcat-ascend-{os.geteuid()}.lock", mode=0o600):
        for segment in _own_segments(total):
            with contextlib.suppress(OSError):  # its last user may just have ended
                memory = _attach(segment, total)
                if memory[size:] == stamp:
                    return memory[:size]
        memory = _create(total, content, fix)
        fill(memory[:size])
        memory[size:] = stamp
        return memory[:size]


def is_held(size: int) -> bool:
    """Whether some process of this user holds content of that size, which a new engine may be able to share."""
    return any(True for _ in _own_segments(size + hashlib.sha256().digest_size))


def why_devices_cannot_map() -> str:
    """A clause for the user, or "". The limit is on the page of CANN's aclrtHostRegisterV2."""
    release = platform.release()
    if [int(number) for number in re.findall(r"\d+", release)[:2]] > [5, 10]:
        return ""
    return f"CANN maps shared memory only on Linux 5.11 or later, and this is {release}"


def _own_segments(size: int) -> Iterator[int]:
    names, *rows = map(str.split, Path("/proc/sysvipc/shm").read_text().splitlines())
    for row in rows:
        segment = dict(zip(names, map(int, row), strict=True))
        if (segment["size"], segment["cuid"]) == (size, os.geteuid()):
            yield segment["shmid"]


def _create(size: int, content: str, fix: str) -> memoryview:
    needed, available = needed_for(size), available_bytes()
    if available < needed:
        raise UserError(
            f"{content} take {size / 2**30:.1f} GiB of host memory, so {needed / 2**30:.1f} GiB must be free, "
            f"but only {available / 2**30:.1f} GiB is. Free some, or raise the container's memory limit. {fix}"
        )
    segment = _libc.shmget(_IPC_PRIVATE, ctypes.c_size_t(size), _IPC_CREAT | 0o600)
    if segment < 0:
        raise UserError(
            f"Linux refused {size:,} bytes of shared memory for {content.lower()} ({os.strerror(ctypes.get_errno())}). "
            f"Raise the sysctls kernel.shmmax and kernel.shmall. {fix}"
        )
    try:
        return _attach(segment, size)
    finally:
        _libc.shmctl(segment, _IPC_RMID, None)


def _attach(segment: int, size: int) -> memoryview:
    """Over an ordinary map, which gives an aligned address, and detaches when its last view is dropped."""
    area = private_map(size + _ALIGNMENT)
    address = ctypes.addressof(ctypes.c_char.from_buffer(area))
    start = -address % _ALIGNMENT
    if _libc.shmat(segment, ctypes.c_void_p(address + start), _SHM_REMAP) == -1:
        raise OSError(ctypes.get_errno(), f"Cannot attach shared memory: {os.strerror(ctypes.get_errno())}")
    with contextlib.suppress(OSError):  # a kernel may lack huge pages
        area.madvise(mmap.MADV_HUGEPAGE)
    return memoryview(area)[start : start + size]
