"""The child process of `tracing`: it starts an engine on a checkpoint of holes, and steps it."""

import dataclasses
import os
import pickle
import statistics
import sys
import timeit
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import torch
from vllm import LLM, SamplingParams

from longcat_ascend.bench import stock
from longcat_ascend.bench.lone_rank import LoneRank, calls_to_our_hooks
from longcat_ascend.bench.tracing import Deployment, Point, Traces
from longcat_ascend.checkpoint.files import CONFIG_FILE, write_json
from longcat_ascend.checkpoint.synthetic import write_sparse
from longcat_ascend.emulator import trace
from longcat_ascend.errors import UserError

_CHUNK = 8192  # vLLM's default
_SETTLING_STEPS = 2  # until the step before the traced one is a decode too
_LAST_CHUNK = 8  # of the prompt, before a decode; it fills the drafter's rows, as a real prefill would
_TIMINGS = 501
_ROOM = 32  # tokens past the context, for the steps in flight and their drafts


def trace_steps(deployment: Deployment, points: Sequence[Point], folder: Path) -> Traces:
    with trace.record() as start_up:
        llm = _start(deployment, points, folder)
    core = llm.llm_engine.engine_core.engine_core
    steps = {}
    for point in points:
        if _fits(core, point):
            with _running(llm, point), trace.record() as events:
                llm.llm_engine.step()
            steps[point] = _plain(events)
    loading = core.model_executor.loading
    return Traces(steps, _plain(loading), _plain(start_up[len(loading) :]), _cache_tokens(core))


def time_our_hooks(deployment: Deployment, points: Sequence[Point], folder: Path) -> list[float]:
    """For each point, the median seconds of the calls that vLLM makes to our code in a decode step."""
    llm = _start(deployment, points, folder)
    medians = []
    for point in points:
        with _running(llm, point):
            with calls_to_our_hooks() as calls:
                llm.llm_engine.step()
            with torch.inference_mode():
                medians.append(statistics.median(timeit.repeat(partial(_call, calls), number=1, repeat=_TIMINGS)))
    return medians


def _call(calls: list[Callable[[], Any]]) -> None:
    for call in calls:
        call()


def _start(deployment: Deployment, points: Sequence[Point], folder: Path) -> LLM:
    sizes = deployment.sizes
    options: dict[str, Any] = {
        "tensor_parallel_size": deployment.devices,
        "enable_expert_parallel": deployment.expert_parallel,
        "max_num_seqs": max(point.batch for point in points),
        "max_num_batched_tokens": max(_CHUNK, *(point.batch * (point.prefill or _LAST_CHUNK) for point in points)),
        "distributed_executor_backend": LoneRank,
        "skip_tokenizer_init": True,
    }
    if deployment.mtp:
        options["speculative_config"] = {"method": "mtp", "num_speculative_tokens": sizes.mtp_steps}
    if deployment.int8_caches:
        options |= {"kv_cache_dtype": "int8", "attention_config": {"indexer_kv_dtype": "int8"}}
    if deployment.stock:
        folder.mkdir()
        write_json(folder / CONFIG_FILE, stock.hf_config(sizes))
        return LLM(str(folder), **options | stock.engine_options())
    return LLM(str(write_sparse(folder, deployment.config, deployment.w8a8)), **options)


def _cache_tokens(core: Any) -> int:
    cache = core.vllm_config.cache_config
    return (cache.num_gpu_blocks - 1) * cache.block_size  # vLLM keeps one block empty


def _fits(core: Any, point: Point) -> bool:
    block = core.vllm_config.cache_config.block_size
    longest = core.vllm_config.model_config.max_model_len
    held = -(-min(point.context + _ROOM, longest) // block) * block
    return point.context <= longest and point.batch * held <= _cache_tokens(core)


@contextmanager
def _running(llm: LLM, point: Point) -> Iterator[None]:
    """The engine's next step is the point's. The scheduler is told that the earlier tokens are in the cache."""
    engine = llm.llm_engine
    scheduler = engine.engine_core.engine_core.scheduler
    longest = engine.model_config.max_model_len
    length = min(point.context, longest - 1) if point.prefill else min(point.context - _SETTLING_STEPS, longest - _ROOM)
    sampling = SamplingParams(temperature=0, max_tokens=_ROOM, ignore_eos=True, detokenize=False)
    names = [f"{next(llm.request_counter)}" for _ in range(point.batch)]
    for name in names:
        engine.add_request(name, {"prompt_token_ids": [0] * max(length, 1), "cache_salt": name}, sampling)
    for request in scheduler.requests.values():
        request.num_computed_tokens = max(length - (point.prefill or _LAST_CHUNK), 0)
    for _ in range(0 if point.prefill else _SETTLING_STEPS):
        engine.step()
    yield
    engine.abort_request(names)
    while engine.engine_core.engine_core.batch_queue or scheduler.has_requests():
        engine.step()


def _plain(events: list[trace.Event]) -> list[trace.Event]:
    """Without the arguments that another process could not unpickle."""
    kinds = (int, float, str)
    return [dataclasses.replace(e, scalars={k: v for k, v in e.scalars.items() if type(v) in kinds}) for e in events]


def main(exchange: Path) -> None:
    job, deployment, points = pickle.loads(exchange.read_bytes())
    try:
        result = globals()[job](deployment, points, exchange.with_name("checkpoint"))
    except UserError as error:
        result = error
    exchange.write_bytes(pickle.dumps(result))
    os._exit(0)  # an orderly shutdown would wait for the ranks that never ran


if __name__ == "__main__":
    main(Path(sys.argv[1]))
