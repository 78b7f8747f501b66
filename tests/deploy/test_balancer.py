"""The real nginx and vllm-router before stand-in replicas. test_cluster.py puts real ones behind them."""

import contextlib
import json
import random
import time
from collections import Counter
from types import SimpleNamespace

import psutil
import pytest

from longcat_ascend.host.local_server import HOST, free_port, session
from tests.deploy.containers import KEY, addresses, balancer, tool, wait_for_router, write_program
from tests.deploy.replicas import PAGES, RANKS, stand_in

OTHER_HOST = "127.0.0.2"
APIS = ["chat/completions", "responses", "messages"]
# Things that look like a conversation's signs, and are the same for everyone.
DECOYS = {"role": "user", "content": "x", "messages": [{"role": "user", "content": "x"}], "prompt_cache_key": "x"}
SYSTEM = f'Shared by all. ]}}[{{ \\" {json.dumps(DECOYS)}'


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    with contextlib.ExitStack() as stack:
        replicas = [stack.enter_context(stand_in()) for _ in range(4)]
        front = stack.enter_context(balancer(tmp_path_factory.mktemp("plain"), LONGCAT_REPLICAS=addresses(*replicas)))
        front.wait_until_healthy(60)
        yield SimpleNamespace(url=front.url, replicas=replicas)


@contextlib.contextmanager
def apart_cluster(folder, count):
    tool("vllm-router")
    with contextlib.ExitStack() as stack:
        prefillers, decoders = ([stack.enter_context(stand_in()) for _ in range(count)] for _ in range(2))
        roles = {"LONGCAT_PREFILLERS": addresses(*prefillers), "LONGCAT_REPLICAS": addresses(*decoders)}
        front = stack.enter_context(balancer(folder, **roles))
        wait_for_router(front)
        yield SimpleNamespace(url=front.url, process=front.process, prefillers=prefillers, decoders=decoders)


@pytest.fixture(scope="module")
def apart(tmp_path_factory):
    with apart_cluster(tmp_path_factory.mktemp("apart"), 2) as cluster:
        yield cluster


def send(url, api, body, headers=None, key=KEY):
    data = json.dumps(body).encode() if isinstance(body, dict) else body
    headers = {"Content-Type": "application/json"} | (headers or {})
    return session(key).post(f"{url}/v1/{api}", data=data, headers=headers, timeout=120)


def place_of(*request):
    response = send(*request)
    assert response.ok, response.text
    return response.json()["place"]


def shuffled(value, rng):
    if isinstance(value, dict):
        return {key: shuffled(value[key], rng) for key in rng.sample(list(value), len(value))}
    return [shuffled(item, rng) for item in value] if isinstance(value, list) else value


def turn(api, opening, later, rng):
    """One request of a conversation, in any of the forms that clients use for the same words."""

    def message(role, texts):
        kind = {"responses": "output_text" if role == "assistant" else "input_text"}.get(api, "text")
        parts = [{"type": kind, "text": text} for text in texts]
        if api == "messages" and rng.random() < 0.5:
            rng.choice(parts)["cache_control"] = {"type": "ephemeral"}
        return {"role": role, "content": texts[0] if len(texts) == 1 and rng.random() < 0.5 else parts}

    history = [message("user", opening)]
    history += [message(("assistant", "user")[index % 2], [text]) for index, text in enumerate(later)]
    body = {
        "chat/completions": {"messages": [message("system", [SYSTEM]), *history]},
        "responses": {"instructions": SYSTEM, "input": opening[0] if len(opening + later) == 1 else history},
        "messages": {"system": SYSTEM, "messages": history, "max_tokens": 9},
    }[api] | {"model": "longcat", "temperature": 1e-05, "stream": False, "extra": [DECOYS, None]}
    layout = rng.choice([{}, {"separators": ",:"}, {"indent": 2}])
    return json.dumps(shuffled(body, rng), ensure_ascii=len(opening) > 1, **layout).encode()


def conversation(api, number, rng, turns=3):
    own = f'Say "你好" \\ {number}'
    opening = [[own], [SYSTEM, own], [own, SYSTEM]][number % 3]
    return [turn(api, opening, ["Yes.", "And?"] * index, rng) for index in range(turns)]


@pytest.mark.parametrize("api", APIS)
def test_no_conversation_changes_its_replica_or_rank_and_the_load_is_even(plain, api):
    rng, homes = random.Random(0), Counter()
    for number in range(240):
        [home] = {place_of(plain.url, api, body) for body in conversation(api, number, rng)}
        homes[home] += 1
    assert len(homes) == len(plain.replicas) * RANKS
    assert max(homes.values()) < 2 * 240 / len(homes)


