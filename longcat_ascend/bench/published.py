"""The recipe's published times, and the cost model's error at each."""

from dataclasses import replace
from typing import Any

from longcat_ascend.bench.cost import step_time
from longcat_ascend.bench.recipe import Recipe
from longcat_ascend.bench.work import Routing, ops_of
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED
from longcat_ascend.spec.chips import CHIPS

# A decode's context is the mean over the run: 1,024 in and 128 out, or 4,096 in and 1,024 out.
_TP, _LONG = Recipe(context=1088), 4608
_EP = replace(_TP, expert_parallel=True, batch=2)
_EP_LONG = replace(_EP, batch=8, context=_LONG)
_PREFILL = Recipe(context=1024, prefill=True)
_POINTS = (
    ("TP8 decode, GE graph", "A3", _TP, 5.76),
    ("TP8 decode, no prolog", "A3", replace(_TP, prolog=False), 6.1),
    ("TP8 decode, 4K", "A3", replace(_TP, context=_LONG), 6.00),
    ("TP8 decode, npugraph_ex", "A3", _TP, 7.6),
    ("TP8 decode, embedding eager", "A3", replace(_TP, embedding_in_graph=False), 12.0),
    ("TP8 prefill, 1K", "A3", _PREFILL, 47.84),
    ("TP8 prefill, 1K, npugraph_ex run", "A3", _PREFILL, 59.0),
    ("TP8 prefill, 4K", "A3", replace(_PREFILL, context=4096), 216.5),
    ("TP8 decode, GE graph", "A2-32GB", _TP, 7.14),
    ("TP8 decode, embedding eager", "A2-32GB", replace(_TP, embedding_in_graph=False), 18.5),
    ("TP8 decode, eager", "A2-32GB", replace(_TP, graph=False, prolog=False), 92.0),
    ("TP8 prefill, 1K", "A2-32GB", _PREFILL, 106.0),
    ("EP8 decode, batch 2, eager", "A3", replace(_EP, graph=False, prolog=False), 43.2),
    ("EP8 decode, batch 2, no prolog", "A3", replace(_EP, prolog=False), 9.10),
    ("EP8 decode, batch 2", "A3", _EP, 8.10),
    ("EP8 decode, batch 8", "A3", replace(_EP, batch=8), 9.54),
    ("EP8 decode, batch 8, 4K", "A3", _EP_LONG, 9.80),
    ("EP8 decode, batch 8, 4K, W8A8", "A3", replace(_EP_LONG, w8a8=True), 8.21),
    ("EP8 decode, batch 8, 4K, W8A8, two streams", "A3", replace(_EP_LONG, w8a8=True, second_stream=True), 7.12),
    ("EP8 prefill, batch 2, 1K", "A3", replace(_PREFILL, expert_parallel=True, batch=2), 67.0),
    ("EP8 prefill, batch 8, 1K", "A3", replace(_PREFILL, expert_parallel=True, batch=8), 129.0),
)


def comparisons() -> list[dict[str, Any]]:
    config = LongcatConfig.from_dict(PUBLISHED)  # the dense Lite has the same sizes, without the indexer
    found = []
    for point, chip, recipe, published in _POINTS:
        time = step_time(ops_of(recipe.events(config), Routing.of(config)), CHIPS[chip])
        errors = {"serial_error": time.serial / published - 1, "ahead_error": time.ahead / published - 1}
        found.append({"point": point, "chip": chip, "published_ms": published} | time.figures() | errors)
    return found
