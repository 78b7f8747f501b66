"""How trials capture graphs, and the trial of a graph with two streams."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch_npu
from torch import Tensor

from longcat_ascend.comparison import Measure
from longcat_ascend.comparison.measure import relative_errors
from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.attention.paged_cache import IndexerCache
from longcat_ascend.model.layers import Mlp
from longcat_ascend.model.moe import Moe
from longcat_ascend.model.parallel import TokenLayout
from longcat_ascend.model.streams import on_side_stream
from longcat_ascend.selftest.fixture import Fixture, TrialSetup
from longcat_ascend.selftest.trial import NARROW, Trial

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


def has_graphs(setup: TrialSetup) -> bool:
    return not setup.engine.enforce_eager and (setup.kernels.graph_collectives or setup.engine.ranks == 1)


def _second_stream(setup: TrialSetup, block: str) -> list[Measure]:
    """Both overlaps of a layer in a decode step, against the same ops one after another."""
    if not (setup.kernels.second_stream and has_graphs(setup)):
        return []
    experts = {"n_routed_experts": 4, "zero_expert_num": 2, "moe_topk": 2, "expert_ffn_hidden_size": NARROW // 2}
    heads = setup.config.num_attention_heads // setup.ranks
    fixture = Fixture(setup, [8, 8], num_attention_heads=heads, ffn_hidden_size=NARROW, **experts)
    fixture.longest += setup.config.index_topk  # so the gates are computed, though no near tie can change a selection
    attention = fixture.build(Attention, "layers.0.self_attn.0", has_indexer=True)
    moe, mlp = fixture.build(Moe, block), fixture.build(Mlp, "layers.0.mlps.0")
    every = fixture.random(setup.config.hidden_size)
    for step, rows in fixture.steps():  # the last one decodes
        x = fixture.on_device(every[rows])
        attention(x, step)
    real = len(x) // 2  # rows that are surely no padding, which comes last
    assert attention.indexer
    caches = {name: cache for name, cache in attention.indexer.named_children() if isinstance(cache, IndexerCache)}
    gates: dict[str, Tensor] = {}
    if step.selection.ranking:
        attention.indexer.register_forward_pre_hook(lambda _, inputs: gates.update(gates=inputs[1].clone()))

    def layer() -> dict[str, Tensor]:
        first, selection = attention(x, step)
        dispatched = moe.dispatch(x, x, TokenLayout(len(x)))
        with on_side_stream(lambda: moe(dispatched), share=1 / 3) as routed:
            outputs = {"MLP": mlp(x), "second attention": attention(x, step, selection)[0]}
        return outputs | gates | {"first attention": first, "MoE": routed}

    def erase_new_keys() -> None:
        for cache in caches.values():
            cache.write(step.indexer_slots, cache.pages.new_zeros(len(x), cache.width))

    def real_rows(outputs: dict[str, Tensor]) -> dict[str, Tensor]:
        written = {name: cache.pages.cpu().flatten(0, 2)[step.indexer_slots.cpu()] for name, cache in caches.items()}
        return {name: rows.cpu().float()[:real] for name, rows in (outputs | written).items()}

    expected, found = real_rows(layer()), real_rows(replayed(layer, erase_new_keys))
    noise = torch.full((real,), setup.precision.least_noise)
    return [Measure(block, name, relative_errors(found[name], expected[name]), noise) for name in expected]


TRIALS = (Trial("a second stream", "layers.0.mlp", _second_stream, ("second_stream",)),)
