"""Run as a child process, since a broken driver can hang or crash whoever loads it. Its last line is JSON."""

import json
import sys
from contextlib import AbstractContextManager
from typing import Any

from longcat_ascend.host.risky_step import time_limit


def probe(wanted_devices: int | None) -> dict[str, Any]:
    with _stage("torch_npu"):
        import torch
        import torch_npu
        from vllm_ascend.device.device_config import check_ascend_device_type
        from vllm_ascend.utils import enable_custom_op

        from longcat_ascend.model import REQUIRED_OPS

        count = torch_npu.npu.device_count()
    devices = []
    for index in range(count)[:wanted_devices]:
        with _stage(f"device {index}"):
            torch_npu.npu.set_device(index)
            free, total = torch_npu.npu.mem_get_info()
            if torch.ones(4, device=f"npu:{index}").sum().item() != 4:
                raise RuntimeError(f"device {index} gave a wrong sum")
            devices.append({"name": torch_npu.npu.get_device_name(index), "free": free, "total": total})
    with _stage("vllm-ascend"):
        wrong_build = ""
        try:
            if devices:
                check_ascend_device_type()
        except RuntimeError as error:
            wrong_build = str(error)
        ops = {name: hasattr(torch_npu, name) for name in REQUIRED_OPS}
        enable_custom_op()
        ops["vllm-ascend's npu_sparse_flash_attention"] = hasattr(torch.ops._C_ascend, "npu_sparse_flash_attention")
    return {"devices": devices, "ops": ops, "wrong_build": wrong_build}


def _stage(name: str) -> AbstractContextManager[None]:
    """Each has its own limit, since opening a device can take a long time and a host has up to 16."""
    print(f"\nTrying {name}", flush=True)
    return time_limit()


if __name__ == "__main__":
    print(f"\n{json.dumps(probe(json.loads(sys.argv[1])))}")
