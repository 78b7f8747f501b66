"""Several real servers on loopback, each started by the entrypoint from the rendered chart or Compose files."""

import contextlib
import json
import os
import subprocess
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import requests

from longcat_ascend.host.local_server import HOST, free_port, session
from longcat_ascend.toy import CONVERSATIONS, toy_checkpoint
from tests.deploy.containers import (
    KEY,
    SMALL_ENGINE,
    balancer,
    compose_config,
    compose_container,
    helm_container,
    helm_objects,
)

pytestmark = [pytest.mark.full, pytest.mark.emulator]  # on a real host these would all take device 0
INTRODUCTION = CONVERSATIONS[0]
CLIENTS, REQUESTS_EACH = 4, 6


def says_its_line(url, conversation_id, on_first_chunk=lambda: None):
    """Whether a streamed answer arrives whole."""
    body = {"messages": INTRODUCTION.messages, "temperature": 0, "max_tokens": 8, "stream": True}
    headers = {"X-Session-Id": str(conversation_id)}
    choices = []
    with contextlib.suppress(requests.RequestException):
        response = session(KEY).post(f"{url}/v1/chat/completions", json=body, headers=headers, stream=True, timeout=300)
        for line in response.iter_lines(chunk_size=None):
            if line.startswith(b"data: {"):
                if not choices:
                    on_first_chunk()
                choices += json.loads(line[6:]).get("choices", [])
    text = "".join(choice["delta"].get("content") or "" for choice in choices)
    return bool(text) and INTRODUCTION.answer.startswith(text) and choices[-1]["finish_reason"] == "length"


def metric(server, name):
    lines = session().get(f"{server.url}/metrics", timeout=60).text.splitlines()
    return [float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{")]


def chart(**values):
    return helm_objects(devicesPerNode=1, port=free_port(), flags=SMALL_ENGINE, **values)


def replica(folder):
    pod = chart()["Deployment/cat-engine"]["spec"]["template"]
    return helm_container(pod, toy_checkpoint()).started(folder)


@pytest.fixture(scope="module")
def survivor(tmp_path_factory):
    with replica(tmp_path_factory.mktemp("survivor")) as server:
        server.wait_until_healthy()
        yield server


@pytest.fixture
def cluster(survivor, tmp_path):
    with replica(tmp_path) as victim, balancer([survivor.url, victim.url], tmp_path) as front:
        victim.wait_until_healthy()
        yield front.url, victim


def load_with(url, victim, disturb):
    """For each request: whether it arrived whole, and whether it was sent before `disturb`, which comes once the
    victim is in the middle of a stream."""
    disturbed, lock = threading.Event(), threading.Lock()

    def disturb_once():
        with lock:
            if not disturbed.is_set() and sum(metric(victim, "num_requests_running")):
                disturb()
                disturbed.set()

    def client(number):
        results = []
        for turn in range(REQUESTS_EACH):
            early = not disturbed.is_set()
            results.append((says_its_line(url, f"{number}-{turn}", disturb_once), early))
        return results

    with ThreadPoolExecutor(CLIENTS) as pool:
        results = [result for some in pool.map(client, range(CLIENTS)) for result in some]
    assert not all(early for _, early in results)
    return results


def test_a_conversation_keeps_its_prefix_cache_and_a_drained_replica_loses_nothing(cluster, survivor):
    url, victim = cluster

    def hits():
        return [sum(metric(server, "prefix_cache_hits_total")) for server in (survivor, victim)]

    for topic in range(4):
        messages, before = [{"role": "user", "content": f"{topic} " + "~" * 140}], hits()  # over one cache block
        for _ in range(3):
            body = {"messages": messages, "max_tokens": 1}
            session(KEY).post(f"{url}/v1/chat/completions", json=body, timeout=300).raise_for_status()
            messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        assert sorted(now - then for now, then in zip(hits(), before, strict=True)) == [0, 2 * 128]

    assert all(whole for whole, _ in load_with(url, victim, victim.process.terminate))
    assert victim.process.wait(120) == 0


def test_a_killed_replica_loses_only_the_requests_in_flight(cluster):
    url, victim = cluster
    lost = [early for whole, early in load_with(url, victim, victim.kill) if not whole]
    assert all(lost)
    assert len(lost) <= CLIENTS


def test_the_charts_own_test_passes(survivor, tmp_path):
    container = helm_container(chart()["Pod/cat-check"], toy_checkpoint())
    with balancer([survivor.url], tmp_path) as front:
        front.wait_until_healthy()
        container.arguments[-1] = front.url  # in place of the Service's name
        command, variables = container.as_process(tmp_path)
        child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr


def helm_group():
    group = chart(nodesPerReplica=2)["LeaderWorkerSet/cat-engine"]["spec"]["leaderWorkerTemplate"]
    return [
        helm_container(group[role], toy_checkpoint(), rank)
        for rank, role in enumerate(["leaderTemplate", "workerTemplate"])
    ]


def compose_group():
    settings = {"VLLM_API_KEY": KEY, "WEIGHTS": toy_checkpoint(), "DEVICES": 1, "PORT": free_port()}
    settings |= {"FLAGS": " ".join(SMALL_ENGINE), "NODES": 2, "NODE_ADDRESS": HOST, "LEADER": HOST}
    return [
        compose_container(compose_config("compose.yaml", "group.yaml", **settings, NODE_RANK=rank, FOLLOWER=follower))
        for rank, follower in enumerate(["false", "true"])
    ]


@pytest.mark.parametrize("render", [helm_group, compose_group])
def test_one_engine_across_two_nodes(render, tmp_path):
    first, second = render()
    first.variables["LONGCAT_RPC_PORT"] = second.variables["LONGCAT_RPC_PORT"] = str(free_port())
    with second.started(tmp_path / "follower"), first.started(tmp_path / "leader") as leader:
        leader.wait_until_healthy()
        with ThreadPoolExecutor(CLIENTS) as pool:
            assert all(pool.map(says_its_line, [leader.url] * CLIENTS, range(CLIENTS)))
        tokens_by_node = metric(leader, "generation_tokens_total")
        assert len(tokens_by_node) == 2
        assert all(tokens_by_node)
        assert says_its_line(leader.url, "alone", leader.process.terminate)  # one node idle, and the leader draining
        assert leader.process.wait(120) == 0
