"""rollout.sh and the real Compose, with a stand-in for Docker's engine."""

import pytest

from tests.deploy.containers import KV_SECRET, roll_out

APART = f"LAYOUT=disaggregated\nLONGCAT_ASCEND_KV_SECRET={KV_SECRET}"


def devices(call):
    numbers = (device["source"].removeprefix("/dev/davinci") for device in call.service["devices"])
    return sorted(int(number) for number in numbers if number.isdigit())


def test_replicas_roll_one_at_a_time_and_stop_at_a_failure(tmp_path):
    child, calls = roll_out(tmp_path, 'HOSTS="192.0.2.1 192.0.2.2 192.0.2.3"', failing_host="192.0.2.2")
    assert child.returncode != 0
    steps = [("here", "up --detach"), ("ssh://192.0.2.1", "up --wait"), ("ssh://192.0.2.2", "up --wait")]
    assert [(call.host, call.action) for call in calls] == steps
    assert calls[0].service["environment"]["LONGCAT_REPLICAS"] == "192.0.2.1:8000 192.0.2.2:8000 192.0.2.3:8000"
    assert [call.service["ports"][0]["host_ip"] for call in calls] == ["127.0.0.1", "192.0.2.1", "192.0.2.2"]


@pytest.mark.parametrize(
    "hosts", ['"192.0.2.1\n192.0.2.2"', "'\r\n\t192.0.2.1\r\n\t192.0.2.2\r\n'", "192.0.2.1  192.0.2.2 # two"]
)
def test_no_host_is_lost_however_the_list_is_typed(tmp_path, hosts):
    child, calls = roll_out(tmp_path, f"HOSTS={hosts}")
    assert [call.host for call in calls[1:]] == ["ssh://192.0.2.1", "ssh://192.0.2.2"], child.stderr


def test_any_variable_in_the_settings_reaches_the_engine(tmp_path):
    own = {"HCCL_OP_EXPANSION_MODE": "AIV", "HCCL_BUFFSIZE": "9", "LONGCAT_ASCEND_PROLOG": "off"}
    _, (_, engine) = roll_out(tmp_path, "HOSTS=192.0.2.1\n" + "\n".join(map("=".join, own.items())))
    assert own.items() <= engine.service["environment"].items()


def test_replicas_on_this_machine_have_their_own_devices_and_share_the_tables(tmp_path):
    child, (balancer, *engines) = roll_out(tmp_path, "ENGINES_PER_HOST=3\nDEVICES=2")
    assert child.returncode == 0, child.stderr
    assert {(call.host, call.service["ipc"]) for call in engines} == {("here", "host")}
    assert [call.config["name"] for call in engines] == ["longcat", "longcat-1", "longcat-2"]
    assert [devices(call) for call in engines] == [[0, 1], [2, 3], [4, 5]]
    published = ["{host_ip}:{published}".format(**call.service["ports"][0]) for call in engines]
    assert published == ["127.0.0.1:8000", "127.0.0.1:8001", "127.0.0.1:8002"]
    front = balancer.service["environment"]
    assert (front["LONGCAT_REPLICAS"].split(), front["LONGCAT_LISTEN"]) == (published, "127.0.0.1:8080")
    assert balancer.service["network_mode"] == "host"


def test_a_group_gets_its_ranks_from_one_file(tmp_path):
    child, calls = roll_out(tmp_path, 'HOSTS="192.0.2.1 192.0.2.2"\r\nLAYOUT=group\r')
    assert child.returncode == 0, child.stderr
    balancer, leader, follower = (call.service for call in calls if call.action == "up --detach")
    assert balancer["environment"]["LONGCAT_REPLICAS"] == "192.0.2.1:8000"
    names = ("NODES", "NODE_RANK", "NODE_ADDRESS", "LEADER")
    assert [follower["environment"][f"LONGCAT_{name}"] for name in names] == ["2", "1", "192.0.2.2", "192.0.2.1"]
    assert [bool(node["healthcheck"].get("disable")) for node in (leader, follower)] == [False, True]


def test_the_first_engines_prefill_and_no_two_share_a_port(tmp_path):
    settings = 'HOSTS="192.0.2.1 192.0.2.2"\nENGINES_PER_HOST=2\nDECODERS=3\nFLAGS=--no-mtp\nDECODE_FLAGS="-dcp 8"'
    child, (balancer, *engines) = roll_out(tmp_path, f"{APART}\n{settings}")
    assert child.returncode == 0, child.stderr
    front = balancer.service["environment"]
    assert front["LONGCAT_PREFILLERS"] == "192.0.2.1:8000"
    assert front["LONGCAT_REPLICAS"] == "192.0.2.1:8001 192.0.2.2:8000 192.0.2.2:8001"
    assert [port["target"] for port in balancer.service["ports"]] == [8080]
    assert [" ".join(call.service["command"]) for call in engines] == ["serve --no-mtp"] + ["serve --no-mtp -dcp 8"] * 3
    names = ("LONGCAT_ROLE", "LONGCAT_PORT", "LONGCAT_KV_PORT", "HCCL_IF_BASE_PORT")
    assert [[call.service["environment"][name] for name in names] for call in engines[:2]] == [
        ["prefill", "8000", "36000", "60000"],
        ["decode", "8001", "36100", "60100"],
    ]
    assert devices(engines[3]) == list(range(8, 16))


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ("", "HOSTS"),
        ("HOSTS=192.0.2.1,192.0.2.2", "spaces"),
        ("HOSTS=192.0.2.1\n  192.0.2.2", "192.0.2.2 in .env"),
        ("HOSTS=192.0.2.1\nHOSTS=192.0.2.2", "HOSTS twice"),
        ("HOSTS=192.0.2.1 192.0.2.1", "192.0.2.1 twice"),
        ("HOSTS=192.0.2.1\nLAYOUT=ring", "ring"),
        ("ENGINES_PER_HOST=two", "'two'"),
        ("ENGINES_PER_HOST=4", "DEVICES"),
        (f"{APART}\nENGINES_PER_HOST=2", "needs HOSTS"),
        (f"{APART}\nHOSTS=192.0.2.1", "add up to 2"),
        ("LAYOUT=disaggregated\nHOSTS=192.0.2.1 192.0.2.2", "KV_SECRET"),
    ],
)
def test_bad_settings_are_named_and_touch_no_host(tmp_path, settings, named):
    child, calls = roll_out(tmp_path, settings)
    assert (child.returncode, calls) == (2, [])
    assert named in child.stderr
