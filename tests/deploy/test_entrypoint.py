"""The real entrypoint with rendered settings, and stand-ins for the programs that it starts."""

import os
import subprocess

import pytest

from longcat_ascend.spec.serve_flags import SERVE_FLAGS
from tests.deploy.containers import (
    KEY,
    Container,
    compose_config,
    compose_container,
    helm_container,
    helm_objects,
    write_program,
)

PLAIN = {"LONGCAT_MODEL": "/model", "VLLM_API_KEY": KEY}


def enter(container, folder, doctor_status=0):
    """The exit status, and what the programs were given and the entrypoint said, as text."""
    write_program(folder / "bin/longcat-ascend", f'echo "longcat-ascend $*"; exit {doctor_status}')
    write_program(folder / "bin/vllm", f'echo "vllm $* "; echo "same process: $((PPID == {os.getpid()}))"; env')
    command, variables = container.as_process(folder)
    child = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
    return child.returncode, child.stdout


def test_cann_then_the_preflight_then_vllm_in_its_place(tmp_path):
    config = compose_config(VLLM_API_KEY=KEY, WEIGHTS="/my weights", FLAGS="""--x '{"a": "b c"}'""")
    status, output = enter(compose_container(config), tmp_path)
    doctor, vllm, process, *variables = output.splitlines()
    assert (status, doctor, process) == (0, "longcat-ascend doctor /my weights --devices 8", "same process: 1")
    assert vllm.startswith("vllm serve /my weights --tensor-parallel-size 8 ")
    assert vllm.endswith(' --x {"a": "b c"} ')
    assert " ".join(SERVE_FLAGS) in vllm
    assert KEY not in vllm
    assert "SOURCED= ascend-toolkit cann-9.2.1 nnal" in variables


def test_a_failed_preflight_stops_the_start_unless_switched_off(tmp_path):
    status, output = enter(Container(["serve"], PLAIN), tmp_path, doctor_status=1)
    assert (status, "vllm serve" in output) == (2, False)
    assert "vllm serve" in enter(Container([], PLAIN | {"LONGCAT_PREFLIGHT": "off"}), tmp_path, doctor_status=1)[1]


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("VLLM_API_KEY", ""),
        ("VLLM_API_KEY", "from-a-file\n"),
        ("LONGCAT_MODEL", ""),
        ("LONGCAT_SOURCE", "ftp"),
        ("LONGCAT_DEVICES", "eight"),
        ("LONGCAT_DEVICES", "12"),
        ("LONGCAT_NODE_RANK", "1"),
    ],
)
def test_a_bad_setting_is_named(tmp_path, name, value):
    status, output = enter(Container(["serve"], PLAIN | {name: value}), tmp_path)
    assert (status, name in output, "vllm serve" in output) == (2, True, False)


@pytest.mark.parametrize(("source", "library"), [("huggingface", "huggingface_hub"), ("modelscope", "modelscope")])
def test_weights_from_a_hub_are_served_from_its_cache(tmp_path, source, library):
    (tmp_path / f"{library}.py").write_text("def snapshot_download(name): print('progress'); return '/cache/' + name")
    variables = PLAIN | {"LONGCAT_SOURCE": source, "LONGCAT_MODEL": "o'wner/model", "PYTHONPATH": str(tmp_path)}
    assert "vllm serve /cache/o'wner/model " in enter(Container(["serve"], variables), tmp_path)[1]


def test_a_follower_of_a_group_of_a3_nodes(tmp_path):
    objects = helm_objects(nodesPerReplica=3, devicesPerNode=16, flags=["--max-model-len", 1000000])
    pod = objects["LeaderWorkerSet/cat-engine"]["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    _, output = enter(helm_container(pod, "/model", worker_index=2), tmp_path)
    assert "--tensor-parallel-size 8 " in output
    assert (
        "--headless --data-parallel-start-rank 4 --enable-expert-parallel --data-parallel-size 6 "
        "--data-parallel-size-local 2 --data-parallel-address 127.0.0.1 " in output
    )
    assert "--max-model-len 1000000 " in output
    assert {"HCCL_IF_IP=127.0.0.1", "HCCL_SOCKET_IFNAME=lo"} <= set(output.splitlines())


def test_the_charts_test_checks_the_service(tmp_path):
    container = helm_container(helm_objects()["Pod/cat-check"], "/model")
    assert enter(container, tmp_path) == (0, "longcat-ascend check /model --url http://cat:8000\n")
