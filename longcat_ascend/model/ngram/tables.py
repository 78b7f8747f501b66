"""The n-gram tables on the device. Side by side they form one wide row; a rank reads some of its columns."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.errors import UserError
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import Shard


@dataclass(frozen=True)
class TableShard:
    """Some columns of one table. All shards are equally wide."""

    table: int
    columns: slice


def table_name(table: int) -> str:
    return f"model.oe_embed_tokens{table}.weight"


def table_shards(config: LongcatConfig, shard: Shard) -> list[TableShard]:
    """Splitting by columns needs no mask for rows that another rank holds, and splits the projection too."""
    own = shard.of(config.ngram_tables * config.ngram_width)
    width = math.gcd(config.ngram_width, own.stop - own.start)
    starts = (divmod(column, config.ngram_width) for column in range(own.start, own.stop, width))
    return [TableShard(table, slice(start, start + width)) for table, start in starts]


def reads_back(gather: Callable[[torch.Tensor], torch.Tensor], context: LoadContext, own: list[TableShard]) -> bool:
    """Whether `gather` gives the checkpoint's values for rows from the first to the last of every shard."""
    sizes = [context.config.ngram_rows[shard.table] for shard in own]
    rows = torch.tensor([[(size - 1) * third // 3 for size in sizes] for third in range(4)], device="cpu")
    stored = [context.checkpoint.tensor(table_name(p.table))[rows[:, n], p.columns] for n, p in enumerate(own)]
    expected = torch.cat(stored, dim=1).to(context.dtype)
    if not expected.any():  # a placeholder checkpoint, in which every row looks like every other
        return True
    return torch.equal(gather(rows.to(context.device)).cpu(), expected)


class DeviceTables(nn.Module):
    """This rank's table shards, end to end, so that one gather reads them all."""

    def __init__(self, context: LoadContext, own: list[TableShard]) -> None:
        super().__init__()
        sizes = [context.config.ngram_rows[shard.table] for shard in own]
        *starts, total = accumulate(sizes, initial=0)
        width = own[0].columns.stop - own[0].columns.start
        self.rows = torch.empty(total, width, dtype=context.dtype, device=context.device)
        for shard, place in zip(own, self.rows.split(sizes), strict=True):
            context.copy(place, context.checkpoint.tensor(table_name(shard.table))[:, shard.columns])
        self.starts = torch.tensor(starts, dtype=torch.int64, device=context.device)
        if self.rows.nbytes >= 2**31 and not reads_back(self, context, own):  # where 32-bit offsets would wrap
            raise UserError(
                f"This device reads wrong rows from n-gram tables of {self.rows.numel():,} values. "
                "Set LONGCAT_ASCEND_NGRAM_TABLES=host."
            )

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """int64 [T, table shards] -> [T, this rank's columns]."""
        return F.embedding(rows + self.starts, self.rows).flatten(1)
