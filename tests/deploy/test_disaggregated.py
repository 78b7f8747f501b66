"""A real prefiller, decoder, router and balancer, from what rollout.sh gives to Docker. The tests run in this order."""

import os
import subprocess
from types import SimpleNamespace

import psutil
import pytest

from longcat_ascend.host.local_server import HOST, free_port
from longcat_ascend.toy import toy_checkpoint
from tests.deploy.containers import (
    KEY,
    KV_SECRET,
    SMALL_ENGINE,
    balancer,
    compose_container,
    helm_container,
    helm_objects,
    metric,
    roll_out,
    says_its_line,
    wait_for_router,
)
from tests.serving import handoff
from tests.serving.chat.clients import APIS, tool_loop

pytestmark = pytest.mark.emulator  # on a real host both engines would take device 0
STAND_IN_HOST = "192.0.2.1"  # rollout.sh wants an address that containers can reach; it is replaced before any start


def on_loopback(variables):
    return {name: value.replace(STAND_IN_HOST, HOST) for name, value in variables.items()}


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    folder = tmp_path_factory.mktemp("disaggregated")
    settings = {"HOSTS": STAND_IN_HOST, "LAYOUT": "disaggregated", "ENGINES_PER_HOST": 2, "DEVICES": 1}
    settings |= {"WEIGHTS": toy_checkpoint(), "LONGCAT_ASCEND_KV_SECRET": KV_SECRET, "LONGCAT_PREFLIGHT": "off"}
    settings |= {"PORT": free_port() - 1, "LONGCAT_KV_PORT": free_port() - 1}
    settings |= {"FLAGS": " ".join(SMALL_ENGINE), "PREFILL_FLAGS": "--enforce-eager"}
    child, (front, *calls) = roll_out(folder, "\n".join(f"{name}={value}" for name, value in settings.items()))
    assert child.returncode == 0, child.stderr
    first, second = engines = [compose_container(call.config) for call in calls]
    for engine in engines:
        engine.variables = handoff.variables() | on_loopback(engine.variables)
    with first.started(folder / "prefiller") as prefiller, second.started(folder / "decoder") as decoder:
        prefiller.wait_until_healthy()
        decoder.wait_until_healthy()
        with balancer(folder, **on_loopback(front.service["environment"])) as door:
            wait_for_router(door)
            yield SimpleNamespace(url=door.url, log=door.log, prefiller=prefiller, decoder=decoder)


def pulled_tokens(cluster):
    return sum(metric(cluster.decoder, "external_prefix_cache_hits_total"))


@pytest.mark.parametrize("stream", [False, pytest.param(True, marks=pytest.mark.full)], ids=["whole", "streamed"])
@pytest.mark.parametrize("api", APIS)
def test_a_tool_loop_hits_the_cache_on_every_later_turn(cluster, api, stream):
    before, hits_before = pulled_tokens(cluster), sum(metric(cluster.prefiller, "prefix_cache_hits_total"))
    first, *later = tool_loop(api, cluster.url, KEY, stream, cache_salt=f"{api} {stream}")
    assert (first, min(later) >= 128) == (0, True)
    assert sum(metric(cluster.prefiller, "prefix_cache_hits_total")) - hits_before == sum(later)
    assert pulled_tokens(cluster) - before > 350  # the first prompt, and the others' new parts
    assert "without a prefiller" not in cluster.log.read_text()
    assert "prefills request" not in cluster.decoder.log.read_text()


@pytest.mark.full
def test_the_charts_own_test_passes_through_the_router(cluster, tmp_path):
    container = helm_container(helm_objects()["Pod/cat-check"], toy_checkpoint())
    container.arguments[-1] = cluster.url  # in place of the Service's name
    command, variables = container.as_process(tmp_path)
    child = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    assert child.returncode == 0, child.stdout + child.stderr


def test_draining_the_only_prefiller_loses_no_request(cluster):
    before = pulled_tokens(cluster)
    assert says_its_line(cluster.url, "during", cluster.prefiller.process.terminate)
    assert pulled_tokens(cluster) > before
    assert says_its_line(cluster.url, "as it stops")
    assert cluster.prefiller.process.wait(120) == 0
    assert says_its_line(cluster.url, "after")


def test_a_server_whose_engine_died_exits_with_an_error(cluster):
    [core] = [child for child in psutil.Process(cluster.decoder.process.pid).children() if "EngineCor" in child.name()]
    core.kill()
    assert cluster.decoder.process.wait(120) != 0
