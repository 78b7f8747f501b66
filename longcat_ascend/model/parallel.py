"""How work is split over ranks.

Attention and the dense MLPs are split over the tensor-parallel ranks. The experts and the n-gram tables are too large
to repeat, so they are split over every rank of the engine, and see the tokens of all data-parallel ranks.
"""

from dataclasses import dataclass, replace

import torch
import torch.nn.functional as F
from vllm.distributed import get_dp_group, get_tp_group
from vllm.forward_context import get_forward_context
from vllm.utils.math_utils import round_up

from longcat_ascend.spec.speed import FEWEST_SPLIT_TOKENS

_FEWEST_LARGE_TOKENS = 512  # from here on, repeating the router costs more than gathering its choices


@dataclass(frozen=True)
class Shard:
    """This rank's part of something split `count` ways."""

    rank: int = 0
    count: int = 1

    @classmethod
    def tp_shard(cls) -> "Shard":
        return cls(get_tp_group().rank_in_group, get_tp_group().world_size)

    @classmethod
    def engine_shard(cls) -> "Shard":
        own, group = cls.tp_shard(), get_dp_group()
        return cls(group.rank_in_group * own.count + own.rank, group.world_size * own.count)

    @property
    def is_last(self) -> bool:
        """Terms that every rank could compute are added by this one alone."""
        return self.rank == self.count - 1

    def of(self, size: int) -> slice:
        part = size // self.count
        return slice(self.rank * part, (self.rank + 1) * part)


def all_reduce(partial: torch.Tensor) -> torch.Tensor:
    """In place, which spares the copy that vLLM's own all-reduce makes first."""
    if get_tp_group().world_size > 1:
        torch.distributed.all_reduce(partial, group=get_tp_group().device_group)
    return partial


@dataclass(frozen=True)
class TokenLayout:
    """Which of a step's rows this rank holds between the blocks.

    In a small step, each tensor-parallel rank holds all of them. If the step `is_split`, each holds one run of them
    (sequence parallel), and no rank repeats another's norms.
    """

    count: int
    tp: Shard = Shard()
    is_split: bool = False
    dp: Shard = Shard()
    dp_room: int = 0  # the rows that each data-parallel rank sends to the others
    is_padding: torch.Tensor | None = None  # [rows of `dp_gather`, 1]

    @classmethod
    def of_step(cls, count: int, tp: Shard, may_split: bool) -> "TokenLayout":
        return cls(count, tp, may_split and tp.count > 1 and count >= FEWEST_SPLIT_TOKENS)

    def in_engine(self) -> "TokenLayout":
        """With the other data-parallel ranks and the padding, for a step that the whole engine takes together."""
        layout, step, group = self, get_forward_context(), get_dp_group()
        if group.world_size > 1:
            longest = int(step.dp_metadata.num_tokens_across_dp_cpu.max())
            room = self.of_step(longest, self.tp, may_split=True).padded
            layout = replace(self, dp=Shard(group.rank_in_group, group.world_size), dp_room=room)
        if step.is_padding is None:
            return layout
        is_real = layout.dp_gather(_padded((~step.is_padding[: self.count, None]).int(), self.padded))
        return replace(layout, is_padding=is_real == 0)

    @property
    def padded(self) -> int:
        return round_up(self.count, self.tp.count) if self.is_split else self.count

    @property
    def held(self) -> slice:
        return self.tp.of(self.padded) if self.is_split else slice(0, self.count)

    @property
    def held_in_engine(self) -> slice:
        """The held rows' place among those of `dp_gather`."""
        start = self.dp.rank * self.dp_room
        return slice(start + self.held.start, start + self.held.stop)

    @property
    def in_all(self) -> int:
        """The rows of the whole engine, the same on every rank."""
        return max(self.dp.count * self.dp_room, self.padded)

    @property
    def is_large(self) -> bool:
        return self.in_all >= _FEWEST_LARGE_TOKENS

    def own(self, rows: torch.Tensor) -> torch.Tensor:
        """The held rows, out of all."""
        return _padded(rows[self.held], self.padded // self.tp.count) if self.is_split else rows

    def gather(self, held: torch.Tensor) -> torch.Tensor:
        """All rows, `padded` in number."""
        return get_tp_group().all_gather(held, dim=0) if self.is_split else held

    def reduce(self, partial: torch.Tensor) -> torch.Tensor:
        """The held rows, out of each rank's partial sums for all."""
        if self.is_split:
            return get_tp_group().reduce_scatter(_padded(partial, self.padded), dim=0)
        return all_reduce(partial) if self.tp.count > 1 else partial

    def dp_gather(self, rows: torch.Tensor) -> torch.Tensor:
        """The rows of every data-parallel rank."""
        return get_dp_group().all_gather(_padded(rows, self.dp_room), dim=0) if self.dp.count > 1 else rows

    def dp_reduce(self, partial: torch.Tensor) -> torch.Tensor:
        """The way back from `dp_gather`: this data-parallel rank's rows, summed over all such ranks."""
        return get_dp_group().reduce_scatter(partial, dim=0)[: self.padded] if self.dp.count > 1 else partial


def _padded(rows: torch.Tensor, count: int) -> torch.Tensor:
    missing = count - len(rows)
    if missing and not len(rows):
        return rows.new_zeros(count, *rows.shape[1:])
    return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, missing)) if missing else rows
