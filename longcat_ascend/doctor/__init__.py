"""The preflight: everything that is wrong with this machine at once, each with its cure."""

import os
import re
from dataclasses import replace
from pathlib import Path

from longcat_ascend.doctor import devices, host, software
from longcat_ascend.doctor.finding import GIB, Finding
from longcat_ascend.errors import UserError

_SECRET_NAME = re.compile(r"(KEY|TOKEN|SECRET|PASSWORD)S?(_|$)")


def examine(checkpoint: str | None = None, wanted_devices: int | None = None) -> list[Finding]:
    root = Path("/")
    probed = devices.run_probe(wanted_devices)
    of_checkpoint, table_bytes = _check_checkpoint(checkpoint) if checkpoint else ([], 0)
    findings = [
        *software.check_packages(),
        software.check_plugin(),
        *host.check_installation(root, devices_work=bool(probed.get("devices"))),
        host.check_health(host.read_npu_smi()),
        *devices.check_devices(probed, wanted_devices),
        host.check_shared_memory(root),
        host.check_host_memory(root, table_bytes),
        *of_checkpoint,
    ]
    return [replace(finding, detail=_without_secrets(finding.detail)) for finding in findings]


def _check_checkpoint(folder: str) -> tuple[list[Finding], int]:
    """The findings, and the size of the n-gram tables."""
    if not Path(folder).is_dir():  # a hub name would start a 129 GiB download
        cure = "Give the folder that holds config.json. In a container, check that it is mounted."
        return [Finding("checkpoint", "failed", f"{folder} is not a folder", cure)], 0
    # Reading headers needs no device, and `import torch` would otherwise die of a broken torch_npu.
    os.environ["TORCH_DEVICE_BACKEND_AUTOLOAD"] = "0"
    from longcat_ascend.checkpoint.reader import Checkpoint

    try:
        checkpoint = Checkpoint.open(folder)
    except (UserError, OSError) as error:
        return [Finding("checkpoint", "failed", str(error), "Repair it as that says, then run this again.")], 0
    size = sum(shard.stat().st_size for shard in {tensor.shard for tensor in checkpoint.stored.values()})
    findings = [Finding("checkpoint", "ok", f"all {len(checkpoint.stored):,} tensors are there, {size / GIB:.1f} GiB")]
    if not (checkpoint.folder / "tokenizer.json").is_file():
        cure = "Download it with the weights, or pass --tokenizer to vLLM."
        findings.append(Finding("tokenizer", "warning", f"{folder} has no tokenizer.json", cure))
    return findings, 2 * sum(checkpoint.config.ngram_rows) * checkpoint.config.ngram_width


def _without_secrets(text: str) -> str:
    """We print no variable, but other programs' errors, which we quote, may."""
    for name, value in os.environ.items():
        if _SECRET_NAME.search(name.upper()) and len(value) >= 6:
            text = text.replace(value, f"<{name}>")
    return re.sub(r"://[^/\s]+@", "://<credentials>@", text)