@pytest.mark.parametrize("bulk", [["你" * 4_000_000], ["a"] * 200_000], ids=["escapes", "messages"])
def test_a_conversation_stays_as_it_nears_the_largest_body(plain, bulk):
    ballast = json.dumps([{"role": "assistant", "content": [{"type": "text", "text": text}]} for text in bulk])[1:-1]
    for number in range(3):
        opening = json.dumps({"role": "user", "content": str(number)})
        bodies = [f'{{"messages": [{turns}]}}'.encode() for turns in (opening, f"{ballast}, {opening}")]
        bodies.append(iter([bodies[1][:-1], b', "model": "longcat"}']))  # chunked, as a streaming client sends it
        assert len({place_of(plain.url, "messages", body) for body in bodies}) == 1
    for replica in plain.replicas:
        replica.posts.clear()


@pytest.mark.parametrize(
    "sign", ["X-Session-Id", "X-Claude-Code-Session-Id", "Session-Id", "prompt_cache_key", "session_id"]
)
def test_a_conversation_that_has_a_name_is_known_by_it(plain, sign):
    def place(name, text):
        body = {"messages": [{"role": "user", "content": text}]}
        return place_of(
            plain.url, "chat/completions", *((body, {sign: name}) if "-" in sign else [body | {sign: name}])
        )

    assert len({place("one", str(number)) for number in range(12)}) == 1
    assert len({place(str(number), "Hello.") for number in range(24)}) > RANKS


@pytest.mark.parametrize(
    "body", [b'{"prompt": "x"}', b"{", b"[]", b'{"messages": [1]}', b'{"input": [], "prompt_cache_key": null}']
)
def test_other_requests_are_spread_and_left_to_vllm(plain, body):
    places = {place_of(plain.url, "completions", body) for _ in range(24)}
    assert len(places) > 1
    assert all(place.endswith("rank None") for place in places)


def test_a_rank_that_the_client_names_is_kept(plain):
    for rank in "01":
        assert place_of(plain.url, "responses", {"input": "Hi."}, {"X-data-parallel-rank": rank}).endswith(rank)


@pytest.mark.parametrize("route", ["/invocations", "/metrics", "/health_generate"])
def test_only_the_api_is_forwarded(plain, route):
    assert session(KEY).get(plain.url + route, timeout=30).status_code == 404


def list_pods(folder, *addresses):
    """A stand-in for the lookup of a headless Service."""
    write_program(folder / "bin/new", f"printf '%s STREAM\\n' {' '.join(addresses)}")
    (folder / "bin/new").replace(folder / "bin/getent")


def test_no_request_is_lost_while_one_replica_of_many_is_left(tmp_path):
    with contextlib.ExitStack() as stack:
        *stopping, left = [stack.enter_context(stand_in()) for _ in range(8)]
        front = stack.enter_context(balancer(tmp_path, LONGCAT_REPLICAS=addresses(*stopping, left)))
        front.wait_until_healthy(60)
        for replica in stopping:
            replica.status = 503
        assert {place_of(front.url, "completions", {}).split()[0] for _ in range(8)} == {left.url}


def test_a_byte_order_mark_changes_nothing(plain, apart):
    body = json.dumps({"messages": [{"role": "user", "content": "Hello."}]})
    bodies = [body.encode(), *[body.encode("utf-8-sig")] * 8]
    assert len({place_of(plain.url, "chat/completions", each) for each in bodies}) == 1
    assert send(apart.url, "chat/completions", bodies[-1]).ok


def test_it_avoids_a_draining_replica_and_follows_the_list_as_it_changes(tmp_path):
    def used():
        return {place_of(front.url, "completions", {}).split()[0] for _ in range(24)}

    port = free_port()
    list_pods(tmp_path, HOST, OTHER_HOST)
    with (
        stand_in(HOST, port) as first,
        stand_in(OTHER_HOST, port) as second,
        balancer(tmp_path, LONGCAT_REPLICAS="cat-replicas", LONGCAT_PORT=str(port)) as front,
    ):
        front.wait_until_healthy(30)
        assert used() == {first.url, second.url}
        first.status = 503
        assert used() == {second.url}
        first.status = 200
        list_pods(tmp_path, HOST)
        assert any(time.sleep(0.3) or used() == {first.url} for _ in range(100))


@pytest.mark.parametrize("api", APIS)
def test_apart_a_conversation_keeps_its_prefiller_and_its_decoder(apart, api):
    def places(body):
        for engine in engines:
            engine.posts.clear()
        assert send(apart.url, api, body).ok
        prefiller, decoder = (engine for engine in engines if engine.posts)
        assert decoder.last_body()["kv_transfer_params"].items() >= PAGES.items()
        return prefiller.posts[0].place, decoder.posts[0].place

    rng, engines, used = random.Random(1), apart.prefillers + apart.decoders, set()
    for number in range(48):
        [home] = set(map(places, conversation(api, number, rng)))
        used.update(home)
    assert len(used) == len(engines) * RANKS


