"""2,000 mixed requests over HTTP, some dropped half-way: the answers stay right and memory stays level."""

import contextlib
import json
import random
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
import requests

from longcat_ascend import reference
from longcat_ascend.host.local_server import session
from longcat_ascend.toy import toy_checkpoint
from tests.deploy.containers import KEY, compose_server
from tests.engine import Answer, assert_exact, random_prompt

pytestmark = [pytest.mark.full, pytest.mark.emulator]  # exact answers need float32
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


def memory(server):
    parent = psutil.Process(server.process.pid)
    return sum(process.memory_full_info().uss for process in (parent, *parent.children(recursive=True)))


def metrics(server):
    lines = session().get(f"{server.url}/metrics", timeout=60).text.splitlines()
    return {line.partition("{")[0]: float(line.split()[-1]) for line in lines if line.startswith("vllm:")}


def test_soak(tmp_path):
    model, used = reference.load(toy_checkpoint()), []
    flags = ["--dtype", "float32", "--max-num-seqs", "16"]
    with compose_server(toy_checkpoint(), tmp_path, *flags) as server, ThreadPoolExecutor(24) as pool:
        for first in range(0, ROUNDS * REQUESTS_A_ROUND, REQUESTS_A_ROUND):
            answers = pool.map(lambda seed: send(server.url, seed), range(first, first + REQUESTS_A_ROUND))
            assert_exact(model, [answer for answer in answers if answer][::5])
            used.append(memory(server))
        time.sleep(5)  # for the last disconnects to reach the engine
        after = metrics(server)
    print("MiB in use after each round:", [size >> 20 for size in used])
    assert after["vllm:num_requests_running"] == after["vllm:kv_cache_usage_perc"] == 0
    assert after["vllm:prefix_cache_hits_total"] > 0
    assert used[-1] - used[0] < ALLOWED_GROWTH  # the first round warms up
