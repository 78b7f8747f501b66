"""Compile device.cpp once for each version of it and of torch."""

import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_SOURCE = Path(__file__).with_name("device.cpp")
_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC", "-Wl,-soname,libascendcl.so")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longcat-ascend" / "emulator"


def device_library() -> Path:
    torch = importlib.metadata.distribution("torch")
    key = hashlib.sha256(_SOURCE.read_bytes() + repr((torch.version, platform.machine(), _FLAGS)).encode())
    library = cache_folder() / f"device-{key.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(Path(str(torch.locate_file("torch"))), library)
    return library


def _compile(torch: Path, library: Path) -> None:
    if not shutil.which("g++"):
        raise FileNotFoundError("the emulator compiles a small library on first use and needs g++: install it")
    print("Compiling the emulated device, once...", file=sys.stderr)
    partial = library.with_suffix(".partial")
    command = ["g++", *_FLAGS, f"-I{torch}/include", str(_SOURCE), f"-L{torch}/lib", "-lc10", "-ltorch_cpu"]
    if subprocess.run([*command, "-o", str(partial)], stdout=sys.stderr).returncode:
        raise OSError("g++ could not compile the emulated device: it needs C++20 and the torch that `make venv` pins")
    partial.rename(library)
