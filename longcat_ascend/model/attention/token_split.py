"""In a large step, each rank ranks and attends for its own run of the tokens.

Both ops are bound by reading each query's keys, which all heads shard. Split by heads, every rank would read all of
them. So the ranks trade heads for tokens around the attention op, and trade back.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from vllm.distributed import get_tp_group

from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.parallel import Shard

FEWEST_TOKENS = 32  # with a full selection each; the modelled trade breaks even at 16 to 24


class NoSplit:
    def __init__(self, batch: PagedBatch) -> None:
        self.batch = batch  # as the two ops see it

    def own(self, rows: torch.Tensor) -> torch.Tensor:
        return rows

    gathered = heads_to_tokens = tokens_to_heads = own


class TokenSplit:
    def __init__(self, batch: PagedBatch, tokens: int, shard: Shard) -> None:
        self.tokens, self.ranks, self.size = tokens, shard.count, -(-tokens // shard.count)
        self.rows = shard.of(self.size * self.ranks)
        query_ends = (batch.query_ends - self.rows.start).clamp(0, self.size)
        # A request ends, for this rank, where its own queries do. One with no query here has no keys.
        key_lengths = batch.key_lengths - (batch.query_ends - self.rows.stop).clamp(min=0)
        is_elsewhere = query_ends == F.pad(query_ends, (1, 0))[:-1]
        self.batch = replace(
            batch, query_ends=query_ends, key_lengths=key_lengths.clamp(min=0).masked_fill(is_elsewhere, 0)
        )

    def own(self, rows: torch.Tensor) -> torch.Tensor:
        return self._padded(rows)[self.rows]

    def gathered(self, own: torch.Tensor) -> torch.Tensor:
        return get_tp_group().all_gather(own, dim=0)[: self.tokens]

    def heads_to_tokens(self, x: torch.Tensor) -> torch.Tensor:
        """[all tokens, own heads, width] -> [own tokens, all heads, width]."""
        return _exchange(self._padded(x).unflatten(0, (self.ranks, -1))).transpose(0, 1).flatten(1, 2).contiguous()

    def tokens_to_heads(self, x: torch.Tensor) -> torch.Tensor:
        return _exchange(x.unflatten(1, (self.ranks, -1)).transpose(0, 1)).flatten(0, 1)[: self.tokens]

    def _padded(self, rows: torch.Tensor) -> torch.Tensor:
        missing = self.size * self.ranks - self.tokens
        return F.pad(rows, (0, 0) * (rows.dim() - 1) + (0, missing)) if missing else rows


def _exchange(parts: torch.Tensor) -> torch.Tensor:
    """Part r goes to rank r."""
    sent = parts.contiguous()
    received = torch.empty_like(sent)
    torch.distributed.all_to_all_single(received, sent, group=get_tp_group().device_group)
    return received
