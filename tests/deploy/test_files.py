"""The deployment files, judged by their own tools, and rollout.sh against a stand-in for Docker's engine."""

import codecs
import json
import os
import shutil
import subprocess

import pytest
import yaml

from longcat_ascend import versions
from tests.deploy.containers import (
    DEPLOY,
    KEY,
    REQUIRED_VALUES,
    compose_config,
    helm_objects,
    run,
    tool,
    write_program,
)

SETTINGS = {"VLLM_API_KEY": KEY, "WEIGHTS": "/data/longcat"}


@pytest.mark.parametrize(
    "command",
    [
        ["hadolint", DEPLOY / "Dockerfile"],
        ["shellcheck", *DEPLOY.rglob("*.sh")],
        ["check-jsonschema", "--builtin-schema=vendor.compose-spec", *DEPLOY.glob("compose/[bcd]*.yaml")],
        ["helm", "lint", "--strict", DEPLOY / "helm", "--set-json", json.dumps(REQUIRED_VALUES)],
    ],
    ids=lambda command: command[0],
)
def test_linters_find_nothing(command):
    assert "warning" not in run(*command).lower()


def test_the_files_name_this_release_and_its_base_image():
    ours = versions.installed("longcat-ascend")
    assert f"vllm-ascend:v{versions.ENGINE['vllm-ascend']}\n" in (DEPLOY / "Dockerfile").read_text()
    assert yaml.safe_load((DEPLOY / "helm/Chart.yaml").read_text())["appVersion"] == ours
    assert compose_config(**SETTINGS)["services"]["engine"]["image"] == f"longcat-ascend:{ours}"


@pytest.mark.parametrize("count", [1, 8, 16])
def test_compose_passes_just_the_devices_and_publishes_on_loopback(count):
    engine = compose_config(**SETTINGS, DEVICES=count)["services"]["engine"]
    wanted = {"davinci_manager", "devmm_svm", "hisi_hdc", *(f"davinci{index}" for index in range(count))}
    assert {device["source"].removeprefix("/dev/") for device in engine["devices"]} == wanted
    assert [port["host_ip"] for port in engine["ports"]] == ["127.0.0.1"]
    assert not {"privileged", "network_mode"} & engine.keys()


def test_compose_needs_a_key():
    with pytest.raises(RuntimeError, match="VLLM_API_KEY"):
        compose_config(settings_file=DEPLOY / "compose/settings.example", WEIGHTS="/data")


def test_settings_saved_on_windows(tmp_path):
    text = "".join(f"{name}={value}\r\n" for name, value in SETTINGS.items()) + "\r\n"
    (tmp_path / "env").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert compose_config(settings_file=tmp_path / "env") == compose_config(**SETTINGS)


def roll_out(folder, settings, failing_host="none"):
    """The result, and each Docker call as (host, action, the service as rendered for it)."""
    shutil.copytree(DEPLOY, folder / "deploy", ignore=shutil.ignore_patterns(".env"))
    (folder / "deploy/compose/.env").write_text(f"VLLM_API_KEY={KEY}\nWEIGHTS=/data\n{settings}\n")
    compose, log = tool("docker-compose"), folder / "calls.yaml"
    log.touch()
    stand_in = f"""
        shift; files=()
        while [[ $1 == -f ]]; do files+=(-f "$2"); shift 2; done
        [[ $1 == config ]] && exec {compose} "$@"
        echo "- [${{DOCKER_HOST:-here}}, $*, $({compose} "${{files[@]}}" config --format=json | tr -d '\\n')]" >>{log}
        [[ $1 != up || ${{DOCKER_HOST:-}} != ssh://{failing_host} ]]"""
    write_program(folder / "bin/docker", stand_in)
    environment = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    child = subprocess.run([folder / "deploy/compose/rollout.sh"], env=environment, capture_output=True, text=True)
    calls = yaml.safe_load(log.read_text()) or []
    return child, [(host, action, *config["services"].values()) for host, action, config in calls if action != "build"]


def test_replicas_roll_one_at_a_time_and_stop_at_a_failure(tmp_path):
    child, calls = roll_out(tmp_path, 'HOSTS="192.0.2.1 192.0.2.2 192.0.2.3"', failing_host="192.0.2.2")
    assert child.returncode != 0
    steps = [("here", "up --detach"), ("ssh://192.0.2.1", "up --wait"), ("ssh://192.0.2.2", "up --wait")]
    assert [call[:2] for call in calls] == steps
    assert calls[0][2]["environment"]["LONGCAT_REPLICAS"] == "192.0.2.1 192.0.2.2 192.0.2.3"
    assert [call[2]["ports"][0]["host_ip"] for call in calls] == ["127.0.0.1", "192.0.2.1", "192.0.2.2"]


