"""Installed from a wheel or from git, the project works outside the checkout."""

import importlib.metadata
import json
import os
import shutil
import subprocess
import sys
import venv
import zipfile
from pathlib import Path

import pytest
from packaging.requirements import Requirement

from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.emulator.settings import active

ROOT = Path(__file__).parents[1]
STACK = ("vllm", "torch_npu", "triton")


def run(*command, **options):
    """As a user would: off the emulator, and with no path to the checkout."""
    kept = {name: value for name, value in os.environ.items() if name != "PYTHONPATH" and "EMULATED" not in name}
    return subprocess.run(list(map(str, command)), env=kept, text=True, capture_output=True, **options)


def environment_like_ours(folder, without=()):
    """A new virtual environment that links to our packages, but not to this project."""
    venv.create(folder, symlinks=True)
    (packages,) = folder.glob("lib/*/site-packages")
    for source in (Path(entry) for entry in sys.path if entry.endswith("site-packages")):
        for package in source.iterdir():
            is_left_out = "longcat" in package.name or package.name.startswith(("__pycache__", *without))
            if not is_left_out and not (packages / package.name).exists():
                (packages / package.name).symlink_to(package)
    return folder / "bin"


def install(programs, source):
    """Returns what pip installed."""
    report = programs.parent / "report.json"
    run(programs / "python", "-m", "pip", "install", "--report", report, source, check=True)
    return [item["metadata"]["name"] for item in json.loads(report.read_text())["install"]]


@pytest.fixture(scope="module")
def wheel(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wheel")
    run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", folder, f"git+file://{ROOT}", check=True)
    return next(folder.glob("*.whl"))


def test_the_wheel_holds_the_patches(wheel):
    shipped = set(zipfile.ZipFile(wheel).namelist())
    assert {f"longcat_ascend/patches/{path.name}" for path in ROOT.glob("patches/*.py")} <= shipped


def test_a_new_environment_gets_the_tokenizers_api_that_the_image_has(wheel):
    (ours,) = importlib.metadata.distributions(name="longcat-ascend", path=[str(wheel)])
    allowed = next(each.specifier for each in map(Requirement, ours.requires) if each.name == "tokenizers")
    assert importlib.metadata.version("tokenizers") in allowed and "1.0.1" not in allowed


@pytest.mark.parametrize("source", ["wheel", pytest.param("git", marks=pytest.mark.full)])
def test_the_demo_runs_and_nothing_else_is_replaced(tmp_path, wheel, source):
    programs = environment_like_ours(tmp_path / "venv")
    assert install(programs, wheel if source == "wheel" else f"git+file://{ROOT}") == ["longcat-ascend"]
    ours = programs / "longcat-ascend"
    _, script = Path(shutil.which("vllm")).read_text().split("\n", 1)
    (programs / "vllm").write_text(f"#!{programs}/python\n{script}")
    (programs / "vllm").chmod(0o755)
    demo = run(*([ours, "emulate", "--"] if active() else []), ours, "demo", cwd=tmp_path)
    assert demo.returncode == 0, demo.stdout + demo.stderr


def test_without_vllm(tmp_path, wheel):
    programs = environment_like_ours(tmp_path / "venv", without=(*STACK, "transformers"))
    assert install(programs, wheel) == ["longcat-ascend"]
    ours, small = programs / "longcat-ascend", write_random(tmp_path / "small")
    assert run(ours, "plan", small, "--chip", "A2", "--devices", 1, cwd=tmp_path).returncode == 0
    assert run(ours, "quantize", small, "int8", cwd=tmp_path).returncode == 0
    script = "from longcat_ascend.reference import load; print(len(load('int8').generate([5, 6], 3)))"
    assert run(programs / "python", "-c", script, cwd=tmp_path).stdout == "3\n"
    for command in (["check", small], ["demo"], ["bench", "decode", small, "--chip", "A2", "--devices", 1]):
        refused = run(ours, *command, cwd=tmp_path)
        assert (refused.returncode, "make venv" in refused.stderr) == (2, True), refused.stderr
