"""`make venv`, with a Python that pretends to be on another machine and a pip that only takes notes."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
SUITABLE = {"system": "Linux", "machine": "x86_64", "python_version": "3.12.3", "libc_ver": ("glibc", "2.35")}


def make(folder, has_cpu_torch=True, **machine):
    for name in ("Makefile", "pyproject.toml"):
        shutil.copy(ROOT / name, folder)
    shutil.copytree(ROOT / "requirements", folder / "requirements")
    refused = "show*" if has_cpu_torch else "show*|*+cpu"
    programs = {
        ".venv/bin/pip": f'#!/bin/sh\ncase "$*" in {refused}) exit 1;; esac\necho "PIP $*"',
        "python": f"""#!{sys.executable}
import platform, runpy, sys
vars(platform).update({{name: lambda value=value: value for name, value in {SUITABLE | machine}.items()}})
if sys.argv[1].endswith(".py"):
    runpy.run_path(sys.argv[1], run_name="__main__")""",
    }
    for name, text in programs.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
        (folder / name).chmod(0o755)
    command = ["make", "--silent", "venv", "PYTHON=./python", "SECONDS_TO_STOP=0"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True)


@pytest.mark.parametrize(
    ("machine", "cause"),
    [
        ({"system": "Darwin", "machine": "arm64"}, "this is Darwin on arm64"),
        ({"python_version": "3.13.1"}, "this is 3.13.1"),
        ({"python_version": "3.15.1"}, "this is 3.15.1"),
        ({"python_version": "3.10.12"}, "this is 3.10.12"),
        ({"libc_ver": ("glibc", "2.31")}, "has glibc 2.31"),
        ({"libc_ver": ("", "")}, "another C library"),
    ],
)
def test_an_unsuitable_machine_downloads_nothing(tmp_path, machine, cause):
    done = make(tmp_path, **machine)
    assert done.returncode
    assert cause in done.stderr
    assert "PIP" not in done.stdout


@pytest.mark.parametrize(
    ("minors", "chosen"),
    [
        ({"python3": 12, "python3.11": 11}, "python3"),
        ({"python3": 15, "python3.11": 11, "python3.12": 12}, "python3.11"),
        ({"python3": 15, "python3.11": 11}, "python3.11"),
        ({"python3": 15, "python3.12": 12}, "python3.12"),
        ({"python3": 15}, "python3"),  # which then says what is missing
    ],
)
def test_a_python_that_vllm_ascend_is_built_for_is_chosen(tmp_path, minors, chosen):
    for name, minor in minors.items():
        program = f"#!{sys.executable} -IS\nimport sys\nsys.version_info = (3, {minor})\nexec(sys.argv[2])"
        (tmp_path / name).write_text(program)
        (tmp_path / name).chmod(0o755)
    command = [shutil.which("make"), "--dry-run", "tools"]
    done = subprocess.run(command, cwd=ROOT, env={"PATH": str(tmp_path)}, capture_output=True, text=True)
    assert done.stdout.startswith(f"PYTHON={chosen} ")


@pytest.mark.emulator  # which needs g++, as this does
@pytest.mark.parametrize(("has_cpu_torch", "first"), [(True, "torch==2.13.0+cpu"), (False, "fetch the CUDA build")])
def test_a_cuda_torch_is_fetched_only_after_a_notice(tmp_path, has_cpu_torch, first):
    done = make(tmp_path, has_cpu_torch)
    assert done.returncode == 0
    assert first in done.stdout.splitlines()[0]
    assert ("torch==2.13.0\n" in done.stdout) != has_cpu_torch
