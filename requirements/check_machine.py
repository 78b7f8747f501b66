"""`make` runs this before it downloads anything, on whatever Python 3 it finds: can the emulator be installed?"""

import importlib.util
import platform
import shutil
import sys


def obstacles():
    """vllm-ascend's wheels set the first three limits."""
    system, machine, python = platform.system(), platform.machine(), platform.python_version()
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        yield f"It needs Linux on x86_64 or aarch64, and this is {system} on {machine}. Use a Linux virtual machine."
        return
    if python.split(".")[:2] not in (["3", "11"], ["3", "12"]):
        yield (
            f"vllm-ascend is built only for Python 3.11 and 3.12, and this is {python}. "
            "Install one beside it. If it is not on PATH, name it, as in `make demo PYTHON=/opt/bin/python3.12`."
        )
    library, version = platform.libc_ver()
    if library != "glibc" or [int(part) for part in version.split(".")[:2]] < [2, 34]:
        found = f"{library} {version}" if library else "another C library"
        yield f"It needs glibc 2.34 or later, and this machine has {found}. Use Ubuntu 22.04, Debian 12 or later."
    if not shutil.which("g++"):
        yield "It needs g++, to compile the emulated device. Install it."
    if not importlib.util.find_spec("ensurepip"):
        yield "It needs Python's venv module. On Debian and Ubuntu, install python3-venv."


if __name__ == "__main__":
    found = list(obstacles())
    sys.exit("\n  ".join(["The emulator cannot be installed here. Nothing was downloaded.", *found]) if found else 0)
