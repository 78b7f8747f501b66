"""What the host gives the container: driver, CANN, device nodes and /dev/shm. `root` is "/" but in tests."""

import os
import re
import shutil
from collections.abc import Iterator
from itertools import takewhile
from pathlib import Path

from longcat_ascend import versions
from longcat_ascend.doctor.diagnosis import Diagnosis, Status
from longcat_ascend.spec.chips import GIB

_OLDEST_DRIVER = (25, 5, 1)  # vllm-ascend's compilation/acl_graph.py asks for it
_CONTROL_NODES = ("davinci_manager", "devmm_svm", "hisi_hdc")
_SHARED_MEMORY_NEEDED = GIB // 4  # vLLM's queues between ranks take 160 MiB and up; Docker's default is 64 MiB


def _version_in(files: list[Path]) -> str | None:
    for file in filter(Path.is_file, files):
        if found := re.search(r"^version=(\S+)", file.read_text("utf-8-sig", "replace"), re.IGNORECASE | re.MULTILINE):
            return found[1]
    return None


def check_installation(root: Path, devices_work: bool) -> Iterator[Diagnosis]:
    """Sites install in many ways, so what is not in its usual place is a failure only if the devices do not work."""
    absent: Status = "unknown" if devices_work else "failed"
    ascend = root / os.environ.get("LONGCAT_ASCEND_ROOT", "usr/local/Ascend")

    if driver := _version_in([ascend / "driver/version.info"]):
        yield _check_driver(driver)
    else:
        fix = "Install the Ascend driver on the host, and mount /usr/local/Ascend/driver into the container."
        yield Diagnosis("driver", absent, f"no version in {ascend}/driver/version.info", fix)

    toolkits = ("ascend-toolkit/latest", "cann*")
    cann = _version_in([file for top in toolkits for file in ascend.glob(f"{top}/*-linux/ascend_toolkit_install.info")])
    fix = f"Use the official vllm-ascend image, which has CANN {versions.CANN}."
    if cann is None:
        yield Diagnosis("CANN", absent, f"no toolkit under {ascend}", fix)
    elif cann != versions.CANN:
        yield Diagnosis("CANN", "warning", f"{cann}, not {versions.CANN}", fix)
    else:
        yield Diagnosis("CANN", "ok", cann)

    nodes = [*(root / "dev" / name for name in _CONTROL_NODES), *sorted(root.glob("dev/davinci[0-9]*"))]
    missing = [node.name for node in nodes if not node.exists()] + ["davinciN"] * (len(nodes) == len(_CONTROL_NODES))
    if missing:
        fix = "Pass each to the container with --device, or install the NPU device plugin in Kubernetes."
        yield Diagnosis("device nodes", absent, f"/dev lacks {', '.join(missing)}", fix)
    elif closed := [node.name for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        fix = "Run as root, or join the group that owns them (usually HwHiAiUser)."
        yield Diagnosis("device nodes", absent, f"no permission for {', '.join(closed)}", fix)
    else:
        yield Diagnosis("device nodes", "ok", ", ".join(node.name for node in nodes))


def _check_driver(version: str) -> Diagnosis:
    """A release candidate, such as 25.5.rc1, counts as before every numbered release of its line."""
    if tuple(map(int, takewhile(str.isdigit, version.split(".")))) >= _OLDEST_DRIVER:
        return Diagnosis("driver", "ok", version)
    fix = "If graph capture fails with `Alloc sq cq fail`, upgrade the host's driver and firmware (the HDK)."
    return Diagnosis("driver", "warning", f"{version}, older than {'.'.join(map(str, _OLDEST_DRIVER))}", fix)


def check_shared_memory(root: Path) -> Diagnosis:
    folder = root / "dev/shm"
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    detail = f"{free / GIB:.2f} GiB free in /dev/shm"
    if free >= _SHARED_MEMORY_NEEDED:
        return Diagnosis("shared memory", "ok", detail)
    return Diagnosis("shared memory", "failed", detail, "Run with --shm-size 16g, or mount a memory volume there.")
