"""Trials of HCCL's collectives, on the engine's own groups of ranks."""

import functools
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from vllm.distributed import get_dp_group, get_tp_group, model_parallel_is_initialized

from longcat_ascend.comparison import Measure
from longcat_ascend.selftest.fixture import TrialSetup
from longcat_ascend.selftest.graph_trials import has_graphs, replayed
from longcat_ascend.selftest.trial import Trial, exactly


def _groups() -> list[Any]:
    """None in `check`, which tries the ops before an engine starts."""
    groups = (get_tp_group(), get_dp_group()) if model_parallel_is_initialized() else ()
    return [group for group in groups if group.world_size > 1]


def _exchanged(setup: TrialSetup, group: Any, work: Callable[..., Any], in_graph: bool) -> tuple[Tensor, Any]:
    """Every rank's rows [ranks, ranks, hidden], whose sums are exact; and the result of `work` on this rank's."""
    shape, generator = (group.world_size, group.world_size, setup.config.hidden_size), torch.Generator().manual_seed(0)
    every = torch.randint(-4, 5, shape, generator=generator).to(setup.precision.dtype)
    own = every[group.rank_in_group]
    if not in_graph:
        return every, work(group, own.to(setup.device))
    given = torch.zeros_like(own).to(setup.device)
    return every, replayed(lambda: work(group, given), lambda: given.copy_(own))


def _sums_and_gather(group: Any, rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    dist.all_reduce(total := rows.clone(), group=group.device_group)
    return total, group.all_gather(rows, dim=0), group.reduce_scatter(rows, dim=0)


def _collectives(setup: TrialSetup, block: str, in_graph: bool = True) -> list[Measure]:
    measures = []
    for group in _groups() if has_graphs(setup) or not in_graph else ():
        every, (total, gathered, scattered) = _exchanged(setup, group, _sums_and_gather, in_graph)
        measures += [
            exactly(block, "all-reduce", total, every.sum(dim=0), setup),
            exactly(block, "all-gather", gathered, every.flatten(0, 1), setup),
            exactly(block, "reduce-scatter", scattered[0], every.sum(dim=0)[group.rank_in_group], setup),
        ]
    return measures


def _trade(group: Any, rows: Tensor) -> Tensor:
    dist.all_to_all_single(traded := torch.empty_like(rows), rows, group=group.device_group)
    return traded


def _all_to_all(setup: TrialSetup, block: str) -> list[Measure]:
    is_used = setup.kernels.dcp_kernels and setup.engine.decode_context_parallel_size > 1
    if not (is_used and has_graphs(setup) and _groups()):
        return []
    every, traded = _exchanged(setup, get_tp_group(), _trade, in_graph=True)
    return [exactly(block, "output", traded, every[:, get_tp_group().rank_in_group], setup)]


EAGER = Trial("HCCL", "layers.0", functools.partial(_collectives, in_graph=False))
TRIALS = (
    Trial("a graph of collectives", "layers.0", _collectives, ("graph_collectives",)),
    Trial("a graph with an all-to-all", "layers.0.self_attn.0", _all_to_all, ("dcp_kernels",)),
)
