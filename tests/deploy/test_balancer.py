"""The real balancer before stand-in replicas. test_cluster.py puts real ones behind it."""

import contextlib
import json
import threading
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from longcat_ascend.host.local_server import HOST, free_port, session
from tests.deploy.containers import balancer, write_program

OTHER_HOST = "127.0.0.2"


class Replica(BaseHTTPRequestHandler):
    def do_GET(self):
        self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.send_response(self.server.status)
        self.send_header("X-Replica", self.server.server_address[0])
        self.end_headers()

    do_POST = do_GET

    def log_message(self, *_):
        pass


@contextlib.contextmanager
def serving(server):
    server.status = 200
    threading.Thread(target=server.serve_forever, args=[0.02]).start()
    with server:
        try:
            yield server
        finally:
            server.shutdown()


def list_pods(folder, *addresses):
    """A stand-in for the lookup of a headless Service."""
    write_program(folder / "bin/new", f"printf '%s STREAM\\n' {' '.join(addresses)}")
    (folder / "bin/new").replace(folder / "bin/getent")


@pytest.fixture
def cluster(tmp_path):
    port = free_port()
    list_pods(tmp_path, HOST, OTHER_HOST)
    with (
        serving(ThreadingHTTPServer((HOST, port), Replica)) as first,
        serving(ThreadingHTTPServer((OTHER_HOST, port), Replica)),
        balancer(["cat-replicas"], tmp_path, LONGCAT_PORT=str(port)) as front,
    ):
        front.wait_until_healthy(30)
        yield front.url, first


def replica_for(url, messages, headers=None, **layout):
    body = json.dumps({"messages": messages}, **layout).encode()
    response = session().post(f"{url}/v1/chat/completions", data=body, headers=headers, timeout=30)
    response.raise_for_status()
    return response.headers["X-Replica"]


@pytest.mark.parametrize(
    "layout", [{}, {"sort_keys": True}, {"separators": ",:", "ensure_ascii": False}, {"indent": 2}]
)
@pytest.mark.parametrize("in_parts", [False, True])
def test_a_conversation_stays_on_one_replica_and_conversations_spread(cluster, layout, in_parts):
    def turn(role, text):
        return {"role": role, "content": [{"type": "text", "text": text}] if in_parts else text}

    used = set()
    for number in range(24):
        messages = [turn("system", "Shared by all."), turn("user", f'Say "你好" \\ {number}')]
        home = replica_for(cluster[0], messages, **layout)
        for length in (1, 1000, 100_000):
            messages += [turn("assistant", "word " * length), turn("user", f"And {length}?")]
            assert replica_for(cluster[0], messages, **layout) == home
        used.add(home)
    assert len(used) == 2


def test_a_session_header_outranks_the_messages(cluster):
    chats = [[{"role": "user", "content": str(number)}] for number in range(24)]
    assert len({replica_for(cluster[0], chat, {"X-Session-Id": "one"}) for chat in chats}) == 1


def test_a_draining_replicas_requests_go_to_the_other(cluster):
    url, first = cluster
    first.status = 503
    assert {replica_for(url, []) for _ in range(24)} == {OTHER_HOST}


@pytest.mark.parametrize("route", ["/invocations", "/metrics", "/health_generate"])
def test_only_the_api_is_forwarded(cluster, route):
    assert session().get(cluster[0] + route, timeout=30).status_code == 404


def test_it_follows_the_replicas_as_they_change(cluster, tmp_path):
    list_pods(tmp_path, OTHER_HOST)
    for _ in range(100):
        if (used := {replica_for(cluster[0], []) for _ in range(24)}) == {OTHER_HOST}:
            break
        time.sleep(0.3)
    assert used == {OTHER_HOST}
