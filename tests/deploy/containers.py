"""Renders the Compose and Helm files with the real tools, and runs what they describe as processes on loopback."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest
import yaml

from longcat_ascend.host import local_server

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KEY = "a-key-for-tests"
# Keeps an emulated engine's start short.
SMALL_ENGINE = ["--max-model-len", "1024", "--max-num-seqs", "4", "--max-num-batched-tokens", "256"]
SMALL_ENGINE += ["--num-gpu-blocks-override", "64"]
REQUIRED_VALUES = {"image": "example.test/longcat:1", "secretName": "key", "weights": {"volume": {"emptyDir": {}}}}


def tool(name):
    folders = [ROOT / ".tools/conda/bin", ROOT / ".tools/py/bin", os.environ["PATH"]]
    if found := shutil.which(name, path=os.pathsep.join(map(str, folders))):
        return found
    give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
    return give_up(f"{name} is missing: run deploy/install-tools.sh")


def run(name, *arguments, **options):
    child = subprocess.run([tool(name), *map(str, arguments)], capture_output=True, text=True, **options)
    if child.returncode:
        raise RuntimeError(child.stdout + child.stderr)
    return child.stdout


def write_program(path, body):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/usr/bin/env bash\n{body}\n")
    path.chmod(0o755)


@dataclass
class Container:
    arguments: list[str]
    variables: dict[str, str]

    def as_process(self, folder):
        """The command and its variables. Stub CANN scripts, and loopback in place of a network of its own."""
        for script in ("ascend-toolkit", "cann-9.2.1/share/info/ascendnpu-ir/bin", "nnal/atb"):
            body = f'export SOURCED="$SOURCED {Path(script).parts[0]}$*"; false'  # like the vendor's, unfit for set -eu
            write_program(folder / "Ascend" / script / "set_env.sh", body)
        path = os.pathsep.join([str(folder / "bin"), str(Path(sys.executable).parent), os.environ["PATH"]])
        stand_ins = {"LONGCAT_ASCEND_ROOT": str(folder / "Ascend"), "LONGCAT_HOST": local_server.HOST, "PATH": path}
        return [str(DEPLOY / "entrypoint.sh"), *self.arguments], self.variables | stand_ins

    def started(self, folder):
        command, variables = self.as_process(folder)
        return local_server.started(command, int(variables["LONGCAT_PORT"]), folder / "server.log", variables)


def compose_config(*files, settings_file=os.devnull, **settings):
    options = [option for file in files or ["compose.yaml"] for option in ("-f", DEPLOY / "compose" / file)]
    environment = {name: str(value) for name, value in settings.items()}
    rendered = run("docker-compose", "--env-file", settings_file, *options, "config", "--format=json", env=environment)
    return json.loads(rendered)


def compose_container(config):
    engine = config["services"]["engine"]
    mounts = {volume["target"]: volume["source"] for volume in engine["volumes"]}
    variables = {name: mounts.get(value, value) for name, value in engine["environment"].items() if value is not None}
    return Container(engine["command"], variables)


@contextlib.contextmanager
def compose_server(checkpoint, folder, *flags):
    settings = {"VLLM_API_KEY": KEY, "WEIGHTS": checkpoint, "DEVICES": 1, "PORT": local_server.free_port()}
    with compose_container(compose_config(**settings, FLAGS=" ".join([*SMALL_ENGINE, *flags]))).started(
        folder
    ) as server:
        server.wait_until_healthy()
        yield server


def helm_objects(**values):
    """The chart's objects by "kind/name"."""
    rendered = run("helm", "template", "cat", DEPLOY / "helm", "-f", "-", input=json.dumps(REQUIRED_VALUES | values))
    return {f"{item['kind']}/{item['metadata']['name']}": item for item in yaml.safe_load_all(rendered) if item}


def helm_container(pod, weights, worker_index=0):
    """Fills in what the kubelet, the Secret and the LeaderWorkerSet controller would."""
    [container] = pod["spec"]["containers"]
    fields = {
        "status.podIP": local_server.HOST,
        "metadata.labels['leaderworkerset.sigs.k8s.io/worker-index']": str(worker_index),
    }
    variables = {"LWS_LEADER_ADDRESS": "localhost"} | ({"VLLM_API_KEY": KEY} if "envFrom" in container else {})
    for entry in container["env"]:
        value = entry["value"] if "value" in entry else fields[entry["valueFrom"]["fieldRef"]["fieldPath"]]
        value = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], value)
        variables[entry["name"]] = str(weights) if value == "/weights" else value
    return Container(container.get("args", []), variables)


def balancer(replicas, folder, **variables):
    port = local_server.free_port()
    variables |= {
        "LONGCAT_REPLICAS": " ".join(replica.removeprefix("http://") for replica in replicas),
        "LONGCAT_LISTEN": f"{local_server.HOST}:{port}",
        "PATH": os.pathsep.join([str(folder / "bin"), str(Path(tool("nginx")).parent), os.environ["PATH"]]),
        "TMPDIR": str(folder),
    }
    as_root = ["-g", "user root;"] if os.getuid() == 0 else []  # or nginx would become a user that may not exist
    command = ["sh", str(DEPLOY / "helm/files/balancer.sh"), *as_root]
    return local_server.started(command, port, folder / "balancer.log", variables)
