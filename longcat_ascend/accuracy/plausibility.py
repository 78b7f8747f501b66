"""The CPU and the NPU could agree on nonsense. These figures say whether the model behaves as a trained one does."""

from typing import Any

from tokenizers import Tokenizer

from longcat_ascend.accuracy.end_to_end import Runs
from longcat_ascend.accuracy.prompts import CHINESE, ENGLISH, QUESTION, QUESTION_TEXT, Prompt

# Loose on purpose: they part a working model from a broken one, not a good one from a weak one.
_MOST_PERPLEXITY = 100
_FEWEST_TOKENS_PER_STEP = 1.3


def assess(tokenizer: Tokenizer, prompts: list[Prompt], runs: Runs, eos: int) -> dict[str, Any]:
    answers = {prompt.name: answer for prompt, answer in zip(prompts, runs.main, strict=True)}
    perplexity = {name: float((-answers[name].prefilled.logprobs[:, 0].mean()).exp()) for name in (ENGLISH, CHINESE)}
    said = [*answers[QUESTION].new_tokens, eos]
    sample = tokenizer.decode(said[: said.index(eos)])
    doubts = [
        f"the {name} perplexity is above {_MOST_PERPLEXITY}"
        for name, value in perplexity.items()
        if not value <= _MOST_PERPLEXITY
    ]
    if "paris" not in sample.lower():
        doubts.append("the sample answer does not name Paris")
    if runs.tokens_per_step and runs.tokens_per_step < _FEWEST_TOKENS_PER_STEP:
        doubts.append(f"MTP yields under {_FEWEST_TOKENS_PER_STEP} tokens a step")
    return {
        "perplexity": perplexity,
        "question": QUESTION_TEXT,
        "sample_answer": sample,
        "mtp_tokens_per_step": runs.tokens_per_step,
        "doubts": doubts,
    }
