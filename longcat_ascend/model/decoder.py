"""The main model, top to bottom."""

from typing import cast

import torch
from torch import nn

from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.attention.step import Step, StepPlanner
from longcat_ascend.model.layers import AddNorm, Mlp
from longcat_ascend.model.linear import FLOAT, format_of, moved
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.moe import Moe
from longcat_ascend.model.ngram.embedding import NgramEmbedding, WordEmbedding
from longcat_ascend.model.overlap import Overlap
from longcat_ascend.model.parallel import TokenLayout
from longcat_ascend.model.streams import on_side_stream


class Layer(nn.Module):
    """Two attentions and two MLPs. The MoE branches off after the first attention and rejoins at the very end."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        halves = (0, 1)
        self.input_layernorm = nn.ModuleList(AddNorm(context, f"{at}.input_layernorm.{h}") for h in halves)
        self.self_attn = nn.ModuleList(Attention(context, f"{at}.self_attn.{h}", has_indexer=h == 0) for h in halves)
        self.mlps = nn.ModuleList(Mlp(context, f"{at}.mlps.{h}") for h in halves)
        self.mlp = Moe(context, f"{at}.mlp")
        readers = FLOAT, format_of(context, f"{at}.mlps.1.gate_proj")  # the router reads floats
        self.post_attention_layernorm = nn.ModuleList(
            AddNorm(context, f"{at}.post_attention_layernorm.{h}", readers[h]) for h in halves
        )
        self.shared_format = format_of(context, f"{at}.mlps.0.gate_proj", f"{at}.mlp.experts.0.gate_proj")
        self.overlap = Overlap(context, self.mlp, self.mlps, cast(Attention, self.self_attn[1]))

    def forward(
        self, update: torch.Tensor, residual: torch.Tensor | None, step: Step, tokens: TokenLayout
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden state travels as `residual + update`, so that each add is fused into the next norm."""
        x, residual = self.input_layernorm[0](update, residual)
        attended, selection = self.self_attn[0](x, step)
        x, residual = self.post_attention_layernorm[0](attended, residual)

        gathered = moved(tokens.gather, self.shared_format.prepare(x) if tokens.is_large else x)
        dispatched = self.mlp.dispatch(x, gathered, tokens)
        with on_side_stream(lambda: self.mlp(dispatched), self.overlap.share(tokens)) as shortcut:
            x, residual = self.input_layernorm[1](tokens.reduce(self.mlps[0](gathered)), residual)
            attended, _ = self.self_attn[1](x, step, selection)
            x, residual = self.post_attention_layernorm[1](attended, residual)
            dense = self.mlps[1](moved(tokens.gather, x))
        return tokens.reduce(dense + tokens.dp_reduce(shortcut)), residual  # one reduction serves both


class Decoder(nn.Module):
    def __init__(self, context: LoadContext) -> None:
        super().__init__()
        config = context.config
        self.layers = nn.ModuleList(Layer(context, f"model.layers.{number}") for number in range(config.num_layers))
        self.norm = AddNorm(context, "model.norm")
        self.embed_tokens = WordEmbedding(context)
        self.embedding = NgramEmbedding(context)
        self.planner = StepPlanner(context)
        self.shard, self.may_split = context.tp_shard, context.kernels.split_tokens

    def forward(self, token_ids: torch.Tensor, positions: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        tokens = TokenLayout.of_step(len(token_ids), self.shard, self.may_split).in_engine()
        batch = cast(Attention, self.get_submodule("layers.0.self_attn.0")).batch()
        step = self.planner(batch, positions, tokens)
        held_ids = tokens.own(token_ids)
        update, residual = self.embedding(held_ids, self.embed_tokens(held_ids), windows, tokens), None
        for layer in self.layers:
            update, residual = layer(update, residual, step, tokens)
        return tokens.gather(self.norm(update, residual)[0])[: tokens.count]
