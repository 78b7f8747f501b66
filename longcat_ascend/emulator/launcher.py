"""The environment in which a process, and each of its children, finds emulated NPUs."""

import os
import sys
from pathlib import Path

from longcat_ascend.emulator.build import device_library, loopback_library
from longcat_ascend.emulator.settings import Settings

_SITE = Path(__file__).with_name("site")
_LOOPBACK = {
    "VLLM_HOST_IP": "127.0.0.1",
    "MASTER_ADDR": "127.0.0.1",
    "GLOO_SOCKET_IFNAME": "lo",
    "VLLM_NO_USAGE_STATS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
}
_TRITON = {"TRITON_INTERPRET": "1"}
_DEFAULTS = {
    "OMP_NUM_THREADS": "1",  # ranks share a few cores
    # glibc would hand each freed tensor back to Linux, and fault its pages in again for the next.
    "MALLOC_MMAP_THRESHOLD_": str(32 << 20),
    "MALLOC_TRIM_THRESHOLD_": str(128 << 20),
}
_DROPPED = (
    "PYTHONDONTWRITEBYTECODE",  # without cached bytecode every import of vLLM takes several times as long
    "TORCH_DEVICE_BACKEND_AUTOLOAD",  # `import torch` must load the device
    "ASCEND_RT_VISIBLE_DEVICES",  # it would speak of other devices than these
)


def environment(settings: Settings) -> dict[str, str]:
    """This process's environment, changed so that a command started in it runs on the emulator."""
    device_library()
    inherited = {name: value for name, value in os.environ.items() if name not in _DROPPED}
    paths = {"PYTHONPATH": _prepend(_SITE, "PYTHONPATH"), "PATH": _prepend(Path(sys.executable).parent, "PATH")}
    paths["LD_PRELOAD"] = _prepend(loopback_library(), "LD_PRELOAD")
    return _DEFAULTS | inherited | _LOOPBACK | _TRITON | paths | settings.variables()


def _prepend(folder: Path, variable: str) -> str:
    others = [entry for entry in os.environ.get(variable, "").split(os.pathsep) if entry not in ("", str(folder))]
    return os.pathsep.join([str(folder), *others])
