"""Several cards under vLLM's own executors."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from longcat_ascend.host import local_server
from tests.engine import DTYPE, Answer, Engine, Request, assert_exact, random_prompt

full = pytest.mark.full
LENGTHS = (2, 126, 200)
SERVE = [
    *("--host", "127.0.0.1", "--served-model-name", "m", "--dtype", DTYPE, "--skip-tokenizer-init"),
    *("--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "160"),
    *("--num-gpu-blocks-override", "32"),
]
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']


@pytest.mark.parametrize(
    ("chip", "cards", "expert_parallel"),
    [
        ("A3", 2, True),
        pytest.param("A2", 2, True, marks=full),
        pytest.param("A3", 2, False, marks=full),
        pytest.param("A2", 4, False, marks=full),
    ],
)
def test_one_replica(small, small_reference, chip, cards, expert_parallel):
    with Engine(small, chip=chip, tensor_parallel_size=cards, enable_expert_parallel=expert_parallel) as engine:
        assert_exact(small_reference, engine.answer([Request(random_prompt(n, "cards")) for n in LENGTHS]))
        # Steps whose tokens are split over the cards: an odd count, and a graph with padding.
        for lengths in ([3, 150], [160 + 131], [160 + 70]):
            requests = [Request(random_prompt(n, "split"), 2, sampling={"prompt_logprobs": 2}) for n in lengths]
            assert_exact(small_reference, engine.answer(requests))
        held = engine.workers("table_elements")
    config = small_reference.config
    assert held == (torch.tensor(config.ngram_rows).view(cards, -1).sum(1) * config.ngram_width).tolist()


@contextlib.contextmanager
def nodes(checkpoint, folder, *flags_of_nodes, variables=()):
    """The first node's server, once it is up. Each further node is another process on loopback."""
    port = local_server.free_port()
    with contextlib.ExitStack() as stack:
        servers = []
        for number, flags in enumerate(flags_of_nodes):
            command = ["vllm", "serve", str(checkpoint), "--port", str(port), *SERVE, *flags]
            own = variables[number] if variables else {}
            servers.append(stack.enter_context(local_server.started(command, port, folder / f"{number}.log", own)))
        servers[0].wait_until_healthy()
        yield servers[0]


def ask(server, length, replica=None):
    prompt = random_prompt(length, f"replica {replica}")
    body = {"model": "m", "prompt": prompt, "max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 8}
    response = local_server.session().post(
        f"{server.url}/v1/completions",
        json=body | {"return_token_ids": True, "return_tokens_as_token_ids": True},
        headers={} if replica is None else {"X-data-parallel-rank": str(replica)},
        timeout=600,
    )
    assert response.ok, response.text
    choice = response.json()["choices"][0]
    rows = enumerate(choice["logprobs"]["top_logprobs"], length - 1)
    logprobs = {at: {int(key.removeprefix("token_id:")): value for key, value in row.items()} for at, row in rows}
    return Answer(prompt, choice["token_ids"], logprobs, 0, "")


def assert_replicas_exact(server, reference):
    """Each replica alone while the other idles, then both with unequal batches."""
    answers = [ask(server, 140, replica) for replica in (0, 1)]
    with ThreadPoolExecutor() as pool:
        answers += pool.map(lambda job: ask(server, *job), [(3, 0), (200, 0), (126, 1)])
    assert_exact(reference, answers)


@pytest.mark.parametrize(
    "flags",
    [
        ["--enable-expert-parallel"],
        pytest.param([], marks=full),
        pytest.param(["--enable-expert-parallel", "--tensor-parallel-size", "2", *MTP], marks=full),
    ],
    ids=["expert-parallel", "sliced-experts", "four-cards-with-mtp"],
)
def test_data_parallel_with_an_idle_replica(small, small_reference, tmp_path, flags):
    with nodes(small, tmp_path, ["--data-parallel-size", "2", *flags]) as server:
        assert_replicas_exact(server, small_reference)


@full
def test_more_drafting_requests_than_the_graphs_hold_beside_an_idle_replica(small, small_reference, tmp_path):
    flags = ["--data-parallel-size", "2", *MTP, "-cc.max_decode_cudagraph_capture_requests=1"]
    with nodes(small, tmp_path, flags) as server, ThreadPoolExecutor() as pool:
        assert_exact(small_reference, list(pool.map(lambda length: ask(server, length, 0), (3, 4, 5))))


@full
def test_tensor_parallel_over_two_nodes(small, small_reference, tmp_path):
    both = ["--tensor-parallel-size", "2", "--nnodes", "2", "--master-port", str(local_server.free_port())]
    cards = [{"ASCEND_RT_VISIBLE_DEVICES": card} for card in "01"]
    with nodes(small, tmp_path, both, [*both, "--node-rank", "1", "--headless"], variables=cards) as server:
        assert_exact(small_reference, [ask(server, length) for length in LENGTHS])


@full
def test_data_and_expert_parallel_over_two_nodes(small, small_reference, tmp_path):
    both = ["--data-parallel-size", "2", "--data-parallel-size-local", "1", "--enable-expert-parallel"]
    both += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(local_server.free_port())]
    cards = [{"ASCEND_RT_VISIBLE_DEVICES": card} for card in "01"]
    second = [*both, "--data-parallel-start-rank", "1", "--headless"]
    with nodes(small, tmp_path, both, second, variables=cards) as server:
        assert_replicas_exact(server, small_reference)
