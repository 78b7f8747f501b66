"""Constrained decoding, in which vLLM also discards the drafts that break the grammar."""

import pytest

from longcat_ascend.reference import load
from longcat_ascend.toy import toy_checkpoint
from tests.engine import IS_EXACT, Engine, Request, assert_exact, random_prompt


def decode(llm, tokens):
    return llm.get_tokenizer().decode(tokens, skip_special_tokens=True)


@pytest.mark.full
@pytest.mark.skipif(not IS_EXACT, reason="needs float32")
def test_constrained_and_free_requests_in_one_batch_with_drafts():
    from vllm.sampling_params import StructuredOutputsParams

    toy, drafts = toy_checkpoint(), {"method": "mtp", "num_speculative_tokens": 3}
    digits = {"structured_outputs": StructuredOutputsParams(regex="[0-9]{40}"), "ignore_eos": False}
    requests = [Request(random_prompt(n, "grammar", 256), 8, sampling=s) for n, s in ((125, digits), (9, {}))]
    with Engine(toy, skip_tokenizer_init=False, speculative_config=drafts) as engine:
        answers = engine.answer(requests)
        assert engine.call(decode, answers[0].tokens).isdigit()
    # The engine reports logprobs from after the mask, so only their differences can be compared.
    assert_exact(load(toy), answers[1:])
    logits = load(toy).logits(answers[0].prompt + answers[0].tokens)
    for position, row in answers[0].logprobs.items():
        offsets = [value - float(logits[position, token]) for token, value in row.items() if value > -1e4]
        assert max(offsets) - min(offsets) < 2e-3
