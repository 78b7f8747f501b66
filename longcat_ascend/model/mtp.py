"""The MTP head: one dense block, run once for each draft token, with a cache of its own for each."""

import torch
from torch import nn

from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.attention.step import Step, StepPlanner
from longcat_ascend.model.layers import AddNorm, Mlp, Norm
from longcat_ascend.model.linear import linear, moved
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.ngram.embedding import WordEmbedding
from longcat_ascend.model.parallel import TokenLayout

_AT = "model.mtp.layers.0"


class MtpHead(nn.Module):
    embed_tokens: WordEmbedding  # the main model's, which vLLM hands over

    def __init__(self, context: LoadContext, steps: int) -> None:
        super().__init__()
        self.enorm, self.hnorm = Norm(context, f"{_AT}.enorm.m"), Norm(context, f"{_AT}.hnorm.m")
        self.columns = context.tp_shard.of(2 * context.config.hidden_size)
        self.eh_proj = linear(context, f"{_AT}.eh_proj", columns=self.columns)
        self.input_layernorm = AddNorm(context, f"{_AT}.input_layernorm")
        self.self_attn = Attention(context, f"{_AT}.self_attn", has_indexer=True, caches=steps)
        self.mlp = Mlp(context, f"{_AT}.transformer_layer.mlp")
        self.post_attention_layernorm = AddNorm(context, f"{_AT}.post_attention_layernorm", self.mlp.format)
        self.norm = AddNorm(context, "model.mtp.norm")
        self.planner = StepPlanner(context)
        self.shard, self.may_split = context.tp_shard, context.kernels.split_tokens
        # Every step runs over the same rows, so the later ones reuse the first one's plan and selection.
        self.step: Step | None = None
        self.selection: torch.Tensor | None = None

    def forward(self, token_ids: torch.Tensor, previous: torch.Tensor, number: int) -> torch.Tensor:
        tokens = TokenLayout.of_step(len(token_ids), self.shard, self.may_split)
        if number == 0:
            batch = self.self_attn.batch()
            self.step = self.planner(batch, _positions(batch, len(token_ids))) if batch else None
            self.selection = None
        joined = torch.cat([self.enorm(self.embed_tokens(token_ids)), self.hnorm(previous)], dim=-1)
        x, residual = self.input_layernorm(tokens.reduce(self.eh_proj(joined[:, self.columns])), None)
        attended, self.selection = self.self_attn(
            tokens.gather(x)[: tokens.count], self.step, self.selection, cache=number
        )
        x, residual = self.post_attention_layernorm(tokens.reduce(attended), residual)
        x, _ = self.norm(tokens.reduce(self.mlp(moved(tokens.gather, x))), residual)
        return tokens.gather(x)[: tokens.count]


def _positions(batch: PagedBatch, tokens: int) -> torch.Tensor:
    """Each row's position as the attention op sees it.

    After a rejection vLLM leaves stale positions in the unused rows, and a selection made from those would point
    past the end of the request.
    """
    rows = torch.arange(tokens, dtype=torch.int32, device=batch.query_ends.device)
    request = (rows[:, None] >= batch.query_ends).sum(1, dtype=torch.int32).clamp(max=len(batch.query_ends) - 1)
    return (rows + (batch.key_lengths - batch.query_ends)[request]).clamp(min=0)