def test_the_router_drops_no_field_of_a_chat(apart):
    schema = {"type": "object", "properties": {"z": {"$ref": "#/$defs/a"}, "a": {}}, "$defs": {"a": {"enum": [1e-9]}}}
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": "{}"}}
    body = {
        "model": "longcat",
        "messages": [
            {"role": "developer", "content": "Be brief."},
            {"role": "user", "content": [{"type": "text", "text": "Hi."}], "name": "me"},
            {"role": "assistant", "reasoning": "Hm.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": "1", "content": "Done."},  # it drops a name here; the engine finds that
            {"role": "assistant", "reasoning": "So.", "content": "Yes."},
        ],
        "tools": [{"type": "function", "function": {"name": "f", "parameters": schema, "strict": True}}],
        "tool_choice": {"type": "function", "function": {"name": "f"}},
        "thinking": {"type": "enabled"},
        "chat_template_kwargs": {"enable_thinking": True},
        "cache_salt": "tenant",
        "temperature": 0.5,
        "seed": 2**53 + 1,
    }
    for engine in apart.decoders:
        engine.posts.clear()
    assert send(apart.url, "chat/completions", body).ok
    [received] = [engine.last_body() for engine in apart.decoders if engine.posts]
    assert {key: received[key] for key in [*body, "kv_transfer_params"]} == body | {"kv_transfer_params": PAGES}


def post_count(cluster):
    return sum(len(engine.posts) for engine in cluster.prefillers + cluster.decoders)


@pytest.mark.parametrize("api", [*APIS, "completions", "chat/completions/batch"])
def test_a_clients_transfer_parameters_reach_no_engine(apart, api):
    before, usual = post_count(apart), {"model": "longcat", "prompt": "x"}
    text = json.dumps(usual | {"kv_transfer_params": PAGES})
    inside = usual | {"vllm_xargs": {"kv_transfer_params": "x"}}
    for body in (text, text.replace("kv_t", "\\u006Bv_\\u0074"), text.encode("utf-16"), inside):
        response = send(apart.url, api, body)
        assert (response.status_code, "kv_transfer_params" in response.json()["error"]["message"]) == (400, True)
    assert post_count(apart) == before
    assert send(apart.url, "completions", usual | {"prompt": f"What does {text} mean?"}).ok


def test_the_router_is_on_loopback_and_none_of_its_routes_is_open(apart):
    processes = psutil.Process(apart.process.pid).children(recursive=True)
    routers = [process for process in processes if process.is_running() and "router" in process.name()]
    listening = {link.laddr.ip for router in routers for link in router.net_connections() if link.status == "LISTEN"}
    assert listening == {HOST}
    before = post_count(apart)
    for route in ("workers", "add_worker", "remove_worker", "flush_cache", "generate", "v1/%2e%2e/workers"):
        for method in ("GET", "POST"):
            assert session(KEY).request(method, f"{apart.url}/{route}", timeout=30).status_code == 404
    for key in (None, "wrong"):
        assert {send(apart.url, api, {}, key=key).status_code for api in [*APIS, "completions", "models"]} == {401}
    assert post_count(apart) == before
    assert send(apart.url, "responses", {"input": "Hi."}, {"x-api-key": KEY}, key=None).ok


def test_apart_the_client_still_learns_why_a_request_was_refused(apart):
    response = send(apart.url, "completions", {"model": "longcat", "prompt": "too long"})
    assert (response.status_code, response.json()) == (400, {"error": {"message": "The prompt is too long."}})


def test_apart_no_request_is_lost_as_the_prefillers_drain(tmp_path):
    def requests():
        return [send(cluster.url, api, conversation(api, n, random.Random(n))[0]) for api in APIS for n in range(8)]

    with apart_cluster(tmp_path, 2) as cluster:
        first, second = cluster.prefillers
        first.status = 503
        second.posts.clear()
        assert [response.status_code for response in requests()] == [200] * len(second.posts)
        second.status = 503
        assert all(requests())
        assert "without a prefiller: 200" in (tmp_path / "balancer.log").read_text()
        for decoder in cluster.decoders:
            decoder.status = 503
        assert {response.status_code for response in requests()} == {503}


def test_a_hand_off_reaches_one_decoder_only_and_the_request_is_still_answered(tmp_path):
    with apart_cluster(tmp_path, 2) as cluster:
        failing, other = cluster.decoders
        failing.status = 503
        for number in range(200):
            before = failing.handoffs + other.handoffs
            assert send(cluster.url, "responses", {"input": str(number)}).ok
            assert failing.handoffs + other.handoffs - before == 1
            if failing.handoffs:
                break
            time.sleep(0.1)  # a health check may have set it aside for some seconds
        assert failing.handoffs
