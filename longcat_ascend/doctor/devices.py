"""What torch_npu itself finds: whether it loads, the devices and their free memory, and the ops."""

import json
import re
import subprocess
import sys
from collections.abc import Iterator
from typing import Any

from longcat_ascend.doctor.diagnosis import Diagnosis
from longcat_ascend.host.risky_step import SECONDS_ALLOWED
from longcat_ascend.spec.chips import GIB

# A chip's name, less "Ascend". npu-smi calls an A3 just Ascend910; a 910B with no number is of the first generation.
_A2_OR_A3 = re.compile(r"910(B\d.*|_93.*|)")
_EARLIER_CHIPS = re.compile(r"310.*|910([AB]|Pro.*|Premium.*)")
_FIXES = {
    "libascend_hal": "Mount the host's /usr/local/Ascend/driver into the container.",
    "cannot open shared object": "Source CANN's ascend-toolkit/set_env.sh and nnal/atb/set_env.sh.",
    "No module named": "Run in the official vllm-ascend image. With no NPU, put `longcat-ascend emulate --` first.",
}


def run_probe(wanted_devices: int | None) -> dict[str, Any]:
    """The probe's result, or {"error": why there is none}."""
    command = [sys.executable, "-m", "longcat_ascend.doctor.probe", json.dumps(wanted_devices)]
    child = subprocess.run(command, capture_output=True, text=True, errors="replace")
    for line in child.stdout.splitlines():  # CANN writes its own lines there too
        if line.startswith('{"devices"'):
            return json.loads(line)
    if "Timeout (" in child.stderr:  # the probe limits the time of each of its stages
        stage = re.findall("^Trying (.*)", child.stdout, re.MULTILINE)[-1]
        return {"error": f"no answer from {stage} in {SECONDS_ALLOWED} s"}
    errors = [line for line in child.stderr.splitlines() if "Error" in line.partition(":")[0] and line[0] != " "]
    return {"error": "; ".join(errors[:3]) or f"the probe ended with status {child.returncode}"}


def check_chip(names: list[str]) -> Iterator[Diagnosis]:
    fix = "Use Atlas A2 (910B1 to 910B4) or Atlas A3 devices."
    for name in dict.fromkeys(names):
        if _A2_OR_A3.fullmatch(model := name.removeprefix("Ascend")):
            yield Diagnosis("chip", "ok", name)
        elif _EARLIER_CHIPS.fullmatch(model):
            yield Diagnosis("chip", "failed", f"{name} lacks bfloat16 and the sparse attention ops", fix)
        else:
            yield Diagnosis("chip", "warning", f"{name} is not a chip that longcat-ascend was written for", fix)


def check_devices(probed: dict[str, Any], wanted: int | None, memory_share: float) -> Iterator[Diagnosis]:
    if error := probed.get("error"):
        fixes = (fix for symptom, fix in _FIXES.items() if symptom in error)
        yield Diagnosis("devices", "failed", error, next(fixes, "Read the earliest error under ~/ascend/log."))
        return
    devices = probed["devices"]
    if len(devices) < (wanted or 1):
        fix = "Pass more /dev/davinciN nodes to the container, check ASCEND_RT_VISIBLE_DEVICES, or ask for fewer."
        yield Diagnosis("devices", "failed", f"{len(devices)} found, {wanted or 1} needed", fix)
    else:
        yield Diagnosis("devices", "ok", f"{len(devices)} x {devices[0]['name']}; each ran a test sum")
    if probed["wrong_build"]:
        fix = "Build on the base image for this chip: its tag ends in -a3 for A3, and has no suffix for A2."
        yield Diagnosis("image", "failed", probed["wrong_build"], fix)
    if devices:
        yield _check_memory(devices, memory_share)
    if missing := [name for name, present in probed["ops"].items() if not present]:
        yield Diagnosis("ops", "failed", f"missing: {', '.join(missing)}", "Use the supported vllm-ascend image.")
    else:
        yield Diagnosis("ops", "ok", f"all {len(probed['ops'])} are there; `longcat-ascend check` runs them")


def _check_memory(devices: list[dict[str, Any]], share: float) -> Diagnosis:
    index, fullest = min(enumerate(devices), key=lambda pair: pair[1]["free"] / pair[1]["total"])
    detail = f"{fullest['free'] / GIB:.1f} of {fullest['total'] / GIB:.1f} GiB free on the fullest, device {index}"
    if fullest["free"] >= share * fullest["total"]:
        return Diagnosis("device memory", "ok", detail)
    fix = f"Stop what `npu-smi info` lists, or lower --gpu-memory-utilization from {share}."
    return Diagnosis("device memory", "warning", detail, fix)
