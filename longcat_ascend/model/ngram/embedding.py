"""The input embedding: the mean of the word's vector and a projected row of each n-gram table."""

import torch
import torch.nn.functional as F
from torch import nn

from longcat_ascend.maths.ngram import NgramHash
from longcat_ascend.model.layers import as_operand
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.ngram.host_tables import StagedTables, host_tables
from longcat_ascend.model.ngram.tables import DeviceTables, table_shards
from longcat_ascend.model.parallel import all_reduce, gather_tokens, own_tokens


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
        self.word_weight = self.weight if context.tp_shard.is_first else 0.0
        self.is_alone = shard == context.tp_shard

    def forward(self, words: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        """`windows` holds each token and those before it, as `NgramHash` takes them."""
        if isinstance(self.tables, StagedTables):
            rows = self.tables(len(words))
        else:
            rows = self.tables(self.hash(windows if self.is_alone else gather_tokens(windows)))
        if self.is_alone:
            return all_reduce(torch.addmm(words, rows, self.projection, beta=self.word_weight, alpha=self.weight))
        projected = own_tokens(rows @ self.projection, len(words))
        return all_reduce(torch.add(projected * self.weight, words, alpha=self.word_weight))
