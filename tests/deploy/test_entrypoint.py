"""The real entrypoint with rendered settings, and stand-ins for the programs that it starts."""

import json
import os
import shlex
import subprocess

import pytest

from longcat_ascend.checkpoint.presets import LONGCAT_2_0, PUBLISHED
from longcat_ascend.cli import main
from longcat_ascend.spec.chips import CHIPS
from tests.deploy.containers import (
    KEY,
    Container,
    compose_config,
    compose_container,
    helm_container,
    helm_objects,
    write_program,
)

OF_A_CONTAINER = "--shutdown-timeout 300 --host 127.0.0.1 --port 8000 --middleware longcat_ascend.serving.drain.Drain"


@pytest.fixture
def model(tmp_path):
    (folder := tmp_path / "o'wner/my weights").mkdir(parents=True)
    (folder / "config.json").write_text(json.dumps(PUBLISHED))
    return folder


@pytest.fixture
def enter(tmp_path, model):
    """Gives the exit status, and what the programs were given and the entrypoint said, as text."""

    def run(container=None, doctor_status=0, chip="A2", **settings):
        write_program(tmp_path / "bin/longcat-ascend", f'echo "longcat-ascend $*"; exit {doctor_status}')
        write_program(tmp_path / "bin/vllm", f'echo "vllm $* "; echo "same process: $((PPID == {os.getpid()}))"; env')
        row = f"| 0   | 0000:C1:00.0  | 0    0 / 0    26838/ {CHIPS[chip].memory_bytes >> 20}    |"
        write_program(tmp_path / "bin/npu-smi", f"echo '{row}'")
        container = container or Container([], {"LONGCAT_MODEL": str(model), "VLLM_API_KEY": KEY})
        command, variables = container.as_process(tmp_path)
        variables = {"PYTHONPATH": os.environ.get("PYTHONPATH", "")} | variables | settings
        child = subprocess.run(command, env=variables, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True)
        return child.returncode, child.stdout

    return run


def under_compose(model, **settings):
    return compose_container(compose_config(VLLM_API_KEY=KEY, WEIGHTS=model, **settings))


def under_helm(model, **values):
    return helm_container(helm_objects(**values)["Deployment/cat-engine"]["spec"]["template"], model)


def test_cann_then_the_preflight_then_vllm_in_its_place(enter, model):
    status, output = enter(under_compose(model, FLAGS="""--seed 1\n  --x '{"a": "b c"}'"""))
    doctor, vllm, process, *variables = output.splitlines()
    assert (status, process) == (0, "same process: 1")
    assert doctor.startswith(f"longcat-ascend doctor {model} --devices 8 -dp 1 --tensor-parallel-size 8 ")
    assert vllm.endswith(' --seed 1 --x {"a": "b c"} ')
    assert KEY not in vllm
    assert "SOURCED= ascend-toolkit cann-9.2.1 nnal" in variables


@pytest.mark.parametrize(
    ("chip", "devices", "flags"),
    [
        ("A2", 4, ""),
        ("A2", 8, "-dcp 8 --kv-offloading-size 100"),
        ("A2-32GB", 8, "--no-mtp --ngram-tables host --kv-cache-dtype int8"),
        ("A3", 16, ""),
        ("A2-32GB", 8, "--gpu-memory-utilization 0.9"),
    ],
)
def test_compose_and_helm_start_what_plan_prints(enter, model, capsys, chip, devices, flags):
    main(["plan", str(model), "--chip", chip, "--devices", str(devices), *flags.split(), "--json"])
    planned = shlex.split(json.loads(capsys.readouterr().out)["command"])
    variables, command = planned[: planned.index("vllm")], planned[planned.index("vllm") :]
    assert ("mtp" in " ".join(command[3:])) == ("--no-mtp" not in flags)
    flags, _, cache = flags.partition(" --kv-offloading-size ")
    for container in (
        under_compose(model, DEVICES=devices, FLAGS=flags, HOST_CACHE_GIB=cache),
        under_helm(model, devicesPerNode=devices, flags=flags.split(), hostCacheGiB=int(cache or 0)),
    ):
        lines = enter(container, chip=chip)[1].splitlines()
        assert lines[1] == f"{' '.join(command)} {OF_A_CONTAINER} "
        assert set(variables) <= set(lines)


