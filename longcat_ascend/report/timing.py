"""Starts engines, and sets their times beside the cost model's."""

import contextlib
import math
import statistics
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from longcat_ascend.accuracy.engine import Engine, opened
from longcat_ascend.bench.work import ops_of
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.errors import UserError
from longcat_ascend.report import steps
from longcat_ascend.report.steps import TimedStep
from longcat_ascend.spec import hccl
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import choice, variable
from longcat_ascend.spec.limits import PAGE
from longcat_ascend.spec.memory import MemoryBudget
from longcat_ascend.spec.routing import Routing
from longcat_ascend.spec.speed import SpeedEstimate

Row = dict[str, Any]
_LEAST_GAIN = 0.03


class EngineTimer:
    """Its first engine has the user's settings. Each later one differs in one setting."""

    def __init__(
        self, checkpoint: Checkpoint, engine: EngineSpec, ranks: int | None, load: TimedStep, log: Path
    ) -> None:
        self.checkpoint, self.ranks, self.log = checkpoint, ranks, log
        self.workloads = list(dict.fromkeys([replace(load, batch=1), load, TimedStep(1, load.context, True)]))
        self.new_tokens = load.most_new_tokens(engine.chunk, engine.draft_tokens)
        longest = load.context + self.new_tokens
        self.engine = replace(
            engine, weight_format=checkpoint.weight_format, max_num_seqs=load.batch, max_model_len=longest
        )

    def as_given(self, into: Row) -> None:
        """Adds each part to `into` as it is ready, since a later one may fail."""
        with self._started({}) as (device, about):
            self.chip = _chip_like(about["device"], about["device_bytes"])
            into |= about | {"modelled_as": self.chip, "engine": self.engine.vllm_flags()}
            self.kernels = about["kernel_options"]
            self.budget = MemoryBudget(self.checkpoint.config, self.engine, about["device_bytes"]).placed()
            self.times = self._time_steps(device)
            into["steps"] = [self._step_row(workload, times) for workload, times in self.times.items()]
            into["ops"] = self._op_rows(device.call(steps.time_ops, self.workloads[0], self.new_tokens))

    def other_settings(self) -> dict[str, dict[str, str]]:
        """By name, the variable for each choice that this engine made and that the user has not forced."""
        engine = self.budget.engine
        is_used = {
            "graph_collectives": engine.ranks > 1,
            "dcp_kernels": engine.decode_context_parallel_size > 1,
            "draft_kernels": engine.draft_tokens,
            "local_argmax": engine.draft_tokens,
            "fused_quant": engine.weight_format.int8_pattern,
        }
        chosen = self.kernels | {"mapped_gather": engine.has_host_tables}
        names = [name for name, is_on in chosen.items() if is_on and is_used.get(name, True) and choice(name) == "auto"]
        settings = {name: {variable(name): "off"} for name in names}
        if hccl.expansion_mode(engine):  # against HCCL's own default
            settings["hccl"] = {hccl.VARIABLE: "AI_CPU" if self.chip == "A3" else "HOST"}
        return settings

    def with_setting(self, variables: dict[str, str]) -> Row:
        row: Row = {"setting": " ".join(map("=".join, variables.items()))}
        try:
            with self._started(variables) as (device, _):
                found = self._time_steps(device)
        except UserError as error:
            return row | {"error": str(error).splitlines()[0]}
        row["ms"] = {str(workload): statistics.median(times) for workload, times in found.items()}
        row["faster_at"] = [str(load) for load, times in found.items() if is_faster(times, self.times[load])]
        row["slower_at"] = [str(load) for load, times in found.items() if is_faster(self.times[load], times)]
        return row

    @contextlib.contextmanager
    def _started(self, variables: dict[str, str]) -> Iterator[tuple[Engine, Row]]:
        with opened(self.log, self.engine.environment() | variables) as device:
            about = device.call("describe", self.checkpoint.config, self.engine, self.ranks)
            self.engine = engine = replace(self.engine, tensor_parallel_size=about["devices"])
            blocks = math.ceil((engine.max_model_len or 0) / PAGE / engine.decode_context_parallel_size) + 1
            options = engine.vllm_options() | {
                "model": str(self.checkpoint.folder),
                "skip_tokenizer_init": True,
                "num_gpu_blocks_override": engine.max_num_seqs * blocks + 1,
                "worker_extension_cls": "longcat_ascend.report.op_timer.OpTimer",
            }
            about["kernel_options"] = device.call("start", options)
            yield device, about | {"device_bytes": device.call(steps.device_bytes)}

    def _time_steps(self, device: Engine) -> dict[TimedStep, list[float]]:
        return {workload: device.call(steps.time_steps, workload, self.new_tokens) for workload in self.workloads}

    def _step_row(self, workload: TimedStep, times: list[float]) -> Row:
        model = SpeedEstimate(self.budget, CHIPS[self.chip])
        modelled = (
            model.prefill_ms(workload.context)
            if workload.is_prefill
            else model.decode_step_ms(workload.batch, workload.context)
        )
        return {
            "step": str(workload),
            "measured_ms": statistics.median(times),
            "modelled_ms": modelled,
            "all_ms": times,
        }

    def _op_rows(self, timed: list[Any]) -> list[Row]:
        """An op's price may depend on those before it, as the experts' does on the routing."""
        events, routing = [event for event, _ in timed], Routing.of(self.checkpoint.config)
        return [
            {
                "op": event.name.partition("::")[2],
                "shapes": [list(operand.shape) for operand in event.inputs],
                "measured_us": 1e6 * seconds,
                "modelled_us": 1e6 * ops_of(events[:count], routing, CHIPS[self.chip])[-1].seconds,
            }
            for count, (event, seconds) in enumerate(timed, 1)
        ]


def is_faster(times: list[float], others: list[float]) -> bool:
    """Even its slowest repeat clearly beats the other's quickest."""
    return max(times) < (1 - _LEAST_GAIN) * min(others)


def _chip_like(name: str, device_bytes: int) -> str:
    family = [key for key, chip in CHIPS.items() if chip.family == ("A3" if "910_93" in name else "A2")]
    return min(family, key=lambda key: abs(CHIPS[key].usable_bytes - device_bytes))
