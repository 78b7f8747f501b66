"""Trials of what a graph may hold."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.distributed as dist
import torch_npu
from torch import Tensor
from vllm.distributed import get_dp_group, get_tp_group, model_parallel_is_initialized

from longcat_ascend.comparison import Measure
from longcat_ascend.comparison.measure import relative_errors
from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.layers import Mlp
from longcat_ascend.model.moe import Moe
from longcat_ascend.model.parallel import TokenLayout
from longcat_ascend.model.streams import SideStream
from longcat_ascend.selftest.fixture import Fixture, TrialSetup
from longcat_ascend.selftest.trial import NARROW, Trial, exactly

Result = TypeVar("Result")
_REPLAYS = 4  # a race between streams or ranks need not show in the first


def captured(work: Callable[[], Result]) -> tuple[Any, Result]:
    """A graph of `work`, and the result that its replays fill."""
    graph, stream = torch_npu.npu.NPUGraph(), torch_npu.npu.Stream()
    torch_npu.npu.synchronize()
    with torch_npu.npu.stream(stream):  # torch_npu.npu.graph would first collect garbage, which is slow
        graph.capture_begin()
        try:
            return graph, work()
        finally:
            graph.capture_end()


def replayed(work: Callable[[], Result], before_replay: Callable[[], object] = lambda: None) -> Result:
    """The result of `work` from a graph. As in vLLM, it first runs eagerly, which loads its kernels."""
    work()
    graph, result = captured(work)
    for _ in range(_REPLAYS):
        before_replay()
        graph.replay()
    torch_npu.npu.synchronize()
    graph.reset()
    return result


def _has_graphs(setup: TrialSetup) -> bool:
    return not setup.engine.enforce_eager and (setup.kernels.graph_collectives or setup.engine.ranks == 1)


def _groups(setup: TrialSetup) -> list[Any]:
    """None in `check`, which tries the ops before an engine starts."""
    groups = (get_tp_group(), get_dp_group()) if _has_graphs(setup) and model_parallel_is_initialized() else ()
    return [group for group in groups if group.world_size > 1]


def _exchanged(setup: TrialSetup, group: Any, work: Callable[[Tensor], Result]) -> tuple[Tensor, Result]:
    """Every rank's rows [ranks, ranks, hidden], whose sums are exact; and `work` on this rank's, from a graph."""
    shape, generator = (group.world_size, group.world_size, setup.config.hidden_size), torch.Generator().manual_seed(0)
    every = torch.randint(-4, 5, shape, generator=generator).to(setup.precision.dtype)
    own = every[group.rank_in_group]
    given = torch.zeros_like(own).to(setup.device)
    return every, replayed(lambda: work(given), lambda: given.copy_(own))


def _collectives(setup: TrialSetup, block: str) -> list[Measure]:
    return [measure for group in _groups(setup) for measure in _sums_and_gather(setup, block, group)]


def _sums_and_gather(setup: TrialSetup, block: str, group: Any) -> list[Measure]:
    def work(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        dist.all_reduce(total := rows.clone(), group=group.device_group)
        return total, group.all_gather(rows, dim=0), group.reduce_scatter(rows, dim=0)

    every, (total, gathered, scattered) = _exchanged(setup, group, work)
    return [
        exactly(block, "all-reduce", total, every.sum(dim=0), setup),
        exactly(block, "all-gather", gathered, every.flatten(0, 1), setup),
        exactly(block, "reduce-scatter", scattered[0], every.sum(dim=0)[group.rank_in_group], setup),
    ]


def _all_to_all(setup: TrialSetup, block: str) -> list[Measure]:
    if not (setup.kernels.dcp_kernels and setup.engine.decode_context_parallel_size > 1 and _groups(setup)):
        return []
    group = get_tp_group()

    def work(rows: Tensor) -> Tensor:
        dist.all_to_all_single(traded := torch.empty_like(rows), rows, group=group.device_group)
        return traded

    every, traded = _exchanged(setup, group, work)
    return [exactly(block, "output", traded, every[:, group.rank_in_group], setup)]


def _second_stream(setup: TrialSetup, block: str) -> list[Measure]:
    """A decode step's MoE beside its MLP and attention, as in a layer, against the same ops one after another."""
    if not (setup.kernels.second_stream and _has_graphs(setup)):
        return []
    experts = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": NARROW // 2}
    heads = setup.config.num_attention_heads // setup.ranks
    fixture = Fixture(setup, [8, 8], num_attention_heads=heads, index_n_heads=1, ffn_hidden_size=NARROW, **experts)
    attention = fixture.build(Attention, "layers.0.self_attn.0", has_indexer=True)
    moe, mlp = fixture.build(Moe, block), fixture.build(Mlp, "layers.0.mlps.0")
    every = fixture.random(setup.config.hidden_size)
    for step, rows in fixture.steps():  # the last one decodes
        x = fixture.on_device(every[rows])
        _, selection = attention(x, step)

    def layer(overlap: bool = True) -> dict[str, Tensor]:
        dispatched = moe.dispatch(x, x, TokenLayout(len(x)))
        shortcut = SideStream(lambda: moe(dispatched), overlap)
        try:
            outputs = {"MLP": mlp(x), "attention": attention(x, step, selection)[0]}
        finally:  # a capture cannot end with the side stream open
            routed = shortcut.result()
        return outputs | {"MoE": routed}

    def real_rows(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        return {name: output.cpu().float()[: len(x) // 2] for name, output in outputs.items()}  # padding comes last

    expected, found = real_rows(layer(overlap=False)), real_rows(replayed(layer))
    noise = torch.full((len(x) // 2,), setup.precision.least_noise)
    return [Measure(block, name, relative_errors(found[name], expected[name]), noise) for name in expected]


TRIALS = (
    Trial("a graph of collectives", "layers.0", _collectives, ("graph_collectives",)),
    Trial("a graph with an all-to-all", "layers.0.self_attn.0", _all_to_all, ("dcp_kernels",)),
    Trial("a second stream", "layers.0.mlp", _second_stream, ("second_stream",)),
)
