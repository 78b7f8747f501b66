"""Renders the Compose and Helm files with the real tools, and runs what they describe as processes on loopback."""

import contextlib
import json
import os
import re
import shutil
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import pytest
import requests
import yaml

from longcat_ascend.host import local_server
from longcat_ascend.toy import CONVERSATIONS

ROOT = Path(__file__).parents[2]
DEPLOY = ROOT / "deploy"
KEY, KV_SECRET = "a-key-for-tests", "a-secret-between-engines"
# Keeps an emulated engine's start short.
SMALL_ENGINE = ["--max-model-len", "1024", "--max-num-seqs", "4", "--max-num-batched-tokens", "256"]
SMALL_ENGINE += ["--num-gpu-blocks-override", "64"]
INTRODUCTION = CONVERSATIONS[0]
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


def free_ports(count):
    return " ".join(str(local_server.free_port()) for _ in range(count))


def addresses(*servers):
    return " ".join(server.url.removeprefix("http://") for server in servers)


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
        match entry:
            case {"valueFrom": {"fieldRef": {"fieldPath": path}}}:
                value = fields[path]
            case {"valueFrom": {"secretKeyRef": {"key": "LONGCAT_ASCEND_KV_SECRET"}}}:
                value = KV_SECRET
            case _:
                value = entry["value"]
        value = re.sub(r"\$\((\w+)\)", lambda match: variables[match[1]], value)
        variables[entry["name"]] = str(weights) if value == "/weights" else value
    return Container(container.get("args", []), variables)


def roll_out(folder, settings, failing_host="none"):
    """Runs rollout.sh with a stand-in for Docker's engine. Gives its result, and each call as it was rendered."""
    shutil.copytree(DEPLOY, folder / "deploy", ignore=shutil.ignore_patterns(".env"))
    (folder / "deploy/compose/.env").write_text(f"VLLM_API_KEY={KEY}\nWEIGHTS=/data\n{settings}\n")
    compose, log = tool("docker-compose"), folder / "calls.yaml"
    log.touch()
    stand_in = f"""
        shift; files=()
        while [[ $1 == -f ]]; do files+=(-f "$2"); shift 2; done
        [[ $1 == config ]] && exec {compose} "${{files[@]}}" "$@"
        [[ $1 == build ]] && exit
        host=${{DOCKER_HOST:-here}}; unset DOCKER_HOST
        config=$({compose} "${{files[@]}}" config --format=json) || exit
        echo "- [$host, $*, ${{config//$'\\n'/}}]" >>{log}
        [[ $1 != up || $host != ssh://{failing_host} ]]"""
    write_program(folder / "bin/docker", stand_in)
    environment = {"PATH": f"{folder / 'bin'}:{os.environ['PATH']}"}
    child = subprocess.run([folder / "deploy/compose/rollout.sh"], env=environment, capture_output=True, text=True)
    return child, [DockerCall(*call) for call in yaml.safe_load(log.read_text()) or []]


@dataclass
class DockerCall:
    host: str
    action: str
    config: dict

    @property
    def service(self):
        [service] = self.config["services"].values()
        return service


def balancer(folder, **variables):
    port = local_server.free_port()
    variables |= {
        "LONGCAT_INNER_PORTS": variables.get("LONGCAT_INNER_PORTS") or free_ports(4),
        "LONGCAT_LISTEN": f"{local_server.HOST}:{port}",
        "PATH": os.pathsep.join([str(folder / "bin"), str(Path(tool("nginx")).parent), os.environ["PATH"]]),
        "TMPDIR": str(folder),
    }
    as_root = ["-g", "user root;"] if os.getuid() == 0 else []  # or nginx would become a user that may not exist
    command = ["sh", str(DEPLOY / "helm/files/balancer.sh"), *as_root]
    return local_server.started(command, port, folder / "balancer.log", variables)


def wait_for_router(front):
    """Until it is up, decoders answer alone."""
    front.wait_until_healthy(60)
    deadline = time.monotonic() + 120
    while "Starting server on" not in front.log.read_text():
        assert time.monotonic() < deadline, front.log.read_text()
        time.sleep(0.2)


def says_its_line(url, conversation_id, on_first_chunk=lambda: None):
    """Whether a streamed answer arrives whole."""
    body = {"messages": INTRODUCTION.messages, "temperature": 0, "max_tokens": 8, "stream": True}
    headers = {"X-Session-Id": str(conversation_id)}
    choices = []
    with contextlib.suppress(requests.RequestException):
        response = local_server.session(KEY).post(
            f"{url}/v1/chat/completions", json=body, headers=headers, stream=True, timeout=300
        )
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                if not choices:
                    on_first_chunk()
                choices += json.loads(line[6:]).get("choices", [])
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    return bool(text) and INTRODUCTION.answer.startswith(text) and choices[-1]["finish_reason"] == "length"


def metric(server, name):
    lines = local_server.session().get(f"{server.url}/metrics", timeout=60).text.splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{")]
