"""How much more host memory this process may use."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# For cgroup v2 and v1: the controller's name, the limit, the usage, and the prefix of the counters in memory.stat.
_CGROUPS = (
    ("", "memory.max", "memory.current", ""),
    ("memory", "memory.limit_in_bytes", "memory.usage_in_bytes", "total_"),
)


def available_bytes(root: Path = Path("/")) -> int:
    """The least that the machine and each enclosing cgroup have left. `root` is "/" but in tests."""
    return min([psutil.virtual_memory().available, *_left_in_cgroups(root)])


def needed_for(size: int) -> int:
    """What must be available before `size` bytes are set aside: the engine has yet to grow, too."""
    return size + size // 16


def _left_in_cgroups(root: Path) -> Iterator[int]:
    own = dict(line.split(":", 2)[1:] for line in _read(root / "proc/self/cgroup").splitlines())
    for controller, limit_file, usage_file, prefix in _CGROUPS:
        group = Path(own.get(controller, "").lstrip("/"))
        for folder in (root / "sys/fs/cgroup" / controller / level for level in (group, *group.parents)):
            if (limit := _read(folder / limit_file)).isdigit():
                counters = dict(line.split() for line in _read(folder / "memory.stat").splitlines())
                # Cached files count as used, but give way.
                cached = sum(int(counters.get(f"{prefix}{state}_file", 0)) for state in ("active", "inactive"))
                yield max(int(limit) - int(_read(folder / usage_file) or 0) + cached, 0)


def _read(file: Path) -> str:
    return file.read_text().strip() if file.is_file() else ""
