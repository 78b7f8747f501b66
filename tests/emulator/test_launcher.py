import json
import os
import subprocess
import sys

import pytest

from longcat_ascend.cli import main
from longcat_ascend.emulator.launcher import environment
from longcat_ascend.emulator.settings import Settings

pytestmark = pytest.mark.emulator

PROBE = """
from longcat_ascend.emulator import trace  # before torch, which imports it too
import json, socket, sys, torch
server = socket.create_server(("", 0))
print(json.dumps([torch.npu.get_soc_version(), torch.npu.device_count(), torch.npu.mem_get_info()[1],
                  server.getsockname()[0], sys.argv[1:]]))
sys.exit(7)
"""


def test_an_inner_emulate_overrides_the_outer_and_passes_arguments_and_status_through(tmp_path):
    options = ["--chip", "A3", "--devices", "3", "--memory", "0.5"]
    command = ["longcat-ascend", "emulate", *options, "--", "python", "-c", PROBE, "--chip", "--", "a b"]
    done = subprocess.run(command, env=environment(Settings()), cwd=tmp_path, stdout=subprocess.PIPE)
    assert json.loads(done.stdout) == [250, 3, 1 << 29, "127.0.0.1", ["--chip", "--", "a b"]]
    assert done.returncode == 7
    assert not list(tmp_path.iterdir())


def test_torch_npu_can_be_imported_before_torch():
    code = "import torch_npu; print(torch_npu.npu.get_device_name())"
    assert subprocess.check_output([sys.executable, "-c", code], env=environment(Settings())) == b"Ascend910B1\n"


@pytest.mark.parametrize(
    "options, cause",
    [("--devices 0", "--devices"), ("--memory 0", "--memory"), ("--memory nan", "--memory"), ("", "PATH")],
)
def test_bad_arguments_are_named(options, cause, capsys):
    assert main(["emulate", *options.split(), "--", "no-such-program"]) == 2
    assert cause in capsys.readouterr().err


def test_a_missing_compiler_is_named(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(os, "environ", os.environ | {"XDG_CACHE_HOME": str(tmp_path), "PATH": str(tmp_path)})
    assert main(["emulate", "--", "no-such-program"]) == 2
    assert "needs g++" in capsys.readouterr().err
