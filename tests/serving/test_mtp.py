"""Speculative decoding. A wrong drafter only costs speed, so its logits are compared too."""

import pytest
import torch
from safetensors.torch import load_file, save_file

from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.reference import load
from tests.engine import (
    IS_EXACT,
    TOLERANCE,
    Engine,
    Request,
    assert_exact,
    assert_greedy,
    crowded_traffic,
    random_prompt,
    random_traffic,
)

full = pytest.mark.full
LONGEST = 384
# In the last two steps vLLM verifies only the drafts that fit, and so does not redo the draft cache rows of the rest.
NOT_ALL_VERIFIED = range(LONGEST - 8, LONGEST)


def mtp(drafts):
    return {"method": "mtp", "num_speculative_tokens": drafts}


def one_decode_graph(requests):
    return {"max_num_seqs": requests, "compilation_config": {"decode_cudagraph_capture_request_sizes": [requests]}}


@pytest.fixture(scope="module")
def coin(tmp_path_factory):
    """A checkpoint that nearly always picks one of two tokens, so that about half of all drafts are accepted."""
    folder = write_random(tmp_path_factory.mktemp("coin"), mtp_num_layers=3, num_layers=1)
    for shard in folder.glob("*.safetensors"):
        tensors = {name: tensor.clone() for name, tensor in load_file(shard).items()}
        if (head := tensors.get("lm_head.weight")) is not None:
            head[5], head[7] = 16 * head[0], -16 * head[0]
            save_file(tensors, shard)
    return folder


@pytest.fixture(scope="module")
def reference(coin):
    return load(coin)


@pytest.fixture(scope="module")
def engine(coin):
    with Engine(coin, speculative_config=mtp(3), num_gpu_blocks_override=8, max_model_len=LONGEST) as engine:
        yield engine


def assert_exact_with_drafts(engine, reference, requests, between_steps=None):
    """Returns the answers, and how many drafts each step accepted."""
    engine.workers("record_drafts")
    answers = engine.answer(requests, between_steps)
    assert_exact(reference, answers)
    assert_greedy(reference, answers)

    texts = {answer.request: answer.prompt + answer.tokens for answer in answers}
    recorded = [(texts.get(name.split("-")[0], []), *rest) for name, *rest in engine.workers("recorded_drafts")[0]]
    proposals = [p for p in recorded if p[1] < len(p[0]) and p[1] not in NOT_ALL_VERIFIED]
    continued = [text[:known] + [*drafts, 0][:2] for text, known, _, drafts, _ in proposals]
    misses = []
    for (_, _, _, drafts, logits), hidden in zip(proposals, reference.draft_hidden_states(continued), strict=True):
        expected = reference.lm_head(hidden[: len(drafts), -1])
        misses.append((torch.tensor(logits) - expected).abs())
        assert [row[draft] for row, draft in zip(logits, drafts, strict=True)] == [max(row) for row in logits]
    if IS_EXACT:
        assert torch.cat(misses).max() < TOLERANCE
    else:
        assert torch.cat(misses).median() < 0.1  # the logits have a spread of 1
    return answers, {accepted for _, _, accepted, _, _ in proposals}


def edges():
    """From the first token, across top-K and a page edge, and in two prefill chunks."""
    return [Request(random_prompt(length, "mtp"), tokens) for length, tokens in ((1, 20), (118, 20), (161, 12))]


def test_full_partial_and_zero_acceptance_in_graphs(engine, reference):
    engine.workers("count_replays")
    _, accepted = assert_exact_with_drafts(engine, reference, edges())
    assert accepted == {0, 1, 2, 3}
    replays = engine.workers("counted_replays")[0]
    assert replays["main"] > 0
    assert replays["draft"] > 0


def test_up_to_max_model_len(engine, reference):
    requests = [Request(random_prompt(length, "end"), LONGEST - length) for length in (370, 381, 383)]
    answers, _ = assert_exact_with_drafts(engine, reference, requests)
    assert {len(answer.prompt + answer.tokens) for answer in answers} == {LONGEST}


def test_prefix_hits_whose_next_tokens_differ(engine, reference):
    """A draft cache row rests on up to three later tokens, so a page cannot be shared on its own tokens alone."""
    stem = random_prompt(270, "stem")
    engine.answer([Request(stem)])
    requests = [Request(stem[:shared] + random_prompt(9, shared), 4) for shared in (256, 257, 258, 259, 265)]
    answers, _ = assert_exact_with_drafts(engine, reference, requests)
    assert all(answer.cached for answer in answers)


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=full) for seed in range(1, 5))])
def test_random_traffic(engine, reference, seed):
    preemptions = engine.count("num_preemptions")
    assert_exact_with_drafts(engine, reference, crowded_traffic(seed) + random_traffic(seed, 6))
    assert engine.count("num_preemptions") > preemptions


@full
@pytest.mark.parametrize(
    ("drafts", "options"),
    [
        (2, {"tensor_parallel_size": 2, "enable_expert_parallel": True, "chip": "A3"}),
        (1, {}),
        (3, one_decode_graph(12)),
        (1, one_decode_graph(24)),
        (3, {"enforce_eager": True, "async_scheduling": False}),
        (3, {"max_num_batched_tokens": 32, "num_gpu_blocks_override": None}),
    ],
    ids=["two-ranks", "one-draft", "shared-window", "window-shared-by-two", "eager", "small-steps-on-a-full-device"],
)
def test_other_engines(coin, reference, drafts, options):
    with Engine(coin, speculative_config=mtp(drafts), **options) as engine:
        _, accepted = assert_exact_with_drafts(engine, reference, edges())
    assert accepted == set(range(drafts + 1))


class TestTwoRanks:
    @pytest.fixture(scope="class")
    @classmethod
    def engine(cls, coin):
        sizes = {"max_model_len": 2304, "max_num_seqs": 24, "max_num_batched_tokens": 1100}
        graphs = {"decode_cudagraph_capture_request_sizes": [1, 8, 24], "prefill_cudagraph_capture_token_sizes": [128]}
        with Engine(coin, speculative_config=mtp(3), tensor_parallel_size=2, compilation_config=graphs, **sizes) as two:
            yield two

    def test_decode_graphs_that_split_the_tokens(self, engine, reference):
        """Eight requests with their drafts are enough. As they end, the second rank has little but padding."""
        requests = [Request(random_prompt(120 + 3 * number, "split"), 17 - 2 * number) for number in range(8)]
        assert_exact_with_drafts(engine, reference, requests)

    def test_decode_graphs_in_which_drafts_share_their_window(self, engine, reference):
        """Each rank has twelve requests or their padding, from shorter than the window to longer than the top-K."""
        requests = [Request(random_prompt(1 + 7 * number, "shared"), 6 + number % 5) for number in range(22)]
        assert_exact_with_drafts(engine, reference, requests)

    def test_a_long_request_in_rows_that_a_short_one_had(self, engine, reference):
        """Rows left unused by a rejection must not keep the short request's positions, over 16 pages back."""
        requests = [Request(random_prompt(2201, "long"), 32)]  # fewer tokens give no steady median in bfloat16
        assert_exact_with_drafts(engine, reference, requests, "leave_early_draft_positions")
