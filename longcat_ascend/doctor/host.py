"""What the host gives the container: driver, CANN, device nodes, npu-smi and memory. `root` is "/" but in tests."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator
from pathlib import Path

from longcat_ascend import versions
from longcat_ascend.doctor.finding import GIB, Finding, Status
from longcat_ascend.host.memory import available_bytes

_CONTROL_NODES = ("davinci_manager", "devmm_svm", "hisi_hdc")
_SHARED_MEMORY_NEEDED = GIB // 4  # vLLM's queues between ranks take 160 MiB and up; Docker's default is 64 MiB
# The first of a chip's two rows: "| 0  910B3 | OK | power ...". The second has a bus id where this has the health.
_CHIP_ROW = re.compile(r"^\|\s*(\d+)\s+(\w*[A-Za-z]\w*)\s*\|\s*([A-Za-z]+)\s*\|", re.MULTILINE)


def _version_in(files: list[Path]) -> str | None:
    for file in filter(Path.is_file, files):
        if found := re.search(r"^version=(\S+)", file.read_text("utf-8-sig", "replace"), re.IGNORECASE | re.MULTILINE):
            return found[1]
    return None


def check_installation(root: Path, devices_work: bool) -> Iterator[Finding]:
    """Sites install in many ways, so what is not in its usual place is a failure only if the devices do not work."""
    absent: Status = "unknown" if devices_work else "failed"
    ascend = root / os.environ.get("LONGCAT_ASCEND_ROOT", "usr/local/Ascend")

    if driver := _version_in([ascend / "driver/version.info"]):
        yield Finding("driver", "ok", driver)
    else:
        cure = "Install the Ascend driver on the host, and mount /usr/local/Ascend/driver into the container."
        yield Finding("driver", absent, f"no version in {ascend}/driver/version.info", cure)

    toolkits = ("ascend-toolkit/latest", "cann*")
    cann = _version_in([file for top in toolkits for file in ascend.glob(f"{top}/*-linux/ascend_toolkit_install.info")])
    cure = f"Use the official vllm-ascend image, which has CANN {versions.CANN}."
    if cann is None:
        yield Finding("CANN", absent, f"no toolkit under {ascend}", cure)
    elif cann != versions.CANN:
        yield Finding("CANN", "warning", f"{cann}, not {versions.CANN}", cure)
    else:
        yield Finding("CANN", "ok", cann)

    nodes = [*(root / "dev" / name for name in _CONTROL_NODES), *sorted(root.glob("dev/davinci[0-9]*"))]
    missing = [node.name for node in nodes if not node.exists()] + ["davinciN"] * (len(nodes) == len(_CONTROL_NODES))
    if missing:
        cure = "Pass each to the container with --device, or install the NPU device plugin in Kubernetes."
        yield Finding("device nodes", absent, f"/dev lacks {', '.join(missing)}", cure)
    elif closed := [node.name for node in nodes if not os.access(node, os.R_OK | os.W_OK)]:
        cure = "Run as root, or join the group that owns them (usually HwHiAiUser)."
        yield Finding("device nodes", absent, f"no permission for {', '.join(closed)}", cure)
    else:
        yield Finding("device nodes", "ok", ", ".join(node.name for node in nodes))


def read_npu_smi() -> str:
    try:
        child = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return child.stdout + child.stderr


def check_health(npu_smi: str) -> Finding:
    chips = _CHIP_ROW.findall(npu_smi)
    if not chips:
        cure = "Mount the host's npu-smi, from /usr/local/bin or /usr/local/sbin, and /usr/local/dcmi."
        if re.search(r"-80(05|20)\b", npu_smi):
            cure = "Another container holds these devices. Stop it, or use others."
        return Finding("health", "unknown", f"npu-smi: {' '.join(npu_smi.split())[:200] or 'no output'}", cure)
    if unwell := [(card, health) for card, _, health in chips if health != "OK"]:
        # npu-smi may list cards that this server does not use, so a bad one does not stop it.
        detail = ", ".join(f"card {card}: {health}" for card, health in unwell)
        cure = f"Read the fault with `npu-smi info -t health -i {unwell[0][0]}`, and keep that card out of service."
        return Finding("health", "warning", detail, cure)
    return Finding("health", "ok", f"npu-smi lists {len(chips)} x {chips[0][1]}, all OK")


def check_shared_memory(root: Path) -> Finding:
    folder = root / "dev/shm"
    free = shutil.disk_usage(folder).free if folder.is_dir() else 0
    detail = f"{free / GIB:.2f} GiB free in /dev/shm"
    if free >= _SHARED_MEMORY_NEEDED:
        return Finding("shared memory", "ok", detail)
    return Finding("shared memory", "failed", detail, "Run with --shm-size 16g, or mount a memory volume there.")


def check_host_memory(root: Path, table_bytes: int) -> Finding:
    """`table_bytes` is the size of the n-gram tables, which may be kept in host memory."""
    available = available_bytes(root)
    detail = f"{available / GIB:.1f} GiB available"
    placement = os.environ.get("LONGCAT_ASCEND_NGRAM_TABLES", "auto")
    if available >= table_bytes or placement == "device":
        return Finding("host memory", "ok", detail)
    return Finding(
        "host memory",
        "warning",
        f"{detail}: too little for the n-gram tables, {table_bytes / GIB:.1f} GiB, should they be kept on the host",
        "Raise the container's memory limit, or set LONGCAT_ASCEND_NGRAM_TABLES=device.",
    )
