"""Compile the C++ files once for each version of them and of torch."""

import hashlib
import importlib.metadata
import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

from filelock import FileLock

_FLAGS = ("-std=c++20", "-O1", "-shared", "-fPIC")


def cache_folder() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "longcat-ascend" / "emulator"


def device_library() -> Path:
    torch = Path(str(importlib.metadata.distribution("torch").locate_file("torch")))
    flags = ("-Wl,-soname,libascendcl.so", f"-I{torch}/include", f"-L{torch}/lib", "-lc10", "-ltorch_cpu")
    return _library("device", *flags)


def loopback_library() -> Path:
    return _library("mooncake_loopback", "-Wl,--as-needed", "-ldl")


def _library(name: str, *flags: str) -> Path:
    source, torch = Path(__file__).with_name(f"{name}.cpp"), importlib.metadata.version("torch")
    key = hashlib.sha256(source.read_bytes() + repr((torch, platform.machine(), _FLAGS, flags)).encode())
    library = cache_folder() / f"{name}-{key.hexdigest()[:16]}.so"
    if not library.exists():
        library.parent.mkdir(parents=True, exist_ok=True)
        with FileLock(library.with_suffix(".lock")):
            if not library.exists():
                _compile(source, flags, library)
    return library


def _compile(source: Path, flags: tuple[str, ...], library: Path) -> None:
    if not shutil.which("g++"):
        raise FileNotFoundError("the emulator compiles a small library on first use and needs g++: install it")
    print(f"Compiling the emulator's {source.name}, once...", file=sys.stderr)
    partial = library.with_suffix(".partial")
    if subprocess.run(["g++", *_FLAGS, str(source), *flags, "-o", str(partial)], stdout=sys.stderr).returncode:
        raise OSError("g++ could not compile the emulated device: it needs C++20 and the torch that `make venv` pins")
    partial.rename(library)
