"""A prefiller and a decoder under `vllm serve`, with the real Mooncake between them. The tests play the router."""

import contextlib
import itertools
import json
import os
import select
import socket
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest

from longcat_ascend.host import local_server
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.toy import toy_checkpoint
from tests.engine import DTYPE, Answer, Request, assert_exact, random_prompt
from tests.serving import handoff
from tests.serving.test_mtp import assert_exact_with_drafts, coin, reference  # noqa: F401

# ruff: noqa: F811
full = pytest.mark.full
DRAFTS = 3
SIZES = {"dtype": DTYPE, "max_model_len": 512, "max_num_seqs": 4, "max_num_batched_tokens": 160, "draft_tokens": DRAFTS}
FLAGS = [
    *("--host", local_server.HOST, "--served-model-name", "m", "--num-gpu-blocks-override", "32"),
    *("--shutdown-timeout", "300", "--worker-extension-cls", "tests.worker_probe.WorkerProbe"),
    *("--enable-scale-out", "-cc.cudagraph_mode=FULL_DECODE_ONLY"),
]
SHARDED = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2}
MESSAGES = [{"role": "user", "content": "Hello"}]
ROUTES = {
    "/v1/completions": {"prompt": [5] * 9, "max_tokens": 1},
    "/v1/chat/completions": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/messages": {"messages": MESSAGES, "max_tokens": 1},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 1},
    "/invocations": {"prompt": [5] * 9, "max_tokens": 1},
    "/inference/v1/generate": {"token_ids": [5] * 9, "sampling_params": {"max_tokens": 1}},
}
_numbers = itertools.count()


@contextlib.contextmanager
def started(checkpoint, folder, role, **layout):
    port = local_server.free_port()
    engine = EngineSpec(**SIZES | {"enforce_eager": role == "kv_producer"} | layout, kv_role=role)
    flags = replace(engine, kv_port=local_server.free_port() - engine.ranks).vllm_flags()
    command = ["vllm", "serve", str(checkpoint), "--port", str(port), "--tokenizer", str(toy_checkpoint())]
    variables = handoff.variables() | {"VLLM_SERVER_DEV_MODE": "1"}  # for /collective_rpc
    variables["PYTHONPATH"] = os.pathsep.join(sys.path)  # for the probe
    variables["LONGCAT_ASCEND_DCP_KERNELS"] = "off"  # the emulator interprets Triton slowly
    with local_server.started([*command, *FLAGS, *flags], port, folder / f"{role}.log", variables) as server:
        try:
            yield server
        finally:
            server.kill()


def post(server, route, body, dp_rank="0"):
    headers = {"X-data-parallel-rank": dp_rank}
    return local_server.session().post(server.url + route, json={"model": "m"} | body, headers=headers, timeout=300)


def metric(server, name):
    lines = local_server.session().get(f"{server.url}/metrics", timeout=60).text.splitlines()
    return sum(float(line.split()[-1]) for line in lines if line.startswith(f"vllm:{name}{{"))


def assert_holds_no_pages(server):
    deadline = time.monotonic() + 30
    while metric(server, "kv_cache_usage_perc"):
        assert time.monotonic() < deadline
        time.sleep(0.2)


class Pair:
    """Answers as tests.engine.Engine does."""

    def __init__(self, prefiller, decoder):
        self.prefiller, self.decoder = prefiller, decoder
        self.ranks = "0", "0"  # the data-parallel rank of each

    def prefill(self, prompt):
        """At a temperature that makes its first token differ from the decoder's."""
        body = {"prompt": prompt, "max_tokens": 1, "ignore_eos": True, "temperature": 2, "logit_bias": {"11": 100}}
        reply = post(
            self.prefiller, "/v1/completions", body | {"kv_transfer_params": {"do_remote_decode": True}}, self.ranks[0]
        )
        assert reply.ok, reply.text
        return reply.json()["kv_transfer_params"]

    def send(self, prompt, params, new_tokens=4, **changes):
        body = {"prompt": prompt, "max_tokens": new_tokens, "temperature": 0, "ignore_eos": True, "logprobs": 8}
        body |= {"return_token_ids": True, "return_tokens_as_token_ids": True, "request_id": f"r{next(_numbers)}"}
        return post(self.decoder, "/v1/completions", body | {"kv_transfer_params": params} | changes, self.ranks[1])

    def decode(self, prompt, params, new_tokens=4, **changes):
        reply = self.send(prompt, params, new_tokens, **changes)
        assert reply.ok, reply.text
        return [_as_answer(prompt, choice, reply.json()["id"].split("-")[1]) for choice in reply.json()["choices"]]

    def answer(self, requests, between_steps=None):
        assert between_steps is None

        def one(request):
            params = self.prefill(request.prompt)
            [answer] = self.decode(request.prompt, params, request.new_tokens)
            assert answer.tokens[0] != params["last_token_id"]
            return answer

        with ThreadPoolExecutor() as pool:
            return list(pool.map(one, requests))

    def workers(self, method):
        results = post(self.decoder, "/collective_rpc", {"method": method}).json()["results"]
        return [[(name.removeprefix("cmpl-"), *rest) for name, *rest in drafts or []] for drafts in results]

    def pulled(self):
        return metric(self.decoder, "external_prefix_cache_hits_total")


