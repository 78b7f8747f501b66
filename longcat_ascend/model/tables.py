"""Where the n-gram tables live. Side by side they form one wide row for a token; a card reads some of its columns."""

import math
from dataclasses import dataclass
from itertools import accumulate

import torch
import torch.nn.functional as F
from torch import nn

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.model.parallel import Share
from longcat_ascend.model.source import Source


@dataclass(frozen=True)
class Piece:
    """Some columns of one table. All pieces are equally wide."""

    table: int
    columns: slice


def pieces(config: LongcatConfig, share: Share) -> list[Piece]:
    """Splitting by columns needs no mask for rows that another card holds, and splits the projection too."""
    own = share.of(config.ngram_tables * config.ngram_width)
    width = math.gcd(config.ngram_width, own.stop - own.start)
    starts = (divmod(column, config.ngram_width) for column in range(own.start, own.stop, width))
    return [Piece(table, slice(start, start + width)) for table, start in starts]


class DeviceTables(nn.Module):
    """This card's pieces, end to end, so that one gather reads them all."""

    def __init__(self, source: Source, own: list[Piece]) -> None:
        super().__init__()
        parts = [source.checkpoint.tensor(f"model.oe_embed_tokens{p.table}.weight")[:, p.columns] for p in own]
        *starts, total = accumulate(map(len, parts), initial=0)
        self.rows = torch.empty(total, parts[0].shape[1], dtype=source.dtype, device=source.device)
        for start, part in zip(starts, parts, strict=True):
            # A strided source is first copied whole on the host, so go in runs.
            for target, run in zip(
                self.rows[start : start + len(part)].split(1 << 20), part.split(1 << 20), strict=True
            ):
                target.copy_(run)
        self.starts = torch.tensor(starts, dtype=torch.int64, device=source.device)

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """int64 [T, pieces] -> [T, this card's columns]."""
        return F.embedding(rows + self.starts, self.rows).flatten(1)
