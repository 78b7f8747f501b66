"""The input embedding: the mean of the word's vector and a projected row of each n-gram table."""

import torch
import torch.nn.functional as F
from torch import nn

from longcat_ascend.maths.ngram import NgramHash
from longcat_ascend.model.linear import as_operand
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.ngram.host_tables import StagedTables, host_tables
from longcat_ascend.model.ngram.tables import DeviceTables, table_shards
from longcat_ascend.model.parallel import TokenLayout


class WordEmbedding(nn.Module):
    """Whole on every rank: that spares each MTP step a collective, and every lookup a mask."""

    def __init__(self, context: LoadContext) -> None:
        super().__init__()
        self.vectors = context.read("model.embed_tokens.weight")

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return F.embedding(token_ids, self.vectors)


class NgramEmbedding(nn.Module):
    def __init__(self, context: LoadContext) -> None:
        super().__init__()
        # In host memory, every replica has all the tables at hand.
        shard = context.tp_shard if context.engine.has_host_tables else context.engine_shard
        own = table_shards(context.config, shard)
        self.hash = NgramHash(context.config, [shard.table for shard in own]).to(context.device)
        self.tables = host_tables(context, own) if context.engine.has_host_tables else DeviceTables(context, own)
        projections = [context.read(f"model.oe_embed_proj{p.table}.weight", columns=p.columns) for p in own]
        self.projection = as_operand(torch.cat(projections, dim=1))
        self.weight = 1 / (1 + context.config.ngram_tables)
        self.is_alone, self.ignores_tokens = shard == context.tp_shard, bool(context.config.oe_ignore_tokens)

    def forward(
        self, token_ids: torch.Tensor, words: torch.Tensor, windows: torch.Tensor, tokens: TokenLayout
    ) -> torch.Tensor:
        """For the rows that this rank holds. `windows` has every row's token and those before it, for `NgramHash`."""
        if isinstance(self.tables, StagedTables):
            partial = self.tables(tokens.count) @ self.projection
        elif self.is_alone:
            partial = self.tables(self.hash(windows)) @ self.projection
        else:
            partial = tokens.dp_reduce(self.tables(self.hash(tokens.dp_gather(windows))) @ self.projection)
        mean = (tokens.reduce(partial) + words) * self.weight
        return torch.where(self.hash.is_ignored(token_ids), words, mean) if self.ignores_tokens else mean
