"""Trace steps of a real vLLM engine at any size: one of its ranks runs on the emulator, with shapes but no data."""

import importlib.metadata
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.emulator.launcher import environment
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.emulator.trace import Event
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.limits import check_sizes

_LOG_LINES = 25
_MOST_REQUESTS, _MOST_TOKENS = 512, 32768


@dataclass(frozen=True)
class Deployment:
    """What `vllm serve` would be started with."""

    config: dict[str, Any]  # the content of config.json
    chip: str = "A3"
    devices: int = 8
    memory_bytes: int | None = None  # the chip's, unless given
    mtp: bool = False
    expert_parallel: bool = False
    w8a8: bool = False
    int8_caches: bool = False
    tables: str = "auto"
    stock: bool = False  # vllm-ascend's own DeepSeek-V3.2 at this config's sizes, in place of our model

    @property
    def sizes(self) -> LongcatConfig:
        return LongcatConfig.from_dict(self.config)


@dataclass(frozen=True)
class Point:
    """One step: each of `batch` requests holds `context` tokens. A prefill computes the last `prefill` of them."""

    batch: int = 1
    context: int = 4096
    prefill: int = 0


@dataclass(frozen=True)
class Traces:
    steps: dict[Point, list[Event]]  # without the points whose cache does not fit
    loading: list[Event]  # while the weights are read
    warm_up: list[Event]  # from then until the engine is ready
    cache_tokens: int


def trace(deployment: Deployment, points: Sequence[Point]) -> Traces:
    """One engine serves all the points. Starting it takes most of the time."""
    return on_emulator(deployment, "trace_steps", points)


def on_emulator(deployment: Deployment, job: str, points: Sequence[Point]) -> Any:
    """The result of a function of `jobs`, run in a child process that has the deployment's devices."""
    importlib.metadata.version("vllm")  # if it is absent, say so from here and not in the child's log
    _check(deployment, points)
    chip = CHIPS[deployment.chip]
    settings = Settings(chip.family, deployment.devices, deployment.memory_bytes or chip.memory_bytes, shapes_only=True)
    variables = {"VLLM_ENABLE_V1_MULTIPROCESSING": "0", "LONGCAT_ASCEND_NGRAM_TABLES": deployment.tables}
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps((job, deployment, list(points))))
        child = subprocess.run(
            [sys.executable, "-m", "longcat_ascend.bench.jobs", exchange],
            env=environment(settings) | variables,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
        )
        if child.returncode:
            raise UserError("The traced engine stopped:\n" + "\n".join(child.stdout.splitlines()[-_LOG_LINES:]))
        result = pickle.loads(exchange.read_bytes())
    if isinstance(result, UserError):
        raise result
    return result


def _check(deployment: Deployment, points: Sequence[Point]) -> None:
    """What can be refused without waiting for an engine."""
    check_sizes(deployment.sizes, EngineSpec(deployment.devices, enable_expert_parallel=deployment.expert_parallel))
    longest = deployment.sizes.max_position_embeddings
    for point in points:
        if point.context > longest:
            raise UserError(f"A context of {point.context} is past this model's {longest} positions. Shorten it.")
        if point.prefill > point.context:
            raise UserError(f"A chunk of {point.prefill} tokens is longer than its context. Raise --context.")
        if point.batch > _MOST_REQUESTS or point.batch * point.prefill > _MOST_TOKENS:
            raise UserError(
                f"A traced step holds up to {_MOST_REQUESTS} requests and {_MOST_TOKENS} new tokens, "
                f"not {point.batch} and {point.batch * max(point.prefill, 1)}. Lower --batch or --tokens."
            )
