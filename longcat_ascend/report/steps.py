"""Runs in the engine's process, and times real steps on random tokens."""

import contextlib
import math
import random
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

REPEATS = 3
_STEPS = 4  # in each repeat of a decode


@dataclass(frozen=True)
class TimedStep:
    """`batch` requests of `context` tokens each."""

    batch: int
    context: int
    is_prefill: bool = False

    def __str__(self) -> str:
        if self.is_prefill:
            return f"first token of {self.context:,} tokens"
        return f"decode step, {self.batch} x {self.context:,} tokens"

    def most_new_tokens(self, chunk: int, drafts: int) -> int:
        """The first request decodes while the others are prefilled, and must not end before the timing does."""
        prefills = self.batch * math.ceil(self.context / (chunk - self.batch * (1 + drafts)))
        return (prefills + (REPEATS + 2) * _STEPS) * (1 + drafts)


def time_steps(driver: Any, workload: TimedStep, new_tokens: int) -> list[float]:
    """Milliseconds, for each repeat but the first, which warms up."""
    engine, times = driver.llm.llm_engine, []
    if workload.is_prefill:
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            with _prefilled(driver.llm, workload, 1):
                times.append(1e3 * (time.perf_counter() - start))
        return times[1:]
    with _prefilled(driver.llm, workload, new_tokens):
        for _ in range(1 + REPEATS):
            start = time.perf_counter()
            _decode(engine, _STEPS)
            times.append(1e3 * (time.perf_counter() - start) / _STEPS)
    return times[1:]


def time_ops(driver: Any, workload: TimedStep, new_tokens: int) -> list[Any]:
    """Each fused op of a decode step on the first rank, and its seconds."""
    with _prefilled(driver.llm, workload, new_tokens):
        driver.llm.collective_rpc("start_timing_ops")
        _decode(driver.llm.llm_engine, 2)  # the first was under way
        return driver.llm.collective_rpc("stop_timing_ops")[0]


def device_bytes(driver: Any) -> int:
    import torch_npu

    return torch_npu.npu.get_device_properties(0).total_memory


@contextlib.contextmanager
def _prefilled(llm: Any, workload: TimedStep, new_tokens: int) -> Iterator[None]:
    """Inside, every request has its first token."""
    from vllm import SamplingParams

    engine, vocabulary = llm.llm_engine, range(llm.model_config.get_vocab_size())
    names = [str(next(llm.request_counter)) for _ in range(workload.batch)]
    for name in names:
        prompt = random.Random(name).choices(vocabulary, k=workload.context)
        sampling = SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        engine.add_request(name, {"prompt_token_ids": prompt}, sampling)
    waiting = set(names)
    while waiting:
        waiting -= {output.request_id for output in engine.step()}
    yield
    engine.abort_request(names)


def _decode(engine: Any, steps: int) -> None:
    """A call that only starts a step returns nothing."""
    while steps:
        if not engine.has_unfinished_requests():
            raise RuntimeError("the requests ended before their steps were timed")
        steps -= bool(engine.step())