def test_flags_that_only_vllm_reads_come_last_and_replace_our_defaults(enter, model):
    own = "--speculative-config.method mtp --speculative-config.num_speculative_tokens 2 --max_model_len auto"
    _, output = enter(under_compose(model, FLAGS=f"{own} --tensor_parallel_size=4"))
    assert f"vllm serve {model} --tensor-parallel-size 4 --served-model-name longcat " in output
    assert f"{OF_A_CONTAINER} {own} \n" in output
    assert "not fitted to the devices, because `plan` cannot read your --speculative-config.method." in output


@pytest.mark.parametrize("flags", [[], ["--dtype", "bfloat16"], ["--max-model-len", "256K"]], ids=str)
def test_a_group_shards_longcat_2s_cache(enter, model, flags):
    (model / "config.json").write_text(json.dumps(LONGCAT_2_0))
    group = helm_objects(nodesPerReplica=16, flags=flags)["LeaderWorkerSet/cat-engine"]["spec"]["leaderWorkerTemplate"]
    _, output = enter(helm_container(group["leaderTemplate"], model))
    assert " --decode-context-parallel-size 8 " in next(line for line in output.splitlines() if line.startswith("vllm"))


def test_flags_pasted_from_a_page(enter, model):
    _, output = enter(under_compose(model, FLAGS="-tp 4 \\\n  --seed 1 \\\n--no-mtp"))
    assert f"vllm serve {model} --tensor-parallel-size 4 --max-model-len 983040 --served-model-name " in output
    assert f"{OF_A_CONTAINER} --seed 1 \n" in output
    status, output = enter(under_compose(model, FLAGS="-tp\N{NO-BREAK SPACE}4"))
    assert (status, "plain spaces" in output) == (2, True)


def test_a_failed_preflight_stops_the_start_unless_switched_off(enter):
    status, output = enter(doctor_status=1)
    assert (status, "vllm serve" in output) == (2, False)
    assert "vllm serve" in enter(doctor_status=1, LONGCAT_PREFLIGHT="off")[1]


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
        ("LONGCAT_HOST_CACHE_GIB", "200G"),
        ("LONGCAT_ROLE", "router"),
    ],
)
def test_a_bad_setting_is_named(enter, name, value):
    status, output = enter(**{name: value})
    assert (status, name in output, "vllm serve" in output) == (2, True, False)


@pytest.mark.parametrize(("source", "library"), [("huggingface", "huggingface_hub"), ("modelscope", "modelscope")])
def test_weights_from_a_hub_are_served_from_its_cache(enter, model, tmp_path, source, library):
    stand_in = f"import {library}; {library}.snapshot_download = lambda name: {str(tmp_path)!r} + '/' + name"
    (tmp_path / "sitecustomize.py").write_text(stand_in)
    (tmp_path / "modelscope.py").touch()
    path = os.pathsep.join([str(tmp_path), os.environ.get("PYTHONPATH", "")])
    _, output = enter(LONGCAT_SOURCE=source, LONGCAT_MODEL="o'wner/my weights", PYTHONPATH=path, HF_HUB_OFFLINE="1")
    assert f"vllm serve {model} " in output


def test_a_follower_of_a_group_of_a3_nodes(enter, model):
    own = {"HCCL_SOCKET_IFNAME": "mine", "LONGCAT_ASCEND_PROLOG": "off"}
    objects = helm_objects(nodesPerReplica=4, devicesPerNode=16, flags=["--max-model-len", 900000], env=own)
    pod = objects["LeaderWorkerSet/cat-engine"]["spec"]["leaderWorkerTemplate"]["workerTemplate"]
    _, output = enter(helm_container(pod, model, worker_index=2))
    assert "--tensor-parallel-size 8 --data-parallel-size 8 --enable-expert-parallel --max-model-len 900000 " in output
    assert " --headless --data-parallel-size-local 2 --data-parallel-start-rank 4 " in output
    assert " --data-parallel-address 127.0.0.1 " in output
    assert {"HCCL_IF_IP=127.0.0.1", "GLOO_SOCKET_IFNAME=lo", *map("=".join, own.items())} <= set(output.splitlines())


def test_the_charts_test_checks_the_service(enter):
    container = helm_container(helm_objects()["Pod/cat-check"], "/model")
    assert enter(container) == (0, "longcat-ascend check /model --url http://cat:8000\n")
