"""The CPU and the NPU could agree on nonsense. These figures say whether the model behaves as a trained one does."""

from typing import Any

from tokenizers import Tokenizer

from longcat_ascend.accuracy import readings
from longcat_ascend.accuracy.end_to_end import Runs
from longcat_ascend.accuracy.prompts import CHINESE, ENGLISH, QUESTION, QUESTION_TEXT, Prompt
from longcat_ascend.reference.weights import Weights

# Loose on purpose: they part a working model from a broken one, not a good one from a weak one.
_MAX_PERPLEXITY = 100
_MIN_TOKENS_PER_STEP = 1.3


def assess(tokenizer: Tokenizer, prompts: list[Prompt], runs: Runs, weights: Weights) -> dict[str, Any]:
    answers, eos = dict(zip((p.name for p in prompts), runs.main, strict=True)), weights.checkpoint.config.eos_token_id
    perplexity = {name: float((-answers[name].prefilled.logprobs[:, 0].mean()).exp()) for name in (ENGLISH, CHINESE)}
    said = [*answers[QUESTION].new_tokens, eos]
    sample = tokenizer.decode(said[: said.index(eos)])
    doubts = [
        f"the {name} perplexity is above {_MAX_PERPLEXITY}"
        for name, value in perplexity.items()
        if not value <= _MAX_PERPLEXITY
    ]
    if "paris" not in sample.lower():
        doubts.append("the sample answer does not name Paris")
    texts = [answers[name].prompt for name in perplexity]
    other_readings = [readings.compare_text(weights, texts)] if doubts else []
    if runs.tokens_per_step and runs.tokens_per_step < _MIN_TOKENS_PER_STEP:
        doubts.append(f"MTP yields under {_MIN_TOKENS_PER_STEP} tokens a step")
        other_readings.append(readings.compare_drafts(weights, texts))
    return {
        "perplexity": perplexity,
        "question": QUESTION_TEXT,
        "sample_answer": sample,
        "mtp_tokens_per_step": runs.tokens_per_step,
        "doubts": doubts,
        "other_readings": other_readings,
    }
