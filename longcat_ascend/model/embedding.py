"""The input embedding: the mean of the word's vector and a projected row of each n-gram table."""

import torch
import torch.nn.functional as F
from torch import nn

from longcat_ascend.model.host_tables import StagedTables, host_tables
from longcat_ascend.model.layers import as_operand
from longcat_ascend.model.parallel import gather_tokens, own_tokens, sum_over_cards
from longcat_ascend.model.source import Source
from longcat_ascend.model.tables import DeviceTables, pieces
from longcat_ascend.ngram import NgramHash


class WordEmbedding(nn.Module):
    """Whole on every card: that spares each MTP step a collective, and every lookup a mask."""

    def __init__(self, source: Source) -> None:
        super().__init__()
        self.vectors = source.read("model.embed_tokens.weight")

    def forward(self, token_ids: torch.Tensor) -> torch.Tensor:
        return F.embedding(token_ids, self.vectors)


class NgramEmbedding(nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        # In host memory, every replica has all the tables at hand.
        share = source.in_replica if source.host_tables else source.in_engine
        own = pieces(source.config, share)
        self.hash = NgramHash(source.config, [piece.table for piece in own]).to(source.device)
        self.tables = host_tables(source, own) if source.host_tables else DeviceTables(source, own)
        projections = [source.read(f"model.oe_embed_proj{p.table}.weight", columns=p.columns) for p in own]
        self.projection = as_operand(torch.cat(projections, dim=1))
        self.weight = 1 / (1 + source.config.ngram_tables)
        self.word_weight = self.weight if source.in_replica.is_first else 0.0
        self.is_alone = share == source.in_replica

    def forward(self, words: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        """`windows` holds each token and those before it, as `NgramHash` takes them."""
        if isinstance(self.tables, StagedTables):
            rows = self.tables(len(words))
        else:
            rows = self.tables(self.hash(windows if self.is_alone else gather_tokens(windows)))
        if self.is_alone:
            return sum_over_cards(torch.addmm(words, rows, self.projection, beta=self.word_weight, alpha=self.weight))
        projected = own_tokens(rows @ self.projection, len(words))
        return sum_over_cards(torch.add(projected * self.weight, words, alpha=self.word_weight))
