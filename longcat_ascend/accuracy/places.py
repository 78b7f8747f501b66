"""Where in a request each token stood. Which of them are wrong says much about why."""

import torch

from longcat_ascend.accuracy.recording import Recording
from longcat_ascend.accuracy.scores import Answer
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.comparison import Measure

_FEWEST_TO_CLEAR = 8  # fewer sound tokens than this may be luck
_SUSPECTS = {
    "embedding": "the n-gram hash, tables or projections",
    "self_attn": "its weights, rope, the LoRA scales or the cache",
    "indexer": "its head weights, its rope or its cache",
    "mlps": "its weights, or their split over the ranks",
    "mlp": "its weights, or their split over the ranks (in the MoE, also the identity experts' term)",
    "eh_proj": "its weights, or the tokens that the step is handed",
}


class Places:
    def __init__(self, config: LongcatConfig, recorded: Recording, answers: list[Answer]) -> None:
        position, in_graph = recorded["position"], recorded["in_graph"].bool()
        decoded = position >= torch.tensor([len(answer.prompt) for answer in answers])[recorded["request"]]
        place, history = recorded["place_in_step"], config.oe_neighbor_num - 1
        self._groups = {  # the narrowest first
            "in graph replays, which points to a stale graph input or a missing wait": in_graph,
            "in decode, which points to the cache or the token history": decoded,
            "at the start of a step, which points to the token history across chunks": (
                (place < history) & (position > place) | decoded
            ),
            f"from position {config.index_topk} on, where keys are selected": position >= config.index_topk,
            "in eager steps": ~in_graph,
        }

    def excess(self, measure: Measure) -> float:
        """A small group must not hide in the mean of all tokens."""
        return max(measure.excess(), *map(measure.excess, self._groups.values()))

    def cause(self, measure: Measure) -> str:
        only = next((f"only {name}" for name, rows in self._groups.items() if self._are_sound(measure, ~rows)), "")
        kind = next(part for part in reversed(measure.block.split(".")) if not part.isdigit())
        hint = measure.symptom or ("" if "points to" in only else f"look at {_SUSPECTS.get(kind, 'its weights')}")
        return "; ".join(filter(None, (only, hint)))

    def _are_sound(self, measure: Measure, rows: torch.Tensor) -> bool:
        subgroups = (rows, *(rows & group for group in self._groups.values()))
        return int(rows.sum()) >= _FEWEST_TO_CLEAR and max(map(measure.excess, subgroups)) <= 1
