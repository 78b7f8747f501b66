"""Several ranks under vLLM's own executors."""

import contextlib
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from longcat_ascend.host import local_server
from tests.engine import DTYPE, Answer, Engine, Request, assert_exact, random_prompt

full = pytest.mark.full
LENGTHS = (2, 126, 201)
SERVE = [
    *("--host", "127.0.0.1", "--served-model-name", "m", "--dtype", DTYPE, "--skip-tokenizer-init"),
    *("--max-model-len", "512", "--max-num-seqs", "4", "--max-num-batched-tokens", "320"),
    *("--num-gpu-blocks-override", "32", "-cc.max_decode_cudagraph_capture_requests=2"),
]
ONE_PREFILL_GRAPH = "-cc.prefill_cudagraph_capture_token_sizes=[160]"
MTP = ["--speculative-config", '{"method": "mtp", "num_speculative_tokens": 3}']


@full
@pytest.mark.parametrize(("chip", "ranks", "expert_parallel"), [("A3", 2, True), ("A2", 4, False)])
def test_one_node(small, small_reference, chip, ranks, expert_parallel):
    with Engine(small, chip=chip, tensor_parallel_size=ranks, enable_expert_parallel=expert_parallel) as engine:
        assert_exact(small_reference, engine.answer([Request(random_prompt(n, "ranks")) for n in LENGTHS]))
        # Steps whose tokens are split over the ranks: an odd count, and a graph with padding.
        for lengths in ([3, 150], [160 + 131], [160 + 70]):
            requests = [Request(random_prompt(n, "split"), 2, sampling={"prompt_logprobs": 2}) for n in lengths]
            assert_exact(small_reference, engine.answer(requests))
        held = engine.workers("table_elements")
    config = small_reference.config
    assert held == (torch.tensor(config.ngram_rows).view(ranks, -1).sum(1) * config.ngram_width).tolist()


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


def ask(server, length, dp_rank=None):
    prompt = random_prompt(length, f"rank {dp_rank}")
    body = {"model": "m", "prompt": prompt, "max_tokens": 5, "temperature": 0, "ignore_eos": True, "logprobs": 8}
    response = local_server.session().post(
        f"{server.url}/v1/completions",
        json=body | {"return_token_ids": True, "return_tokens_as_token_ids": True},
        headers={} if dp_rank is None else {"X-data-parallel-rank": str(dp_rank)},
        timeout=600,
    )
    assert response.ok, response.text
    choice = response.json()["choices"][0]
    rows = enumerate(choice["logprobs"]["top_logprobs"], length - 1)
    logprobs = {at: {int(key.removeprefix("token_id:")): value for key, value in row.items()} for at, row in rows}
    return Answer(prompt, choice["token_ids"], logprobs, 0, "")


def assert_each_rank_exact(server, reference):
    """Each data-parallel rank alone while the other idles, then both with unequal batches, small and large."""
    answers = [ask(server, 140, dp_rank) for dp_rank in (0, 1)]
    with ThreadPoolExecutor() as pool:
        answers += pool.map(lambda job: ask(server, *job), [(3, 0), (301, 0), (126, 1)])
    assert_exact(reference, answers)


@full
@pytest.mark.parametrize(
    "flags",
    [
        [],
        ["--tensor-parallel-size", "2", *MTP],
        [
            *MTP,
            "--max-num-seqs=12",
            "-cc.max_decode_cudagraph_capture_requests=12",
            "-cc.decode_cudagraph_capture_request_sizes=[12]",
        ],
    ],
    ids=["two-ranks", "four-ranks-with-mtp", "shared-window"],
)
def test_data_parallel_with_an_idle_rank(small, small_reference, tmp_path, flags):
    with nodes(small, tmp_path, ["--data-parallel-size", "2", *flags]) as server:
        assert_each_rank_exact(server, small_reference)


@full
def test_more_drafting_requests_than_the_graphs_hold_beside_an_idle_rank(small, small_reference, tmp_path):
    flags = ["--data-parallel-size", "2", *MTP, "-cc.max_decode_cudagraph_capture_requests=1"]
    with nodes(small, tmp_path, flags) as server, ThreadPoolExecutor() as pool:
        assert_exact(small_reference, list(pool.map(lambda length: ask(server, length, 0), (3, 4, 5))))


def test_tensor_parallel_over_two_nodes(small, small_reference, tmp_path):
    both = ["--tensor-parallel-size", "2", "--nnodes", "2", "--master-port", str(local_server.free_port())]
    both += [ONE_PREFILL_GRAPH]
    devices = [{"ASCEND_RT_VISIBLE_DEVICES": device} for device in "01"]
    with nodes(small, tmp_path, both, [*both, "--node-rank", "1", "--headless"], variables=devices) as server:
        assert_exact(small_reference, [ask(server, length) for length in LENGTHS])


def test_data_and_expert_parallel_over_two_nodes(small, small_reference, tmp_path):
    both = [
        "--data-parallel-size",
        "2",
        "--data-parallel-size-local",
        "1",
        "--enable-expert-parallel",
        ONE_PREFILL_GRAPH,
    ]
    both += ["--data-parallel-address", "127.0.0.1", "--data-parallel-rpc-port", str(local_server.free_port())]
    devices = [{"ASCEND_RT_VISIBLE_DEVICES": device} for device in "01"]
    second = [*both, "--data-parallel-start-rank", "1", "--headless"]
    with nodes(small, tmp_path, both, second, variables=devices) as server:
        assert_each_rank_exact(server, small_reference)
