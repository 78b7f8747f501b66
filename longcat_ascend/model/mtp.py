"""The MTP head: one dense block, run once for each draft token, with a cache of its own for each."""

import torch
from torch import nn

from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.attention.step import Step, StepPlanner
from longcat_ascend.model.layers import AddNorm, Linear, Mlp, Norm
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.ngram.embedding import WordEmbedding
from longcat_ascend.model.parallel import all_reduce

_AT = "model.mtp.layers.0"


class MtpHead(nn.Module):
    embed_tokens: WordEmbedding  # the main model's, which vLLM hands over

    def __init__(self, context: LoadContext, steps: int) -> None:
        super().__init__()
        self.enorm, self.hnorm = Norm(context, f"{_AT}.enorm.m"), Norm(context, f"{_AT}.hnorm.m")
        self.columns = context.tp_shard.of(2 * context.config.hidden_size)
        self.eh_proj = Linear(context, f"{_AT}.eh_proj", columns=self.columns)
        self.input_layernorm = AddNorm(context, f"{_AT}.input_layernorm")
        self.self_attn = Attention(context, f"{_AT}.self_attn", has_indexer=True, caches=steps)
        self.post_attention_layernorm = AddNorm(context, f"{_AT}.post_attention_layernorm")
        self.mlp = Mlp(context, f"{_AT}.transformer_layer.mlp")
        self.norm = AddNorm(context, "model.mtp.norm")
        self.planner = StepPlanner(context)
        # Every step runs over the same rows, so the later ones reuse the first one's plan and selection.
        self.step: Step | None = None
        self.selection: torch.Tensor | None = None

    def forward(self, token_ids: torch.Tensor, previous: torch.Tensor, number: int) -> torch.Tensor:
        if number == 0:
            batch = self.self_attn.batch()
            self.step = self.planner(batch, _positions(batch, len(token_ids))) if batch else None
            self.selection = None
        joined = torch.cat([self.enorm(self.embed_tokens(token_ids)), self.hnorm(previous)], dim=-1)
        x, residual = self.input_layernorm(all_reduce(self.eh_proj(joined[:, self.columns])), None)
        attended, self.selection = self.self_attn(x, self.step, self.selection, cache=number)
        x, residual = self.post_attention_layernorm(all_reduce(attended), residual)
        return self.norm(all_reduce(self.mlp(x)), residual)[0]


def _positions(batch: PagedBatch, tokens: int) -> torch.Tensor:
    """Each row's position as the attention op sees it.

    After a rejection vLLM leaves stale positions in the unused rows, and a selection made from those would point
    past the end of the request.
    """
    rows = torch.arange(tokens, dtype=torch.int32, device=batch.query_ends.device)
    request = torch.searchsorted(batch.query_ends, rows, right=True).clamp(max=len(batch.query_ends) - 1)
    return (rows + (batch.key_lengths - batch.query_ends)[request]).clamp(min=0)
