"""Work that is done once in a step, for all layers."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import nn

from longcat_ascend.maths.rope import angles
from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.attention.selection import SelectionPlan, SelectionPlanner
from longcat_ascend.model.attention.token_split import FEWEST_TOKENS, NoSplit, TokenSplit
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import Shard


class Rotation(NamedTuple):
    cos: torch.Tensor
    sin: torch.Tensor


@dataclass(frozen=True)
class Step:
    split: TokenSplit | NoSplit
    slots: torch.Tensor  # int64 [T]
    rope: Rotation  # [T, 64], for the attention
    index_rope: Rotation  # [T, 1, 128], for the indexer
    selection: SelectionPlan


class StepPlanner(nn.Module):
    def __init__(self, context: LoadContext) -> None:
        super().__init__()
        config = context.config
        self.dtype = context.dtype
        self.shard = context.tp_shard if context.kernels.split_tokens else Shard()
        # Angles are formed in each step: a table for 983,040 positions would take 0.7 GiB.
        per_position = angles(config, torch.ones(1, device="cpu"))[0]
        self.frequencies = per_position.repeat(2).to(context.device)
        # A frequency of zero leaves a lane as it is, so one op turns a whole index head.
        still_lanes = config.index_head_dim - config.qk_rope_head_dim
        self.index_frequencies = F.pad(per_position.repeat_interleave(2), (0, still_lanes)).to(context.device)
        self.selection = SelectionPlanner(config, context.kernels.page_shift, context.device)

    def forward(self, batch: PagedBatch, positions: torch.Tensor) -> Step:
        t = positions.float()[:, None]
        slots = batch.slots[: len(positions)]
        if len(slots) < len(
            positions
        ):  # after a prefill graph, the drafter gets its padding rows but no slots for them
            slots = F.pad(slots, (0, len(positions) - len(slots)), value=-1)
        keys_read = len(positions) * min(batch.longest, self.selection.topk)
        is_large = self.shard.count > 1 and keys_read >= FEWEST_TOKENS * self.selection.topk
        split = TokenSplit(batch, len(positions), self.shard) if is_large else NoSplit(batch)
        return Step(
            split,
            slots=slots.long(),
            rope=self._rotation(t * self.frequencies),
            index_rope=self._rotation(t[:, None] * self.index_frequencies),
            selection=self.selection(split.batch, positions),
        )

    def _rotation(self, turns: torch.Tensor) -> Rotation:
        return Rotation(turns.cos().to(self.dtype), turns.sin().to(self.dtype))
