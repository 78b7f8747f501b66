"""A real server refuses what would end its engine, on every route, and exits non-zero if the engine does die."""

import psutil

from longcat_ascend.host import local_server
from longcat_ascend.toy import toy_checkpoint

CHAT = {"messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
TOO_MANY = {"allowed_token_ids": [5] * 1025}
STOPS = {"stop_token_ids": list(range(10, 138)), "min_tokens": 1}
FATAL = (
    ("/v1/completions", {"prompt": "Hello"} | TOO_MANY),
    ("/v1/completions", {"prompt": "Hello"} | STOPS),
    ("/v1/completions", {"prompt": "Hello", "seed": 2**63 - 1, "n": 2}),
    ("/v1/chat/completions", CHAT | TOO_MANY),
    ("/v1/chat/completions", CHAT | STOPS | {"stream": True}),
    ("/v1/responses", {"input": "Hello", "repetition_penalty": 1e300}),
    ("/invocations", CHAT | STOPS),
)


def test_no_request_ends_the_server_and_a_dead_engine_is_a_failure(tmp_path):
    port, http = local_server.free_port(), local_server.session()
    command = ["vllm", "serve", str(toy_checkpoint()), "--host", local_server.HOST, "--port", str(port)]
    command += ["--enforce-eager", "--max-model-len", "256", "--max-num-seqs", "2", "--max-num-batched-tokens", "64"]
    with local_server.started(command, port, tmp_path / "log", {}) as server:
        server.wait_until_healthy()
        replies = [http.post(server.url + route, json=body) for route, body in FATAL]
        assert [(reply.status_code, reply.text) for reply in replies if reply.status_code != 400] == []
        assert http.post(f"{server.url}/v1/chat/completions", json=CHAT).ok

        [engine] = [child for child in psutil.Process(server.process.pid).children() if "Engine" in child.name()]
        engine.kill()
        assert server.process.wait(120) == 1
    assert "The engine died" in (tmp_path / "log").read_text()
