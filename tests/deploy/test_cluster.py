"""Several real servers on loopback, each started by the entrypoint from the rendered chart."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from longcat_ascend.host.local_server import free_port, session
from longcat_ascend.toy import toy_checkpoint
from tests.deploy.containers import (
    KEY,
    SMALL_ENGINE,
    addresses,
    balancer,
    helm_container,
    helm_objects,
    metric,
    says_its_line,
)

pytestmark = pytest.mark.emulator  # on a real host these would all take device 0
CLIENTS, REQUESTS_EACH = 4, 6


def chart(*flags, **values):
    return helm_objects(devicesPerNode=1, port=free_port(), flags=[*SMALL_ENGINE, "--enforce-eager", *flags], **values)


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
    with replica(tmp_path) as victim, balancer(tmp_path, LONGCAT_REPLICAS=addresses(survivor, victim)) as front:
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


@pytest.mark.full
def test_a_drained_replica_loses_nothing(cluster):
    url, victim = cluster
    assert all(whole for whole, _ in load_with(url, victim, victim.process.terminate))
    assert victim.process.wait(120) == 0


@pytest.mark.full
def test_a_killed_replica_loses_only_the_requests_in_flight(cluster):
    url, victim = cluster
    lost = [early for whole, early in load_with(url, victim, victim.kill) if not whole]
    assert all(lost)
    assert len(lost) <= CLIENTS


@contextlib.contextmanager
def two_nodes(folder, *flags):
    group = chart(*flags, nodesPerReplica=2)["LeaderWorkerSet/cat-engine"]["spec"]["leaderWorkerTemplate"]
    first = helm_container(group["leaderTemplate"], toy_checkpoint())
    second = helm_container(group["workerTemplate"], toy_checkpoint(), worker_index=1)
    shared = {"LONGCAT_PREFLIGHT": "off", "LONGCAT_RPC_PORT": str(free_port() - 1)}
    for device, node in enumerate([first, second]):  # vLLM tells nodes apart by the devices that each one sees
        node.variables |= shared | {"ASCEND_RT_VISIBLE_DEVICES": str(device)}
    with second.started(folder / "follower"), first.started(folder / "leader") as leader:
        leader.wait_until_healthy()
        yield leader


def test_one_engine_across_two_nodes_keeps_each_conversation_on_its_rank(tmp_path):
    with two_nodes(tmp_path, "--no-mtp") as leader:
        for topic in range(4):
            messages = [{"role": "user", "content": f"{topic} " + "~" * 140}]  # over one page
            for _ in range(2):
                body = {"messages": messages, "max_tokens": 1}
                session(KEY).post(f"{leader.url}/v1/chat/completions", json=body, timeout=300).raise_for_status()
                messages += [{"role": "assistant", "content": "Yes."}, {"role": "user", "content": "And?"}]
        hits_by_node = metric(leader, "prefix_cache_hits_total")
        assert (len(hits_by_node), sum(hits_by_node), all(hits_by_node)) == (2, 4 * 128, True)
        assert says_its_line(leader.url, "alone", leader.process.terminate)  # one node idle, and the leader draining
        assert leader.process.wait(120) == 0


@pytest.mark.full
def test_tensor_parallel_across_two_nodes(tmp_path):
    with two_nodes(tmp_path, "-tp", 2) as leader:
        assert says_its_line(leader.url, "alone")
