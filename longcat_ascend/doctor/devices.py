"""What torch_npu itself finds: whether it loads, the devices and their free memory, and the ops."""

import json
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from longcat_ascend.doctor.finding import GIB, Finding

_PATIENCE_SECONDS = 300
_VLLM_MEMORY_SHARE = 0.92  # the default of --gpu-memory-utilization
_CURES = {
    "libascend_hal": "Mount the host's /usr/local/Ascend/driver into the container.",
    "cannot open shared object": "Source CANN's ascend-toolkit/set_env.sh and nnal/atb/set_env.sh.",
    "No module named": "Run in the official vllm-ascend image. With no NPU, put `longcat-ascend emulate --` first.",
}


def run_probe(wanted_devices: int | None) -> dict[str, Any]:
    """The probe's result, or {"error": why there is none}."""
    command = [sys.executable, "-m", "longcat_ascend.doctor.probe", json.dumps(wanted_devices)]
    try:
        child = subprocess.run(command, capture_output=True, text=True, errors="replace", timeout=_PATIENCE_SECONDS)
    except subprocess.TimeoutExpired:
        return {"error": f"no answer in {_PATIENCE_SECONDS} s"}
    for line in child.stdout.splitlines():  # CANN writes its own lines there too
        if line.startswith('{"devices"'):
            return json.loads(line)
    errors = [line for line in child.stderr.splitlines() if "Error" in line.partition(":")[0] and line[0] != " "]
    return {"error": "; ".join(errors[:3]) or f"the probe ended with status {child.returncode}"}


def check_devices(probed: dict[str, Any], wanted: int | None) -> Iterator[Finding]:
    if error := probed.get("error"):
        cures = (cure for symptom, cure in _CURES.items() if symptom in error)
        yield Finding("devices", "failed", error, next(cures, "Read the earliest error under ~/ascend/log."))
        return
    devices = probed["devices"]
    if len(devices) < (wanted or 1):
        cure = "Pass more /dev/davinciN nodes to the container, check ASCEND_RT_VISIBLE_DEVICES, or ask for fewer."
        yield Finding("devices", "failed", f"{len(devices)} found, {wanted or 1} needed", cure)
    else:
        yield Finding("devices", "ok", f"{len(devices)} x {devices[0]['name']}; each ran a test sum")
    if probed["wrong_build"]:
        cure = "Build on the base image for this chip: its tag ends in -a3 for A3, and has no suffix for A2."
        yield Finding("image", "failed", probed["wrong_build"], cure)
    if devices:
        yield _check_memory(devices)
    if missing := [name for name, present in probed["ops"].items() if not present]:
        yield Finding("ops", "failed", f"missing: {', '.join(missing)}", "Use the supported vllm-ascend image.")
    else:
        yield Finding("ops", "ok", f"all {len(probed['ops'])} are there; `longcat-ascend check` runs them")


def _check_memory(devices: list[dict[str, Any]]) -> Finding:
    index, fullest = min(enumerate(devices), key=lambda pair: pair[1]["free"] / pair[1]["total"])
    detail = f"{fullest['free'] / GIB:.1f} of {fullest['total'] / GIB:.1f} GiB free on the fullest, device {index}"
    if fullest["free"] >= _VLLM_MEMORY_SHARE * fullest["total"]:
        return Finding("device memory", "ok", detail)
    cure = f"Stop what `npu-smi info` lists, or lower --gpu-memory-utilization from {_VLLM_MEMORY_SHARE}."
    return Finding("device memory", "warning", detail, cure)
