"""Runs in vLLM's workers, and times each fused op on the arguments that a real step gives it."""

import contextlib
import dataclasses
import inspect
import time
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch_npu

from longcat_ascend.emulator.ops.kernels import KERNELS
from longcat_ascend.emulator.trace import Event, Operand
from longcat_ascend.patches import check_switches
from longcat_ascend.patches.torch_dispatch import TorchDispatchMode, op_name, tree_leaves
from longcat_ascend.selftest.graph_trials import captured

_CALLS_IN_A_GRAPH, _REPLAYS = 8, 3


class OpTimer:
    """A worker extension."""

    model_runner: Any

    def chosen_kernels(self) -> dict[str, bool]:
        return dataclasses.asdict(self.model_runner.model.kernels)

    def start_timing_ops(self) -> None:
        check_switches.use_graphs(self.model_runner, False)  # a replay calls nothing that we could see
        self._timing = contextlib.ExitStack()
        self._timed = self._timing.enter_context(_FirstCalls())

    def stop_timing_ops(self) -> list[tuple[Event, float]]:
        self._timing.close()
        check_switches.use_graphs(self.model_runner, True)
        return list(self._timed.calls.values())


class _FirstCalls(TorchDispatchMode):
    """Repeats the first call of each op at each shape. That changes nothing: a cache gets the same rows again."""

    def __init__(self) -> None:
        super().__init__()
        self.calls: dict[tuple, tuple[Event, float]] = {}

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        name, named = op_name(op), kwargs or {}
        result = op(*args, **named)
        key = op, *(value.shape for value in tree_leaves((args, named)) if torch.is_tensor(value))
        if name in KERNELS and "format" not in name and key not in self.calls:
            given = inspect.signature(KERNELS[name]).bind(*args, **named).arguments
            self.calls[key] = _as_event(name, given, result), _seconds(lambda: op(*args, **named))
        return result


def _seconds(call: Callable[[], object]) -> float:
    """In a graph, since one eager call would mostly measure the host."""

    def repeatedly() -> None:
        for _ in range(_CALLS_IN_A_GRAPH):
            call()

    graph, _ = captured(repeatedly)
    graph.replay()
    torch_npu.npu.synchronize()
    start = time.perf_counter()
    for _ in range(_REPLAYS):
        graph.replay()
    torch_npu.npu.synchronize()
    seconds = time.perf_counter() - start
    graph.reset()
    return seconds / (_REPLAYS * _CALLS_IN_A_GRAPH)


def _as_event(name: str, given: dict[str, Any], result: Any) -> Event:
    """As the emulator's trace would describe it, which is what the cost model prices."""
    scalars = {key: value for key, value in given.items() if not any(map(torch.is_tensor, tree_leaves(value)))}
    return Event("kernel", name, 0, True, (), _operands(given.items()), _operands([("", result)]), scalars)


def _operands(named: Iterable[tuple[str, Any]]) -> tuple[Operand, ...]:
    tensors = ((name, leaf) for name, value in named for leaf in tree_leaves(value) if torch.is_tensor(leaf))
    return tuple(Operand.of(name, tensor, int(torch_npu.get_npu_format(tensor))) for name, tensor in tensors)
