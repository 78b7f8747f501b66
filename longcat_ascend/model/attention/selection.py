"""LongCat's choice of keys, from an indexer op that knows only "the best k".

A query at position t < index_topk sees all of 0..t. A later one sees the sinks, the local window, and the best of
what lies between. The op is shown shortened requests, so that it never ranks the window, and either a block table
that starts after the sinks or a k that leaves room to drop them.

Starting after the sinks takes pages of 16 keys. The op's cube cores then fetch the same bytes in 8 copies for one, but
beside its vector cores' sort, which Huawei names as its bottleneck. Dropping the sinks adds five ops to every layer.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import nn
from vllm.utils.math_utils import cdiv

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.model.attention.paged_cache import PAGE, PagedBatch
from longcat_ascend.spec.kernel_options import SMALLEST_PAGE


@dataclass(frozen=True)
class Ranking:
    """What the indexer op is asked, and how its answer fits into the selection."""

    block_table: torch.Tensor
    page: int
    key_lengths: torch.Tensor
    count: int
    is_sparse: torch.Tensor  # int32 [T, 1, 1]; 0 discards the answer
    base: torch.Tensor  # [T, 1, scored], to which the answer is added
    surplus_sinks: int  # positions below this may be in the answer, and are dropped


@dataclass(frozen=True)
class SelectionPlan:
    """All of a step's selection that is the same in every layer."""

    fixed: torch.Tensor  # int32 [T, 1, n]: the positions that need no ranking, then -1
    ranking: Ranking | None  # None if `fixed` is everything

    def complete(self, best: torch.Tensor) -> torch.Tensor:
        """int32 [T, 1, index_topk], from the indexer op's answer."""
        ranking = self.ranking
        assert ranking is not None
        if ranking.surplus_sinks:  # the op puts the best first, and a stable sort keeps that order
            sinks_last = (best < ranking.surplus_sinks).float().argsort(dim=-1, stable=True)
            best = best.gather(-1, sinks_last[..., : ranking.base.shape[-1]])
        return torch.cat([torch.addcmul(ranking.base, best, ranking.is_sparse), self.fixed], dim=-1)


@dataclass(frozen=True)
class SharedKeys:
    """A step's selections in two parts: what each group of neighbouring queries has in common, and the rest."""

    shared: torch.Tensor  # int32 [groups, 1, index_local_tokens]
    fixed: torch.Tensor  # int32 [T, 1, the other columns]: the rest, but for the scored keys
    is_scored: torch.Tensor

    def rest(self, selection: torch.Tensor) -> torch.Tensor:
        return torch.where(self.is_scored, selection[..., : self.fixed.shape[-1]], self.fixed)


class SelectionPlanner(nn.Module):
    def __init__(self, config: LongcatConfig, page_shift: bool, device: torch.device, pages_in_block: int = 1) -> None:
        super().__init__()
        self.topk, self.sinks, self.window = config.index_topk, config.index_init_tokens, config.index_local_tokens
        self.scored = self.topk - self.sinks - self.window
        self.hidden_sinks = self.sinks if page_shift else 0

        def constant(values: list[int] | range) -> torch.Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        # Column c of a sparse row holds offsets[c] + t * follows[c]: the scored keys, the sinks, the window.
        self.offsets = constant([self.hidden_sinks] * self.scored + [*range(self.sinks), *range(1 - self.window, 1)])
        self.follows = constant([0] * (self.scored + self.sinks) + [1] * self.window)
        self.columns, self.none = constant(range(self.topk)), constant([-1])
        self.page = SMALLEST_PAGE if self.hidden_sinks else PAGE
        self.pages_of_block = constant(range(pages_in_block * PAGE // self.page))

    def forward(self, batch: PagedBatch, positions: torch.Tensor) -> SelectionPlan:
        t = positions.int().view(-1, 1, 1)
        everything = torch.where(self.columns <= t, self.columns, self.none)
        if batch.longest <= self.topk:
            return SelectionPlan(everything, None)
        is_sparse = t >= self.topk
        rows = torch.where(is_sparse, torch.addcmul(self.offsets, t, self.follows), everything)
        if not self.scored:
            return SelectionPlan(rows, None)

        ranking = Ranking(
            self._page_table(batch.block_table),
            self.page,
            key_lengths=(batch.key_lengths - (self.window + self.hidden_sinks)).clamp(min=1),
            count=self.scored + self.sinks - self.hidden_sinks,
            is_sparse=is_sparse.int(),
            base=rows[..., : self.scored].contiguous(),
            surplus_sinks=self.sinks - self.hidden_sinks,
        )
        return SelectionPlan(rows[..., self.scored :].contiguous(), ranking)

    def share(self, positions: torch.Tensor, group: int) -> SharedKeys:
        """Each `group` consecutive positions share the overlap of their windows, and enough sinks to fill a window."""
        t, sinks = positions.int().view(-1, group, 1, 1), group - 1
        first, columns = t[:, :1], self.columns[: self.window]
        gap = (first - (self.window - 1)).clamp(min=0)  # between those sinks and the overlap
        shared = torch.where(columns < sinks, columns, columns + gap)
        shared = torch.where(shared <= first, shared, self.none)

        # A query's own keys come after the shared sinks in its row, and jump over the overlap.
        own, is_sparse = slice(sinks, sinks + self.topk - self.window), t >= self.topk
        rest = torch.where(is_sparse, torch.addcmul(self.offsets[own], t, self.follows[own]), self.columns[own])
        start = gap + sinks
        rest = torch.where(rest < start, rest, rest + (first + 1 - start))
        rest = torch.where(rest <= t, rest, self.none)
        is_scored = is_sparse & (self.columns[: rest.shape[-1]] < self.scored)
        return SharedKeys(*(part.flatten(0, 1) for part in (shared, rest, is_scored)))

    def _page_table(self, block_table: torch.Tensor) -> torch.Tensor:
        """Shifted as one run, which spares a copy of up to 63 MB. A row's last columns are then wrong, and unread."""
        per_block, shift = len(self.pages_of_block), self.hidden_sinks // self.page
        if per_block == 1:
            return block_table
        blocks = F.pad(block_table.flatten(), (0, cdiv(shift, per_block)))
        pages = torch.add(self.pages_of_block, blocks[:, None], alpha=per_block).flatten()
        return pages[shift : shift + block_table.numel() * per_block].view(len(block_table), -1)
