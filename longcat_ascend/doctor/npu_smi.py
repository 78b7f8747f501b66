"""What `npu-smi info` says of the cards."""

import re
import subprocess

from longcat_ascend.doctor.diagnosis import Diagnosis

# The first of a chip's two rows: "| 0  910B4-1 | OK | power ...". The second has a bus id where this has the health.
_CHIP_ROW = re.compile(r"^\|\s*(\d+)\s+(\w*[A-Za-z][\w-]*)\s*\|\s*([A-Za-z]+)\s*\|", re.MULTILINE)


def read() -> str:
    try:
        child = subprocess.run(["npu-smi", "info"], capture_output=True, text=True, errors="replace", timeout=60)
    except (OSError, subprocess.TimeoutExpired) as error:
        return str(error)
    return child.stdout + child.stderr


def chip_names(table: str) -> list[str]:
    return [name for _, name, _ in _CHIP_ROW.findall(table)]


def check_health(table: str) -> Diagnosis:
    chips = _CHIP_ROW.findall(table)
    if not chips:
        fix = "Mount the host's npu-smi, from /usr/local/bin or /usr/local/sbin, and /usr/local/dcmi."
        if re.search(r"-80(05|20)\b", table):
            fix = "Another container holds these devices. Stop it, or use others."
        return Diagnosis("health", "unknown", f"npu-smi: {' '.join(table.split())[:200] or 'no output'}", fix)
    if unwell := [(card, health) for card, _, health in chips if health != "OK"]:
        # npu-smi may list cards that this server does not use, so a bad one does not stop it.
        detail = ", ".join(f"card {card}: {health}" for card, health in unwell)
        fix = f"Read the fault with `npu-smi info -t health -i {unwell[0][0]}`, and keep that card out of service."
        return Diagnosis("health", "warning", detail, fix)
    return Diagnosis("health", "ok", f"npu-smi lists {len(chips)} x {chips[0][1]}, all OK")
