"""The MTP head: one dense block, run once for each draft token, with a cache of its own for each."""

from dataclasses import replace

import torch
from torch import nn

from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.attention.spread import Selection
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
        # A second stream would cost every draft graph a device stream, of which there are few, and save little.
        on_one_stream = replace(context, kernels=replace(context.kernels, second_stream=False))
        self.self_attn = Attention(on_one_stream, f"{_AT}.self_attn", has_indexer=True, caches=steps)
        self.mlp = Mlp(context, f"{_AT}.transformer_layer.mlp")
        self.post_attention_layernorm = AddNorm(context, f"{_AT}.post_attention_layernorm", self.mlp.format)
        self.norm = AddNorm(context, "model.mtp.norm")
        self.planner = StepPlanner(context)
        self.shard, self.may_split = context.tp_shard, context.kernels.split_tokens
        # Every step runs over the same rows, so the later ones reuse the first one's plan and selection.
        self.step: Step | None = None
        self.selection: Selection | None = None

    def forward(self, token_ids: torch.Tensor, previous: torch.Tensor, number: int) -> torch.Tensor:
        tokens = TokenLayout.of_step(len(token_ids), self.shard, self.may_split)
        if number == 0:
            self.step = self.planner(self.self_attn.batch(), None, tokens)
            self.selection = None
        joined = torch.cat([self.enorm(self.embed_tokens(token_ids)), self.hnorm(previous)], dim=-1)
        x, residual = self.input_layernorm(tokens.reduce(self.eh_proj(joined[:, self.columns])), None)
        attended, self.selection = self.self_attn(x, self.step, self.selection, cache=number)
        x, residual = self.post_attention_layernorm(attended, residual)
        x, _ = self.norm(tokens.reduce(self.mlp(moved(tokens.gather, x))), residual)
        return tokens.gather(x)[: tokens.count]
