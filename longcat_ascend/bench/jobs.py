"""The child process of `tracing`: it starts an engine on a checkpoint of holes, and steps it."""

import os
import pickle
import sys
import uuid
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

from vllm import EngineArgs, SamplingParams
from vllm.usage.usage_lib import UsageContext
from vllm.v1.engine.core import EngineCore
from vllm.v1.request import Request
from vllm.v1.worker.dp_utils import skip_dp_coordination

from longcat_ascend.bench import graph_sizes, stock
from longcat_ascend.bench.host_time import cpu_time_outside_the_emulator
from longcat_ascend.bench.labels import LabellingExecutor
from longcat_ascend.bench.tracing import Point, TracedEngine
from longcat_ascend.checkpoint.files import CONFIG_FILE, write_json
from longcat_ascend.checkpoint.synthetic import write_sparse
from longcat_ascend.emulator import trace
from longcat_ascend.errors import UserError

_SETTLING_STEPS = 2  # until the step before the traced one is a decode too
_LAST_CHUNK = 4  # of the prompt, before a decode; it fills the drafter's rows, as a real prefill would
_TIMED_STEPS = 8
_ROOM = 128  # tokens past the context, for the steps in flight and their drafts


def trace_steps(core: EngineCore, point: Point) -> list[trace.Event]:
    with trace.record() as events:
        _step(core)
    running = core.scheduler.running
    if len(running) < point.batch or any(request.is_prefill_chunk for request in running):
        raise UserError(f"vLLM did not fit {point} into one step. Raise --max-num-batched-tokens.")
    return [replace(event, scalars=_plain(event.scalars)) for event in events]


def time_python(core: EngineCore, point: Point) -> float:
    """The mean seconds of a decode step."""
    return cpu_time_outside_the_emulator(lambda: _step(core), _TIMED_STEPS)


def _plain(scalars: dict[str, Any]) -> dict[str, Any]:
    """Without the arguments that another process could not unpickle."""
    return {name: value for name, value in scalars.items() if type(value) in (bool, int, float, str, list)}


def _start(engine: TracedEngine, points: Sequence[Point], folder: Path) -> EngineCore:
    """With the settings that the whole model would get, though it has fewer layers."""
    block = engine.budget.block_tokens()
    blocks = [point.batch * -(-(point.context + _ROOM) // block) for point in (*points, Point(1, engine.max_model_len))]
    spec = replace(engine.spec, max_model_len=engine.max_model_len, kv_offloading_size=None, kv_role=None)
    options = spec.vllm_options() | {
        "num_gpu_blocks_override": 2 * max(blocks),  # with room to fill a graph
        "distributed_executor_backend": LabellingExecutor,
        "skip_tokenizer_init": True,
        "kernel_config": {"enable_jit_warmup": False},
    }
    if engine.stock:
        folder.mkdir()
        write_json(folder / CONFIG_FILE, stock.hf_config(engine.config))
        options |= stock.engine_options()
    else:
        write_sparse(folder, engine.raw_config | {"num_layers": engine.layers_to_run}, spec.weight_format)
    config = EngineArgs(str(folder), **options).create_engine_config(UsageContext.OPENAI_API_SERVER)

    class Executor(LabellingExecutor):
        def load_model(self, worker: Any) -> None:
            super().load_model(worker)  # first, because the drafter validates the config again
            graph_sizes.keep_only(config.compilation_config, points, spec)

    return EngineCore(config, Executor, collect_stats=False)


def _step(core: EngineCore) -> None:
    core.post_step(core.step_fn()[1])


@contextmanager
def _running(core: EngineCore, point: Point) -> Iterator[None]:
    """The engine's next step is the point's. The scheduler is told that the earlier tokens are in the cache."""
    longest = core.vllm_config.model_config.max_model_len
    length = min(point.context, longest - 1) if point.prefill else min(point.context - _SETTLING_STEPS, longest - _ROOM)
    sampling = SamplingParams(temperature=0, max_tokens=_ROOM, ignore_eos=True, detokenize=False)
    names = [uuid.uuid4().hex for _ in range(point.batch)]
    for name in names:
        tokens = [0] * max(length, 1)
        request = Request(name, tokens, sampling, None, cache_salt=name, block_hasher=core.request_block_hasher)
        request.num_computed_tokens = max(length - (point.prefill or _LAST_CHUNK), 0)
        core.add_request(request)
    for _ in range(0 if point.prefill else _SETTLING_STEPS):
        _step(core)
    yield
    core.abort_requests(names)
    while core.batch_queue or core.scheduler.has_requests():
        _step(core)


def _run(job: str, engine: TracedEngine, points: Sequence[Point], folder: Path) -> dict[Point, Any]:
    results: dict[Point, Any] = {}
    with skip_dp_coordination():  # the other data-parallel ranks then count as having this one's load
        core = _start(engine, points, folder)
        for point in points:
            filled = graph_sizes.filled(core.vllm_config.compilation_config, point, engine.spec)
            if point.prefill and all(earlier.prefill < point.prefill for earlier in results):
                with _running(core, filled):
                    _step(core)  # a first prefill makes some constants, which is no part of a step's cost
            with _running(core, filled):
                results[point] = globals()[job](core, filled)
    return results


def main(exchange: Path) -> None:
    job, engine, points = pickle.loads(exchange.read_bytes())
    try:
        result: Any = _run(job, engine, points, exchange.with_name("checkpoint"))
    except UserError as error:
        result = error
    exchange.write_bytes(pickle.dumps(result))
    os._exit(0)  # an orderly shutdown would wait for the ranks that never ran


if __name__ == "__main__":
    main(Path(sys.argv[1]))
