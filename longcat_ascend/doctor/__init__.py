"""`doctor`: everything that is wrong with this machine at once, each with its fix."""

import argparse
from dataclasses import replace
from pathlib import Path

from longcat_ascend.doctor import devices, engine, host, npu_smi, software
from longcat_ascend.doctor.diagnosis import Diagnosis
from longcat_ascend.host.secrets import without_secrets
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.flags import given_settings


def examine(checkpoint: str | None, wanted_devices: int | None, flags: argparse.Namespace) -> list[Diagnosis]:
    """`wanted_devices` is this host's part of the engine that `flags` describe."""
    root, given = Path("/"), EngineSpec(**given_settings(flags))
    wanted_devices = wanted_devices or (given.ranks if given.ranks > 1 else None)
    probed, table = devices.run_probe(wanted_devices), npu_smi.read()
    found = probed.get("devices", [])
    diagnoses = [
        *software.check_packages(),
        software.check_plugin(),
        software.check_settings(),
        *host.check_installation(root, devices_work=bool(found)),
        npu_smi.check_health(table),
        *devices.check_chip([device["name"] for device in found] or npu_smi.chip_names(table)),
        *devices.check_devices(probed, wanted_devices, given.gpu_memory_utilization),
        host.check_shared_memory(root),
        *engine.check_engine(root, checkpoint, flags, [device["total"] for device in found]),
    ]
    return [replace(diagnosis, detail=without_secrets(diagnosis.detail)) for diagnosis in diagnoses]
