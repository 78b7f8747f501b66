"""A real vLLM engine in a process of its own, and the comparison of its answers with the reference."""

import multiprocessing
import os
import random
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass, field, replace
from unittest.mock import patch

import torch

from longcat_ascend.comparison import quantiles
from longcat_ascend.emulator.settings import Settings, active
from longcat_ascend.reference import load

EOS = 2
TOLERANCE = 1e-3
# A card's fused ops take no float32. Set the variable to see on the emulator what the tests do on a card.
DTYPE = os.environ.get("TEST_DTYPE", "float32" if active() else "bfloat16")
IS_EXACT = DTYPE == "float32"
# Small enough that a few hundred tokens cross chunk edges and that start-up is quick.
SMALL_ENGINE = {
    "dtype": DTYPE,
    "skip_tokenizer_init": True,
    "max_model_len": 512,
    "max_num_seqs": 4,
    "max_num_batched_tokens": 160,
    "num_gpu_blocks_override": 32,
    "disable_log_stats": False,
    "worker_extension_cls": "tests.worker_probe.WorkerProbe",
}
_llm = None


@dataclass
class Request:
    prompt: list[int]
    new_tokens: int = 4
    arrives: int = 0  # in engine steps
    aborted: int | None = None
    sampling: dict = field(default_factory=dict)


@dataclass
class Answer:
    prompt: list[int]
    tokens: list[int]
    logprobs: dict[int, dict[int, float]]  # position -> token -> logprob of that token coming next
    cached: int
    request: str


class Engine:
    def __init__(self, checkpoint, environment=None, chip=None, defaults=SMALL_ENGINE, **options):
        variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"} | (environment or {})
        if chip:
            variables |= Settings(chip=chip, devices=4).variables()
        self._process = ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))
        try:
            with patch.dict(os.environ, variables):
                self._process.submit(_start, str(checkpoint), defaults | options).result()
        except BaseException:
            self._process.shutdown()
            raise

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.call(_stop)
        self._process.shutdown()

    def call(self, function, *arguments):
        """`function(llm, *arguments)`, in the engine's process."""
        return self._process.submit(_with_llm, function, *arguments).result()

    def workers(self, method, *arguments):
        """What a method of WorkerProbe returns on each rank."""
        return self.call(_on_workers, method, arguments)

    def answer(self, requests, between_steps=None):
        return self.call(_answer, requests, between_steps)

    def forget_prefixes(self):
        assert self.call(_forget_prefixes)

    def count(self, metric):
        return self.call(_count, metric)


def _start(checkpoint, options):
    global _llm
    from vllm import LLM

    _llm = LLM(checkpoint, **options)


def _stop(llm):
    llm.llm_engine.engine_core.shutdown()


def _with_llm(function, *arguments):
    return function(_llm, *arguments)


def _on_workers(llm, method, arguments):
    return llm.collective_rpc(method, args=arguments)


def _forget_prefixes(llm):
    return llm.reset_prefix_cache()


def _count(llm, name):
    return sum(metric.value for metric in llm.get_metrics() if metric.name == f"vllm:{name}")


def _answer(llm, requests, between_steps):
    from vllm import SamplingParams
    from vllm.sampling_params import RequestOutputKind

    engine, names, finished = llm.llm_engine, [f"r{next(llm.request_counter)}" for _ in requests], {}
    defaults = {"temperature": 0, "logprobs": 8, "ignore_eos": True, "output_kind": RequestOutputKind.FINAL_ONLY}
    step = 0
    while engine.has_unfinished_requests() or any(request.arrives >= step for request in requests):
        for name, request in zip(names, requests, strict=True):
            if request.arrives == step:
                sampling = SamplingParams(max_tokens=request.new_tokens, **defaults | request.sampling)
                engine.add_request(name, {"prompt_token_ids": request.prompt}, sampling)
            if request.aborted == step:
                engine.abort_request([name])
        if engine.has_unfinished_requests():
            finished |= {output.request_id: output for output in engine.step()}
        if between_steps:
            llm.collective_rpc(between_steps)
        step += 1
    outputs = [finished[name] for name in names if name in finished]
    return [_as_answer(output, completion) for output in outputs for completion in output.outputs]


