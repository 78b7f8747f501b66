"""Long runs of mixed traffic, with requests dropped half-way: the answers stay right and memory stays level."""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from longcat_ascend.host.local_server import session
from longcat_ascend.reference import load
from longcat_ascend.toy import toy_checkpoint
from tests.deploy.containers import KEY, compose_server
from tests.engine import Answer, Engine, Request, assert_exact, random_prompt
from tests.serving import test_host_cache as host_cache
from tests.serving.test_mtp import assert_exact_with_drafts, coin, mtp, reference  # noqa: F401

# ruff: noqa: F811
pytestmark = pytest.mark.emulator  # exact answers need float32
ROUNDS, REQUESTS_A_ROUND = 4, 500
ALLOWED_GROWTH = 32 << 20
SHARED_PREFIX = random_prompt(130, seed="shared")  # over one cache block


def send(url, seed):
    """The answer, if this request is of a kind that can be checked."""
    draw = random.Random(seed)
    kind = draw.choices(["greedy", "cached", "sampled", "dropped", "impatient", "bad"], [8, 3, 3, 3, 1, 2])[0]
    prompt = SHARED_PREFIX * (kind == "cached") + random_prompt(draw.randint(1, 10), seed)
    body = {"prompt": prompt, "max_tokens": draw.randint(1, 3), "temperature": float(kind == "sampled"), "seed": seed}
    body |= {"logprobs": 4, "return_tokens_as_token_ids": True, "return_token_ids": True, "ignore_eos": True}

    def post(timeout=600, **changes):
        return session(KEY).post(f"{url}/v1/completions", json=body | changes, stream=True, timeout=timeout)

    if kind == "bad":
        assert post(prompt=[*prompt, 10**6]).status_code == 400
    elif kind == "dropped":
        with post(stream=True, max_tokens=500) as response:
            assert json.loads(next(response.iter_lines(chunk_size=None))[6:])["choices"]
    elif kind == "impatient":
        with contextlib.suppress(requests.Timeout):
            post(timeout=0.05, max_tokens=500)
    else:
        [choice] = post().json()["choices"]
        assert len(choice["token_ids"]) == body["max_tokens"]
        logprobs = {
            position: {int(token.removeprefix("token_id:")): logprob for token, logprob in row.items()}
            for position, row in enumerate(choice["logprobs"]["top_logprobs"], len(prompt) - 1)
        }
        return Answer(prompt, choice["token_ids"], logprobs, cached=0, request=str(seed))
    return None


def replay_every_graph(url):
    """The emulator maps a graph's buffers lazily, so its first replay would look like a leak."""
    for count, length in [*((1, tokens) for tokens in (60, 120, 250, 500)), *((n, 4) for n in (2, 4, 6, 12, 16))]:
        prompts = [random_prompt(length, f"{count} {length} {number}") for number in range(count)]
        body = {"prompt": prompts, "max_tokens": 4, "ignore_eos": True}
        session(KEY).post(f"{url}/v1/completions", json=body, timeout=600).raise_for_status()


def private_memory(processes):
    """Without libraries and the host cache, whose sizes are fixed."""
    return sum(process.memory_info().rss - process.memory_info().shared for process in processes)


def metrics(server):
    lines = session().get(f"{server.url}/metrics", timeout=60).text.splitlines()
    return {line.partition("{")[0]: float(line.split()[-1]) for line in lines if line.startswith("vllm:")}


@pytest.mark.full
def test_two_thousand_requests_over_http(tmp_path):
    model, used = load(toy_checkpoint()), []
    flags = ["--dtype", "float32", "--max-num-seqs", "16"]
    with compose_server(toy_checkpoint(), tmp_path, *flags) as server, ThreadPoolExecutor(24) as pool:
        parent = psutil.Process(server.process.pid)
        processes = [parent, *parent.children(recursive=True)]
        replay_every_graph(server.url)
        for first in range(0, ROUNDS * REQUESTS_A_ROUND, REQUESTS_A_ROUND):
            answers = pool.map(lambda seed: send(server.url, seed), range(first, first + REQUESTS_A_ROUND))
            assert_exact(model, [answer for answer in answers if answer][::5])
            used.append(private_memory(processes))
        time.sleep(5)  # for the last disconnects to reach the engine
        after = metrics(server)
    print("MiB in use after each round:", [size >> 20 for size in used])
    assert after["vllm:num_requests_running"] == after["vllm:kv_cache_usage_perc"] == 0
    assert after["vllm:prefix_cache_hits_total"] > 0
    assert used[-1] - used[0] < ALLOWED_GROWTH  # the first round warms up


def next_turns(conversations, draw):
    """A request for each, in a new order. Some are aborted: in the queue, during a reload or while decoding."""
    turns = []
    for number, text in enumerate(draw.sample(conversations, len(conversations))):
        text += random_prompt(draw.randint(1, 20), draw.random())
        arrives = number + draw.randrange(3)
        aborted = arrives + draw.randint(0, 3) if number == 1 or draw.random() < 0.1 else None
        turns.append(Request(text, 30 if aborted is not None else draw.randint(2, 5), arrives, aborted))
    return turns


@pytest.mark.parametrize(("count", "rounds"), [(5, 3), pytest.param(10, 9, marks=pytest.mark.full)])
def test_returning_conversations_on_a_sharded_engine_with_a_host_cache(coin, reference, count, rounds):
    """The devices hold four blocks of 256 tokens. A conversation starts with one, and lasts up to ten rounds."""
    options = {"tensor_parallel_size": 2, "decode_context_parallel_size": 2, "speculative_config": mtp(3)}
    options |= {"kv_offloading_size": count * 0.006, "num_gpu_blocks_override": 5, "max_model_len": 768}
    options |= {"compilation_config": {"cudagraph_mode": "FULL_DECODE_ONLY"}}
    draw, used, returns = random.Random(count), [], []
    conversations = [random_prompt(260, f"opening {number}") for number in range(count)]
    with Engine(coin, {"LONGCAT_ASCEND_DCP_KERNELS": "off"}, **options) as engine:
        processes, answered = host_cache.processes(engine), set()
        for _ in range(rounds):
            turns = next_turns(conversations, draw)
            answers, _ = assert_exact_with_drafts(engine, reference, turns)
            assert len(answers) == sum(turn.aborted is None for turn in turns)
            for answer in answers:
                if (opening := tuple(answer.prompt[:16])) in answered:
                    returns.append(answer.cached >= 256)
                answered.add(opening)
                conversations[conversations.index(answer.prompt)] += answer.tokens
            conversations[: count // 10] = []
            conversations += [random_prompt(260, draw.random()) for _ in range(count // 10)]
            used.append(private_memory(processes))
        hits = engine.call(host_cache.hits_by_source)
        engine.call(host_cache.finish_stores_and_forget_the_devices_prefixes)  # fails if any page is stranded
    print(f"{sum(returns)} of {len(returns)} returns cached; tokens {hits}; MiB {[size >> 20 for size in used]}")
    assert sum(returns) > 0.8 * len(returns)
    assert hits["host"] > sum(hits.values()) / 2
    assert used[-1] - used[rounds // 3] < ALLOWED_GROWTH  # the first rounds warm up