def test_a_group_gets_its_ranks_from_one_file(tmp_path):
    child, calls = roll_out(tmp_path, 'HOSTS="192.0.2.1 192.0.2.2"\r\nLAYOUT=group\r')
    assert child.returncode == 0, child.stderr
    balancer, leader, follower = (service for _, action, service in calls if action == "up --detach")
    assert balancer["environment"]["LONGCAT_REPLICAS"] == "192.0.2.1"
    names = ("NODES", "NODE_RANK", "NODE_ADDRESS", "LEADER")
    assert [follower["environment"][f"LONGCAT_{name}"] for name in names] == ["2", "1", "192.0.2.2", "192.0.2.1"]
    assert [bool(node["healthcheck"].get("disable")) for node in (leader, follower)] == [False, True]


@pytest.mark.parametrize("settings", ["", "HOSTS=192.0.2.1,192.0.2.2", "HOSTS=192.0.2.1\nLAYOUT=ring"])
def test_bad_rollout_settings_touch_no_host(tmp_path, settings):
    child, calls = roll_out(tmp_path, settings)
    assert (child.returncode, calls) == (2, [])


def test_the_chart_meets_the_kubernetes_schemas_strictly(tmp_path):
    objects = helm_objects(flags=["--seed", 1], env={"A": 1}, resources={"limits": {"memory": "1Gi"}})
    # The validator knows no LeaderWorkerSet and would pass anything, so it gets the pods inside.
    group = helm_objects(nodesPerReplica=2, hostIPC=True)["LeaderWorkerSet/cat-engine"]["spec"]["leaderWorkerTemplate"]
    assert group["workerTemplate"]["spec"]["hostIPC"] is True
    pods = [
        {"apiVersion": "v1", "kind": "PodTemplate", "metadata": {"name": role}, "template": group[f"{role}Template"]}
        for role in ("leader", "worker")
    ]
    (tmp_path / "all.yaml").write_text(yaml.safe_dump_all([*objects.values(), *pods]))
    assert run("kubernetes-validate", "--strict", tmp_path / "all.yaml").count(" passed ") == len(objects) + 2


def test_replicas_roll_without_a_spare_card_and_have_time_to_load_and_drain():
    objects = helm_objects(npuResource="huawei.com/npu", devicesPerNode=4, startSeconds=7200, drainSeconds=900)
    spec = objects["Deployment/cat-engine"]["spec"]
    pod = spec["template"]["spec"]
    [container] = pod["containers"]
    assert spec["strategy"]["rollingUpdate"] == {"maxSurge": 0, "maxUnavailable": 1}
    assert container["resources"]["limits"] == {"huawei.com/npu": 4}
    assert container["startupProbe"]["periodSeconds"] * container["startupProbe"]["failureThreshold"] >= 7200
    assert spec["progressDeadlineSeconds"] > 7200
    assert pod["terminationGracePeriodSeconds"] > 900 + int(container["lifecycle"]["preStop"]["exec"]["command"][1])
    assert objects["Service/cat"]["spec"]["type"] == "ClusterIP"


def test_only_a_groups_leader_is_probed_scraped_and_sent_requests():
    objects = helm_objects(nodesPerReplica=2, podMonitor=True)
    group = objects["LeaderWorkerSet/cat-engine"]["spec"]["leaderWorkerTemplate"]
    selectors = [objects["Service/cat-replicas"]["spec"]["selector"]]
    selectors.append(objects["PodMonitor/cat-engine"]["spec"]["selector"]["matchLabels"])
    for pod, leads in ((group["leaderTemplate"], True), (group["workerTemplate"], False)):
        assert [selector.items() <= pod["metadata"]["labels"].items() for selector in selectors] == [leads, leads]
        assert ("livenessProbe" in pod["spec"]["containers"][0]) == leads


@pytest.mark.parametrize(
    ("values", "named"),
    [({"secretName": ""}, "secretName"), ({"weights": {}}, "weights.volume"), ({"replica": 2}, "replica")],
)
def test_the_chart_names_a_missing_or_misspelt_value(values, named):
    with pytest.raises(RuntimeError, match=named):
        helm_objects(**values)
