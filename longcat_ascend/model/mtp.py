"""The MTP head: one dense block, run once for each draft token, with a cache of its own for each."""

import torch
from torch import nn

from longcat_ascend.model.attention import Attention
from longcat_ascend.model.cache import Batch
from longcat_ascend.model.embedding import WordEmbedding
from longcat_ascend.model.layers import AddNorm, Linear, Mlp, Norm
from longcat_ascend.model.parallel import sum_over_cards
from longcat_ascend.model.source import Source
from longcat_ascend.model.step import Step, StepPlanner

_AT = "model.mtp.layers.0"


class MtpHead(nn.Module):
    embed_tokens: WordEmbedding  # the main model's, which vLLM hands over

    def __init__(self, source: Source, steps: int) -> None:
        super().__init__()
        self.enorm, self.hnorm = Norm(source, f"{_AT}.enorm.m"), Norm(source, f"{_AT}.hnorm.m")
        self.columns = source.in_replica.of(2 * source.config.hidden_size)
        self.eh_proj = Linear(source, f"{_AT}.eh_proj", columns=self.columns)
        self.input_layernorm = AddNorm(source, f"{_AT}.input_layernorm")
        self.self_attn = Attention(source, f"{_AT}.self_attn", has_indexer=True, caches=steps)
        self.post_attention_layernorm = AddNorm(source, f"{_AT}.post_attention_layernorm")
        self.mlp = Mlp(source, f"{_AT}.transformer_layer.mlp")
        self.norm = AddNorm(source, "model.mtp.norm")
        self.planner = StepPlanner(source)
        # Every step runs over the same rows, so the later ones reuse the first one's plan and selection.
        self.step: Step | None = None
        self.selection: torch.Tensor | None = None

    def forward(self, token_ids: torch.Tensor, previous: torch.Tensor, number: int) -> torch.Tensor:
        if number == 0:
            batch = self.self_attn.batch()
            self.step = self.planner(batch, _positions(batch, len(token_ids))) if batch else None
            self.selection = None
        joined = torch.cat([self.enorm(self.embed_tokens(token_ids)), self.hnorm(previous)], dim=-1)
        x, residual = self.input_layernorm(sum_over_cards(self.eh_proj(joined[:, self.columns])), None)
        attended, self.selection = self.self_attn(x, self.step, self.selection, cache=number)
        x, residual = self.post_attention_layernorm(sum_over_cards(attended), residual)
        return self.norm(sum_over_cards(self.mlp(x)), residual)[0]


def _positions(batch: Batch, tokens: int) -> torch.Tensor:
    """Each row's position as the attention op sees it.

    After a rejection vLLM leaves stale positions in the unused rows, and a selection made from those would point
    past the end of the request.
    """
    rows = torch.arange(tokens, dtype=torch.int32, device=batch.query_ends.device)
    request = torch.searchsorted(batch.query_ends, rows, right=True).clamp(max=len(batch.query_ends) - 1)
    return (rows + (batch.key_lengths - batch.query_ends)[request]).clamp(min=0)