def _as_answer(output, completion):
    prompt = output.prompt_token_ids
    rows = [*enumerate((output.prompt_logprobs or [])[1:]), *enumerate(completion.logprobs or [], len(prompt) - 1)]
    logprobs = {position: {token: found.logprob for token, found in row.items()} for position, row in rows}
    return Answer(prompt, list(completion.token_ids), logprobs, output.num_cached_tokens or 0, output.request_id)


def random_prompt(length, seed, vocab_size=512):
    """One token in twenty is an EOS."""
    draw = random.Random(f"{length} {seed}")
    return [EOS if draw.random() < 0.05 else draw.randrange(vocab_size) for _ in range(length)]


def errors(reference, answers):
    """The largest logprob error at each position that the engine reported."""
    found = []
    for answer, logits in zip(answers, reference.batch_logits(a.prompt + a.tokens for a in answers), strict=True):
        expected = logits.float().log_softmax(-1)
        for position, row in answer.logprobs.items():
            found.append((expected[position, list(row)] - torch.tensor([*row.values()])).abs().max())
    return torch.stack(found)


def assert_exact(reference, answers):
    if IS_EXACT:
        assert errors(reference, answers).max() < TOLERANCE
    else:
        assert_within_noise(reference, answers)


def assert_within_noise(reference, answers):
    """By `check`'s rule, against the reference's own bfloat16 noise. Returns the errors and that noise."""
    rounded = load(reference.weights.checkpoint.folder, torch.bfloat16)
    ours, noise = errors(reference, answers), errors(reference, [_as_computed_by(rounded, a) for a in answers])
    assert quantiles.excess_of_requests(ours.split([len(answer.logprobs) for answer in answers]), noise) <= 1
    assert ours.median() <= 2 * noise.median()
    return ours, noise


def _as_computed_by(reference, answer):
    found = reference.logits(answer.prompt + answer.tokens).float().log_softmax(-1)
    logprobs = {at: {token: float(found[at, token]) for token in row} for at, row in answer.logprobs.items()}
    return replace(answer, logprobs=logprobs)


def assert_greedy(reference, answers):
    """Each token is the reference's first choice; in bfloat16, most are."""
    logits = reference.batch_logits(answer.prompt + answer.tokens for answer in answers)
    best = torch.cat([rows[len(a.prompt) - 1 : -1].argmax(-1) for a, rows in zip(answers, logits, strict=True)])
    agreement = (best == torch.tensor([token for answer in answers for token in answer.tokens])).float().mean()
    assert agreement >= (1 if IS_EXACT else 0.8)


def random_traffic(seed, count, longest=330):
    """Random arrivals, lengths and aborts, with prompts that share prefixes of any length."""
    draw = random.Random(seed)
    stems = [random_prompt(longest, f"{seed} {stem}") for stem in range(2)]
    requests = []
    for number in range(count):
        shared = draw.choice(stems)[: draw.choice([0, 127, 128, 129, 256, draw.randrange(longest - 40)])]
        prompt = shared + random_prompt(draw.randint(1, 40), f"{seed} {number}")
        arrives = draw.randrange(2 * count)
        aborted = arrives + draw.randint(1, 4) if draw.random() < 0.2 or number == count // 2 else None
        new_tokens = 30 if aborted else draw.randint(1, 12)  # too many to be done before the abort
        requests.append(Request(prompt, new_tokens, arrives, aborted))
    return requests


def crowded_traffic(seed, new_tokens=10):
    """Requests that each outgrow their pages while decoding, so that a cache of eight pages must evict some."""
    return [Request(random_prompt(length, seed), new_tokens) for length in (250, 251, 252, 124)]
