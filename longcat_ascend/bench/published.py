"""The times that Huawei measured for its recipe, and the cost model's error at each.

They are the model's test: no op's price was taken from them. Only the host's time for an eager call was.
"""

from dataclasses import dataclass, replace
from typing import Any

from longcat_ascend.bench.cost import step_time
from longcat_ascend.bench.recipe import Recipe
from longcat_ascend.bench.work import Op, ops_of
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.spec.chips import CHIPS
from longcat_ascend.spec.routing import Routing


@dataclass(frozen=True)
class PublishedTime:
    name: str
    chip: str
    recipe: Recipe
    ms: float


# A decode's context is the mean over the run: 1,024 in and 128 out, or 4,096 in and 1,024 out.
_TP, _LONG = Recipe(context=1088), 4608
_EP = replace(_TP, expert_parallel=True, batch=2)
_EP_LONG = replace(_EP, batch=8, context=_LONG)
_PREFILL = Recipe(context=1024, prefill=True)
IN_OUR_KIND_OF_GRAPH = PublishedTime("TP8 decode, ACL graph", "A3", _TP, 7.6)  # its other graphs are compiled by GE
TIMES = (
    IN_OUR_KIND_OF_GRAPH,
    *(
        PublishedTime(*row)
        for row in (
            ("TP8 decode", "A3", _TP, 5.76),
            ("TP8 decode, no prolog", "A3", replace(_TP, prolog=False), 6.1),
            ("TP8 decode, 4K", "A3", replace(_TP, context=_LONG), 6.00),
            ("TP8 decode, embedding eager", "A3", replace(_TP, embedding_in_graph=False), 12.0),
            ("TP8 prefill, 1K", "A3", _PREFILL, 47.84),
            ("TP8 prefill, 1K, an earlier run", "A3", _PREFILL, 59.0),
            ("TP8 prefill, 4K", "A3", replace(_PREFILL, context=4096), 216.5),
            ("TP8 decode", "A2-32GB", _TP, 7.14),
            ("TP8 decode, embedding eager", "A2-32GB", replace(_TP, embedding_in_graph=False), 18.5),
            ("TP8 decode, eager", "A2-32GB", replace(_TP, graph=False, prolog=False), 92.0),
            ("TP8 prefill, 1K", "A2-32GB", _PREFILL, 106.0),
            ("EP8 decode, batch 2, eager", "A3", replace(_EP, graph=False, prolog=False), 43.2),
            ("EP8 decode, batch 2, no prolog", "A3", replace(_EP, prolog=False), 9.10),
            ("EP8 decode, batch 2", "A3", _EP, 8.10),
            ("EP8 decode, batch 8", "A3", replace(_EP, batch=8), 9.54),
            ("EP8 decode, batch 8, 4K", "A3", _EP_LONG, 9.80),
            ("the same in W8A8", "A3", replace(_EP_LONG, w8a8=True), 8.21),
            ("the same on two streams", "A3", replace(_EP_LONG, w8a8=True, second_stream=True), 7.12),
            ("EP8 prefill, batch 2, 1K", "A3", replace(_PREFILL, expert_parallel=True, batch=2), 67.0),
            ("EP8 prefill, batch 8, 1K", "A3", replace(_PREFILL, expert_parallel=True, batch=8), 129.0),
        )
    ),
)
_SIZES = LongcatConfig.from_dict(PUBLISHED)  # the dense Lite has the same, without the indexer


def recipe_ops(recipe: Recipe, config: LongcatConfig, chip: str) -> list[Op]:
    return ops_of(recipe.events(config), Routing.of(config), CHIPS[chip])


def modelled_ms(recipe: Recipe, config: LongcatConfig, chip: str) -> float:
    return step_time(recipe_ops(recipe, config, chip)).step_ms


def measured_ms(recipe: Recipe, config: LongcatConfig, chip: str) -> float | None:
    """Huawei's best time for the same requests on the same devices, if it published one."""

    def is_same(other: Recipe) -> bool:
        asked, run = ((each.devices, each.batch, each.prefill, each.w8a8) for each in (recipe, other))
        return asked == run and 0.88 <= recipe.context / other.context <= 1

    times = [time.ms for time in TIMES if time.chip == chip and is_same(time.recipe)]
    return min(times, default=None) if config == _SIZES else None


def comparisons() -> list[dict[str, Any]]:
    modelled = [(time, modelled_ms(time.recipe, _SIZES, time.chip)) for time in TIMES]
    return [
        {"point": time.name, "chip": time.chip, "measured_ms": time.ms, "modelled_ms": ms, "error": ms / time.ms - 1}
        for time, ms in modelled
    ]
