"""Trace steps of a real vLLM engine at any size: one of its ranks runs on the emulator, with shapes but no data."""

import importlib.metadata
import pickle
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.emulator.launcher import environment
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.emulator.trace import Event
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import variable
from longcat_ascend.spec.memory import MemoryBudget
from longcat_ascend.spec.speed import SpeedEstimate

_LOG_LINES = 25
_LAYER = re.compile(r"^model\.layers\.(\d+)")


@dataclass(frozen=True)
class TracedEngine:
    """An engine, the model that it serves and the devices that it runs on."""

    raw_config: dict[str, Any]  # the content of config.json
    spec: EngineSpec
    chip: str = "A3"
    device_bytes: int | None = None  # the chip's, unless given
    stock: bool = False  # vllm-ascend's own DeepSeek-V3.2 at this config's sizes, in place of our model
    traced_layers: int = 3  # the first, the last, and one that stands for all between

    @cached_property
    def config(self) -> LongcatConfig:
        return LongcatConfig.from_dict(self.raw_config)

    @cached_property
    def budget(self) -> MemoryBudget:
        """Of the whole model, however few layers are traced."""
        return MemoryBudget(self.config, self.spec, self.device_bytes or CHIPS[self.chip].usable_bytes).placed()

    @property
    def estimate(self) -> SpeedEstimate:
        return SpeedEstimate(self.budget, CHIPS[self.chip])

    @property
    def layers_to_run(self) -> int:
        """All of them where their weights' formats may differ."""
        layers = self.config.num_layers
        return layers if self.spec.weight_format.float_groups else min(self.traced_layers, layers)

    @property
    def max_model_len(self) -> int:
        return self.spec.max_model_len or self.budget.longest_context()


@dataclass(frozen=True)
class Point:
    """One step of one data-parallel rank.

    Each of `batch` requests holds `context` tokens. A prefill computes the last `prefill` of them.
    """

    batch: int = 1
    context: int = 4096
    prefill: int = 0


def trace(engine: TracedEngine, points: Sequence[Point]) -> dict[Point, list[Event]]:
    """One engine serves all the points. Starting it takes most of the time."""
    steps = on_emulator(engine, "trace_steps", list(dict.fromkeys(points)))
    missing = 0 if engine.stock else engine.config.num_layers - engine.layers_to_run
    return {point: _deepened(events, missing) if missing else events for point, events in steps.items()}


def layer_of(label: str) -> int | None:
    return int(found[1]) if (found := _LAYER.match(label)) else None


def _deepened(events: list[Event], missing: int) -> list[Event]:
    """With the second layer repeated."""

    def first_of(layer: int) -> int:
        return next(place for place, event in enumerate(events) if layer in map(layer_of, event.label))

    def moved(part: list[Event], by: int) -> list[Event]:
        def renumber(label: str) -> str:
            return _LAYER.sub(lambda found: f"model.layers.{int(found[1]) + by}", label)

        return [replace(event, label=tuple(map(renumber, event.label))) for event in part]

    start, end = first_of(1), first_of(2)
    repeats = [event for by in range(1, missing + 1) for event in moved(events[start:end], by)]
    return events[:end] + repeats + moved(events[end:], missing)


def on_emulator(engine: TracedEngine, job: str, points: Sequence[Point]) -> Any:
    """The result of a function of `jobs`, run in a child process."""
    importlib.metadata.version("vllm")  # if it is absent, say so from here and not in the child's log
    chip = CHIPS[engine.chip]
    roomy = 3 * max(chip.memory_bytes, engine.budget.device_bytes)  # `budget` has already said what fits
    settings = Settings(chip.family, engine.spec.tensor_parallel_size, roomy, shapes_only=True)
    with tempfile.TemporaryDirectory() as folder:
        exchange = Path(folder, "exchange.pickle")
        exchange.write_bytes(pickle.dumps((job, engine, list(points))))
        child = subprocess.run(
            [sys.executable, "-m", "longcat_ascend.bench.jobs", exchange],
            env=environment(settings) | {variable("ngram_tables"): engine.budget.engine.ngram_tables},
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