def _as_answer(prompt, choice, name):
    logprobs = {
        position: {int(token.removeprefix("token_id:")): logprob for token, logprob in row.items()}
        for position, row in enumerate(choice["logprobs"]["top_logprobs"], len(prompt) - 1)
    }
    return Answer(prompt, choice["token_ids"], logprobs, 0, name)


@contextlib.contextmanager
def paired(checkpoint, folder, prefiller_layout, decoder_layout):
    with (
        started(checkpoint, folder, "kv_producer", **prefiller_layout) as prefiller,
        started(checkpoint, folder, "kv_consumer", **decoder_layout) as decoder,
    ):
        prefiller.wait_until_healthy()
        decoder.wait_until_healthy()
        yield Pair(prefiller, decoder)


@pytest.fixture(scope="module")
def pair(coin, tmp_path_factory):
    with paired(coin, tmp_path_factory.mktemp("pair"), {}, SHARDED) as pair:
        yield pair


def assert_pulls_exactly(pair, reference):
    """Prompts too short to pull, and with the rows that are computed again on each side of a page's edge."""
    lengths, before = (1, 4, 129, 131, 258, 300), pair.pulled()
    assert_exact_with_drafts(pair, reference, [Request(random_prompt(length, "apart"), 6) for length in lengths])
    assert pair.pulled() - before == sum(max(length - DRAFTS, 0) for length in lengths)
    before = pair.pulled()
    assert_exact_with_drafts(pair, reference, [Request(random_prompt(300, "apart") + random_prompt(30, "next turn"))])
    assert pair.pulled() - before == 330 - 256 - DRAFTS  # the decoder still holds the first turn
    assert_holds_no_pages(pair.prefiller)


def test_logprobs_and_drafts_match_the_reference(pair, reference):
    assert_pulls_exactly(pair, reference)


@pytest.mark.emulator
def test_nothing_listens_beyond_loopback(pair):
    parents = [psutil.Process(server.process.pid) for server in (pair.prefiller, pair.decoder)]
    sockets = [s for parent in parents for one in parent.children(recursive=True) for s in one.net_connections()]
    assert {found.laddr.ip for found in sockets if found.status == psutil.CONN_LISTEN} == {local_server.HOST}


def test_a_clients_parameters_make_no_engine_connect(pair):
    prompt = random_prompt(9, "client")
    genuine = pair.prefill(prompt)
    with socket.create_server((local_server.HOST, 0)) as listener:
        address = {"remote_host": local_server.HOST, "remote_port": listener.getsockname()[1]}
        unsigned = {key: value for key, value in genuine.items() if key not in ("handoff", "signature")} | address
        edited = json.dumps(json.loads(genuine["handoff"]) | {"params": unsigned})
        for params in (unsigned, genuine | address | {"handoff": edited}):
            for route, body in ROUTES.items():
                assert post(pair.prefiller, route, body | {"kv_transfer_params": params}).ok, route
                refusal = post(pair.decoder, route, body | {"kv_transfer_params": params})
                assert (route, refusal.status_code) == (route, 400)
                assert "does not come from a prefiller" in refusal.text
            assert "does not come from a prefiller" in pair.send(prompt, params, stream=True).text
            assert pair.send([5] * 600, params).status_code == 400  # too long, so vLLM would tell its prefiller
        pair.decode(prompt, genuine | address)  # only the signed copy of the address counts
        assert not select.select([listener], [], [], 1)[0]


def test_parameters_of_the_wrong_kind_harm_neither_side(pair):
    odd = [{"kv_transfer_params": {"do_remote_decode": True, "do_virtual": True, "remote_block_ids": "x"}}]
    odd += [{"vllm_xargs": {"kv_transfer_params": value}} for value in ("", 0, [])]
    for body in odd:
        assert post(pair.decoder, "/v1/completions", ROUTES["/v1/completions"] | body).ok
    for body in odd[1:]:
        assert post(pair.prefiller, "/v1/completions", ROUTES["/v1/completions"] | body).ok


def test_a_refused_request_under_a_held_ones_id_does_not_end_the_prefiller(pair):
    prompt = random_prompt(9, "held")
    params = pair.prefill(prompt)
    clash = {"model": "absent", "request_id": params["remote_request_id"], "kv_transfer_params": params}
    assert post(pair.prefiller, "/v1/chat/completions", ROUTES["/v1/chat/completions"] | clash).status_code == 404
    assert post(pair.prefiller, "/v1/completions", ROUTES["/v1/completions"]).ok
    pair.decode(prompt, params)


