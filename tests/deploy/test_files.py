"""The deployment files, judged by their own tools."""

import codecs
import json
import os
import re
import sys

import pytest
import yaml

from longcat_ascend import versions
from tests.deploy.containers import (
    DEPLOY,
    KEY,
    REQUIRED_VALUES,
    ROOT,
    compose_config,
    helm_container,
    helm_objects,
    run,
)

SETTINGS = {"VLLM_API_KEY": KEY, "WEIGHTS": "/data/longcat"}
PLAIN_YAML = [path for path in DEPLOY.glob("compose/*.yaml") if "!reset" not in path.read_text()]
APART = {"layout": "disaggregated", "balancer": {"routerImage": "example.test/router:1"}}


@pytest.mark.parametrize(
    "command",
    [
        ["hadolint", *DEPLOY.glob("*Dockerfile")],
        ["shellcheck", *DEPLOY.rglob("*.sh")],
        ["check-jsonschema", "--builtin-schema=vendor.compose-spec", *PLAIN_YAML],
        ["check-jsonschema", "--builtin-schema=vendor.github-workflows", ROOT / ".github/workflows/ci.yml"],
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
    assert f"vllm-router=={versions.installed('vllm-router')}\n" in (DEPLOY / "router.Dockerfile").read_text()


@pytest.mark.parametrize("count", [1, 8, 16])
def test_compose_passes_just_the_devices_and_publishes_on_loopback(count):
    engine = compose_config(**SETTINGS, DEVICES=count)["services"]["engine"]
    wanted = {"davinci_manager", "devmm_svm", "hisi_hdc", *(f"davinci{index}" for index in range(count))}
    assert {device["source"].removeprefix("/dev/") for device in engine["devices"]} == wanted
    assert [port["host_ip"] for port in engine["ports"]] == ["127.0.0.1"]
    assert not {"privileged", "network_mode", "ipc"} & engine.keys()
    assert engine["ulimits"] == {"memlock": -1}
    assert {volume["target"]: volume["type"] for volume in engine["volumes"]}["/root/.cache"] == "volume"


def test_compose_needs_a_key():
    with pytest.raises(RuntimeError, match="VLLM_API_KEY"):
        compose_config(settings_file=DEPLOY / "compose/settings.example", WEIGHTS="/data")


def test_settings_saved_on_windows(tmp_path):
    text = "".join(f"{name}={value}\r\n" for name, value in SETTINGS.items()) + "\r\n"
    (tmp_path / "env").write_bytes(codecs.BOM_UTF8 + text.encode())
    assert compose_config(settings_file=tmp_path / "env") == compose_config(**SETTINGS)


def test_the_image_gets_the_patches_and_installs_with_no_internet(tmp_path):
    allowed = [line[1:] for line in (ROOT / ".dockerignore").read_text().splitlines() if line.startswith("!")]
    (context := tmp_path / "context").mkdir()
    run("cp", "--recursive", "--no-dereference", "--parents", *allowed, context, cwd=ROOT)  # as COPY treats a link
    [options] = re.findall(r"RUN python3 -m pip install (.*) /opt/", (DEPLOY / "Dockerfile").read_text())
    run(sys.executable, "-m", "pip", "install", *options.split(), "--target", tmp_path / "site", context)
    installed = {path.name for path in (tmp_path / "site/longcat_ascend/patches").glob("*.py")}
    assert installed == {path.name for path in (ROOT / "patches").glob("*.py")} != set()
    assert os.access(context / "deploy/entrypoint.sh", os.X_OK)


def test_the_chart_meets_the_kubernetes_schemas_strictly(tmp_path):
    objects = helm_objects(**APART, schedulerName="volcano", podLabels={"a": "b"}, podAnnotations={"c": "d"})
    objects |= helm_objects(flags=["--seed", 1], env={"A": 1}, resources={"limits": {"memory": "1Gi"}})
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
        assert "hostPath" in next(volume for volume in pod["spec"]["volumes"] if volume["name"] == "cache")


def test_the_engines_pods_take_a_scheduler_labels_and_room_for_the_host_cache():
    def pod(**values):
        return helm_objects(**values)["Deployment/cat-engine"]["spec"]["template"]

    labels = {"team": "a", "app.kubernetes.io/component": "would break the selector"}
    own = pod(schedulerName="volcano", podLabels=labels, podAnnotations={"b": "c"}, hostCacheGiB=100, devicesPerNode=16)
    assert own["spec"]["schedulerName"] == "volcano"
    assert own["metadata"]["labels"] == pod()["metadata"]["labels"] | {"team": "a"}
    assert own["metadata"]["annotations"] == {"b": "c", "prometheus.io/scrape": "true", "prometheus.io/port": "8000"}
    assert own["spec"]["containers"][0]["resources"]["requests"] == {"cpu": 32, "memory": "328Gi"}
    assert pod(tablesGiB=268)["spec"]["containers"][0]["resources"]["requests"]["memory"] == "300Gi"
    limited = pod(resources={"limits": {"memory": "1Gi"}, "requests": {"cpu": 1}})  # a request may not pass its limit
    assert limited["spec"]["containers"][0]["resources"]["requests"] == {"cpu": 1}


@pytest.mark.parametrize(("nodes", "kind"), [(1, "Deployment"), (2, "LeaderWorkerSet")])
def test_each_role_has_its_count_and_its_service(nodes, kind):
    objects = helm_objects(**APART, nodesPerReplica=nodes, prefill={"replicas": 2}, decode={"replicas": 3})
    front = helm_container(objects["Deployment/cat-balancer"]["spec"]["template"], "").variables
    for role, count, variable in (("prefill", 2, "LONGCAT_PREFILLERS"), ("decode", 3, "LONGCAT_REPLICAS")):
        spec = objects[f"{kind}/cat-{role}"]["spec"]
        pod = spec["template"] if nodes == 1 else spec["leaderWorkerTemplate"]["leaderTemplate"]
        assert (spec["replicas"], pod["spec"]["hostNetwork"]) == (count, True)
        assert objects[f"Service/{front[variable]}"]["spec"]["selector"] == pod["metadata"]["labels"]
        assert helm_container(pod, "").variables["LONGCAT_ROLE"] == role
    assert not [name for name in objects if name.endswith("-engine")]


@pytest.mark.parametrize(
    ("values", "named"),
    [
        ({"secretName": ""}, "secretName"),
        ({"weights": {}}, "weights.volume"),
        ({"replica": 2}, "replica"),
        ({"layout": "disaggregated"}, "routerImage"),
        (APART | {"replicas": 2}, "decode.replicas"),
    ],
)
def test_the_chart_names_a_missing_or_misspelt_value(values, named):
    with pytest.raises(RuntimeError, match=named):
        helm_objects(**values)
