"""How many CPU cores this process may use."""

import math
import os
from pathlib import Path

import psutil
import torch


def use_all_cores() -> None:
    """For a tool that computes on the CPU. The official image sets OMP_NUM_THREADS=1; any other value is the user's."""
    if os.environ.get("OMP_NUM_THREADS", "1").strip() in ("", "1"):
        torch.set_num_threads(usable_cores())


def usable_cores(root: Path = Path("/")) -> int:
    """Threads beyond a container's quota would only be paused in turn. `root` is "/" but in tests."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    cores = min(allowed, psutil.cpu_count(logical=False) or allowed)
    for files in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):  # cgroup v2 and v1
        paths = [root / "sys/fs/cgroup" / file for file in files]
        if all(map(Path.is_file, paths)):
            quota, period = " ".join(map(Path.read_text, paths)).split()
            cores = min(cores, math.ceil(int(quota) / int(period))) if quota.isdigit() else cores
    return cores
