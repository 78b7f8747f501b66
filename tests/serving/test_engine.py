"""One card, default paths, graph mode: every way that the scheduler can cut, share and evict a sequence."""

import pytest

from tests.engine import (
    EOS,
    IS_EXACT,
    Engine,
    Request,
    assert_exact,
    assert_greedy,
    crowded_traffic,
    errors,
    random_prompt,
    random_traffic,
)

# Both sides of the hash's reach, the sinks (16), the window (64 + 16), top-K and the first page (128), the second.
EDGES = (1, 2, 3, 4, 14, 17, 62, 79, 126, 128, 129, 254, 257)


@pytest.fixture(scope="module")
def engine(small):
    with Engine(small, num_gpu_blocks_override=8, async_scheduling=True) as engine:
        engine.workers("count_replays")
        yield engine


def set_chunk_size(llm, size):
    llm.llm_engine.engine_core.engine_core.scheduler.max_num_scheduled_tokens = size


def test_mixed_batches_at_every_edge_are_exact_and_replay_graphs(engine, small_reference):
    answers = engine.answer([Request(random_prompt(length, 0), 5) for length in EDGES])
    assert [len(answer.tokens) for answer in answers] == [5] * len(EDGES)
    assert_exact(small_reference, answers)
    assert_greedy(small_reference, answers)
    assert engine.workers("counted_replays")[0].keys() == {"main", "prefill"}


def test_eos_at_each_distance_from_the_end_of_the_prompt(engine, small_reference):
    prompts = [[9, 8, 7, EOS, *range(20, 20 + distance)] for distance in range(4)] + [[EOS], [EOS] * 5]
    assert_exact(small_reference, engine.answer([Request(prompt) for prompt in prompts]))


@pytest.mark.parametrize(("chunk", "length"), [(1, 7), (2, 9), (3, 11), (43, 140), (127, 260), (129, 260)])
def test_chunked_prefill_and_prompt_logprobs(engine, small_reference, chunk, length):
    engine.call(set_chunk_size, chunk)
    try:
        (answer,) = engine.answer([Request(random_prompt(length, chunk), 2, sampling={"prompt_logprobs": 2})])
    finally:
        engine.call(set_chunk_size, 160)
    assert sorted(answer.logprobs) == list(range(length + 1))
    assert_exact(small_reference, [answer])


def test_prefix_hit_restores_latents_index_keys_and_ngram_history(engine, small_reference):
    stem = random_prompt(256, "prefix")
    engine.answer([Request([*stem, 5])])
    answers = engine.answer([Request([*stem, 6]), Request(stem + random_prompt(30, 1))])
    assert [answer.cached for answer in answers] == [256, 256]
    assert_exact(small_reference, answers)


def test_several_sampled_answers_to_one_prompt(engine, small_reference):
    answers = engine.answer([Request(random_prompt(140, "n"), 5, sampling={"n": 3, "temperature": 1.0, "seed": 1})])
    assert len({tuple(answer.tokens) for answer in answers}) == 3
    assert_exact(small_reference, answers)


def test_requests_with_different_sampling_options_in_one_batch(engine, small_reference):
    options = [{"top_p": 0.9, "top_k": 4}, {"repetition_penalty": 1.2, "min_p": 0.1}, {"allowed_token_ids": [3, 4]}]
    requests = [Request(random_prompt(40, 0), sampling={"temperature": 1.0, "seed": 1} | one) for one in options]
    answers = engine.answer(requests)
    assert set(answers[-1].tokens) <= {3, 4}
    assert_exact(small_reference, answers)


def test_dummy_runs_between_steps_change_nothing(engine, small_reference):
    requests = [Request(random_prompt(length, "dummy"), 5) for length in (3, 200, 130)]
    assert_exact(small_reference, engine.answer(requests, between_steps="dummy_run"))


@pytest.mark.parametrize("seed", [1, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(2, 8))])
def test_random_traffic(engine, small_reference, seed):
    hits, preemptions = engine.count("prefix_cache_hits"), engine.count("num_preemptions")
    chunk = 17 + seed * 89 % 143
    # With small chunks, a request must decode for longer to meet those behind it.
    requests = crowded_traffic(seed, max(10, 800 // chunk)) + random_traffic(seed, 12)
    engine.call(set_chunk_size, chunk)
    try:
        answers = engine.answer(requests)
    finally:
        engine.call(set_chunk_size, 160)
    assert sum(request.aborted is None for request in requests) <= len(answers) < len(requests)
    assert_exact(small_reference, answers)
    assert engine.count("prefix_cache_hits") > hits
    assert engine.count("num_preemptions") > preemptions


@pytest.mark.skipif(not IS_EXACT, reason="needs float32")
@pytest.mark.parametrize("fault", ["dropped sink", "window off by one", "hash ignores EOS", "stale graph input"])
def test_the_comparison_fails_for_a_planted_fault(engine, small_reference, fault):
    # The first request ends early, so the others move up in the batch while decoding.
    requests = [Request(random_prompt(n, fault), tokens) for n, tokens in ((20, 5), (135, 8), (9, 8))]
    engine.workers("plant", fault)
    try:
        answers = engine.answer(requests)
    finally:
        engine.workers("mend")
        engine.forget_prefixes()
    assert errors(small_reference, answers).max() > 0.01
