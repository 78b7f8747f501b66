"""How work is split over ranks.

Attention and the dense MLPs are split over a replica's ranks (tensor parallel). The experts and the n-gram tables are
too large to repeat, so they are split over every rank of every data-parallel replica, and see all replicas' tokens.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from vllm.distributed import get_dp_group, get_tp_group
from vllm.forward_context import get_forward_context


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
    def is_first(self) -> bool:
        """Terms that every rank could compute are added by this one alone."""
        return self.rank == 0

    def of(self, size: int) -> slice:
        part = size // self.count
        return slice(self.rank * part, (self.rank + 1) * part)


def all_reduce(partial: torch.Tensor) -> torch.Tensor:
    """In place, which spares the copy that vLLM's own all-reduce makes first."""
    if get_tp_group().world_size > 1:
        torch.distributed.all_reduce(partial, group=get_tp_group().device_group)
    return partial


def gather_tokens(rows: torch.Tensor) -> torch.Tensor:
    """Every replica's rows, each padded with zeros to the longest."""
    if get_dp_group().world_size == 1:
        return rows
    missing = int(get_forward_context().dp_metadata.num_tokens_across_dp_cpu.max()) - len(rows)
    return get_dp_group().all_gather(F.pad(rows, (0, 0, 0, missing)) if missing else rows, dim=0)


def own_tokens(partial: torch.Tensor, count: int) -> torch.Tensor:
    """The way back from `gather_tokens`: this replica's rows, summed over the replicas."""
    if get_dp_group().world_size == 1:
        return partial
    return get_dp_group().reduce_scatter(partial, dim=0)[:count]
