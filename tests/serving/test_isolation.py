"""No request learns of another, or ends the engine that they share."""

import math
import random

import pytest

from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.reference import load
from tests.engine import Engine, Request, assert_exact, random_prompt

VOCABULARY, LONGEST = 1536, 384
SECRETS = (1500, 1501)  # no prompt holds them
OPTIONS = (
    {"prompt_logprobs": 0},
    {"prompt_logprobs": 3},
    {"repetition_penalty": 1.5, "frequency_penalty": 1.0},
    {"temperature": 1.0, "seed": 5, "top_k": 20},
    {"logprobs": 2, "logprob_token_ids": [3, 4]},
    {"allowed_token_ids": [0, 5, 9], "min_tokens": 1, "stop_token_ids": [9]},
)


@pytest.fixture(scope="module")
def checkpoint(tmp_path_factory):
    return write_random(tmp_path_factory.mktemp("isolation"), num_layers=1, vocab_size=VOCABULARY)


@pytest.fixture(scope="module")
def engine(checkpoint):
    drafts = {"method": "mtp", "num_speculative_tokens": 3}
    with Engine(checkpoint, speculative_config=drafts, max_model_len=LONGEST) as engine:
        yield engine


def beside_a_decode(*requests):
    """vLLM pads a lone token to a whole decode step only while another request runs."""
    return [Request(random_prompt(9, "running"), 4 + 2 * len(requests)), *requests]


def test_a_lone_token_has_no_prompt_logprobs(engine):
    pin = Request([*SECRETS] * 4, 1, arrives=1)
    lone = Request([7], 1, arrives=4, sampling={"prompt_logprobs": 0, "logprobs": None})
    assert engine.answer(beside_a_decode(pin, lone))[-1].logprobs == {}


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.full) for seed in range(1, 4))])
def test_replies_and_drafts_do_not_depend_on_what_slots_and_pages_held(engine, checkpoint, seed):
    draw, stem = random.Random(seed), random_prompt(129, seed)
    prompts = [stem, [3], [4], stem, *(random_prompt(draw.choice([1, 2, 3, 161]), f"{seed} {n}") for n in range(2))]
    options = [{}, OPTIONS[0], OPTIONS[1], *draw.sample(OPTIONS, 3)]
    requests = [Request(p, draw.randint(1, 4), 2 + 2 * n, sampling=options[n]) for n, p in enumerate(prompts)]

    runs = []
    for secret, value in zip(SECRETS, (100.0, -100.0), strict=True):
        engine.forget_prefixes()
        engine.workers("fill_with_secret", secret, value)
        engine.workers("record_drafts")
        answers = engine.answer(beside_a_decode(*requests))
        drafts = [(known, drafted) for _, known, _, drafted, _ in engine.workers("recorded_drafts")[0]]
        runs.append(([(answer.tokens, answer.logprobs) for answer in answers], drafts))
    assert runs[0] == runs[1]
    assert_exact(load(checkpoint), answers)


def _outcomes(llm, cases):
    from vllm import SamplingParams
    from vllm.exceptions import VLLMValidationError

    outcomes = []
    for case in cases:
        try:
            [output] = llm.generate({"prompt_token_ids": [5] * (LONGEST - 3)}, SamplingParams(**case), use_tqdm=False)
            outcomes.append([token for completion in output.outputs for token in completion.token_ids])
        except VLLMValidationError as error:
            outcomes.append(str(error))
    return outcomes


REFUSED = (
    ({"logit_bias": dict.fromkeys(range(1025), 1.0)}, "logit_bias has 1,025"),
    ({"allowed_token_ids": list(range(1025))}, "allowed_token_ids has 1,025"),
    ({"stop_token_ids": list(range(10, 138)), "min_tokens": 1}, "stop_token_ids"),
    ({"_bad_words_token_ids": [[1]] * 200}, "bad_words has 200"),
    ({"_bad_words_token_ids": [[10**6]]}, "bad_words"),
    ({"seed": 2**63}, "seed"),
    ({"seed": 2**63 - 1, "n": 2}, "seed"),
    ({"seed": 2**70}, "cannot take"),
    ({"max_tokens": 1.5}, "cannot take"),
    ({"logprobs": 1.5}, "cannot take"),
    ({"allowed_token_ids": [1.5]}, "cannot take"),
    ({"extra_args": {"text": "\ud800"}}, "cannot take"),
    ({"repetition_penalty": 1e300}, "repetition_penalty"),
    ({"repetition_penalty": 1e-300}, "repetition_penalty"),
    ({"logit_bias": {1: math.nan}}, "logit_bias"),
    ({"logit_bias": {1: math.inf}}, "logit_bias"),
    ({"allowed_token_ids": [9], "stop_token_ids": [9], "min_tokens": 2}, "leaves no token"),
)
SERVED = (
    {"logit_bias": dict.fromkeys(range(1024), 1.0), "allowed_token_ids": list(range(1024))},
    {"stop_token_ids": list(range(10, 137)), "min_tokens": 1},
    {"max_tokens": 2**62, "min_tokens": 2**40},
    {"seed": 2**63 - 2, "n": 2, "top_k": 2**40},
    {"seed": -(2**63), "top_p": 1e-300, "min_p": 1.0},
    {"temperature": 1e-300, "repetition_penalty": 1e6, "logprob_token_ids": []},
    {"temperature": 0.01, "repetition_penalty": 1e-6, "logit_bias": {1: 9e29, 5: -math.inf}},
    {"allowed_token_ids": [5], "_bad_words_token_ids": [[5, 5]], "logprobs": 3},
)


def test_what_would_end_the_engine_is_refused_by_name(engine):
    outcomes = engine.call(_outcomes, [case for case, _ in REFUSED])
    assert [(named, found) for (_, named), found in zip(REFUSED, outcomes, strict=True) if named not in found] == []


def test_requests_at_each_limit_are_served(engine):
    for tokens in engine.call(_outcomes, SERVED):
        assert isinstance(tokens, list) and tokens and all(0 <= token < VOCABULARY for token in tokens), tokens