def test_pages_are_pulled_once_and_only_for_their_own_prompt(pair, reference):
    prompt, other = random_prompt(100, "once"), random_prompt(100, "other")
    params, before = pair.prefill(prompt), pair.pulled()
    answers = pair.decode(other, params) + pair.decode(prompt, params, cache_salt="another tenant")
    assert pair.pulled() == before
    answers += pair.decode(prompt, params, n=2, temperature=1) + pair.decode(prompt, params)
    assert pair.pulled() == before + 100 - DRAFTS
    assert_exact(reference, answers)


def test_a_prompts_own_logprobs_come_from_the_decoder(pair, reference):
    prompt = random_prompt(20, "scored")
    [choice] = pair.send(prompt, pair.prefill(prompt), prompt_logprobs=2).json()["choices"]
    rows = [{int(token): found["logprob"] for token, found in row.items()} for row in choice["prompt_logprobs"][1:]]
    assert len(rows) == len(prompt) - 1
    assert_exact(reference, [Answer(prompt, [], dict(enumerate(rows)), 0, "")])


def test_a_request_that_the_decoder_refuses_frees_its_pages(pair):
    prompt = random_prompt(20, "refused")
    params = pair.prefill(prompt)
    assert metric(pair.prefiller, "kv_cache_usage_perc") > 0
    assert pair.send(prompt, params, new_tokens=600).status_code == 400
    assert_holds_no_pages(pair.prefiller)


def test_a_draining_prefiller_keeps_its_pages_and_a_killed_one_fails_only_its_own_requests(pair, reference):
    """The last test of this pair."""
    kept, lost, later = (random_prompt(140, name) for name in ("kept", "lost", "later"))
    params, before = [pair.prefill(prompt) for prompt in (kept, lost)], pair.pulled()
    pair.prefiller.process.terminate()
    time.sleep(5)
    assert_exact(reference, pair.decode(kept, params[0]))
    assert pair.pulled() == before + 140 - DRAFTS

    pair.prefiller.kill()
    failure = pair.send(lost, params[1])
    assert failure.status_code == 503
    assert "could not pull this prompt's KV cache from the prefiller" in failure.text
    assert_holds_no_pages(pair.decoder)
    assert_exact(reference, pair.decode(later, None) + pair.decode(lost, None))


def assert_stops_once_its_pages_are_pulled(pair, reference):
    prompt = random_prompt(140, "drained")
    params, before = pair.prefill(prompt), pair.pulled()
    pair.prefiller.process.terminate()
    time.sleep(10)
    assert_exact(reference, pair.decode(prompt, params))
    assert pair.pulled() == before + 140 - DRAFTS
    assert pair.prefiller.process.wait(60) == 0  # long before its lease or its timeout ends


@full
@pytest.mark.parametrize("prefiller", [{"tensor_parallel_size": 2}, SHARDED], ids=["two-ranks", "sharded"])
def test_a_wider_prefiller(coin, reference, tmp_path, prefiller):
    with paired(coin, tmp_path, prefiller, {}) as pair:
        assert_pulls_exactly(pair, reference)
        assert_stops_once_its_pages_are_pulled(pair, reference)


@full
def test_int8_pages_between_sharded_caches(small, tmp_path):
    """Against the decoder's own prefill, whose rounding may differ by a code here and there."""
    layout = SHARDED | {"int8_kv_cache": True, "int8_indexer_cache": True, "draft_tokens": 0, "enforce_eager": True}
    prompt = random_prompt(400, "int8")
    with paired(small, tmp_path, layout, layout) as pair:
        [pulled], [own] = pair.decode(prompt, pair.prefill(prompt), 1), pair.decode(prompt, None, 1, cache_salt="other")
        assert pair.pulled() == len(prompt)
    assert pulled.logprobs[399] == pytest.approx(own.logprobs[399], abs=0.05)


@full
def test_data_parallel_on_both_sides(coin, reference, tmp_path):
    layout = {"data_parallel_size": 2, "enable_expert_parallel": True}
    with paired(coin, tmp_path, layout, layout) as pair:
        for ranks in itertools.product("01", repeat=2):
            pair.ranks, prompt = ranks, random_prompt(140, ranks)
            assert_exact(reference, pair.answer([Request(prompt)]))
        assert pair.pulled() == 4 * (140 - DRAFTS)
        assert_holds_no_pages(pair.prefiller)
        assert_stops_once_its_pages_are_pulled(pair, reference)


@full
def test_sides_that_cannot_work_together_are_refused_by_name(coin, tmp_path):
    with paired(coin, tmp_path, {"draft_tokens": 0, "int8_indexer_cache": True}, {}) as pair:
        refusal = pair.send([5] * 9, pair.prefill([5] * 9))
        assert refusal.status_code == 400
        assert "indexer_kv_dtype is int8 on the prefiller and auto on the decoder" in refusal.text
        assert "num_speculative_tokens is 0 on the prefiller and 3 on the decoder" in refusal.text
        assert_holds_no_pages(pair.prefiller)
