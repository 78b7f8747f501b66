"""The main model, top to bottom."""

from typing import cast

import torch
from torch import nn

from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.attention.step import Step, StepPlanner
from longcat_ascend.model.layers import AddNorm, Mlp
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.moe import Moe
from longcat_ascend.model.ngram.embedding import NgramEmbedding, WordEmbedding
from longcat_ascend.model.parallel import all_reduce, gather_tokens, own_tokens
from longcat_ascend.model.streams import SideStream


class Layer(nn.Module):
    """Two attentions and two MLPs. The MoE branches off after the first attention and rejoins at the very end."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        halves = (0, 1)
        self.input_layernorm = nn.ModuleList(AddNorm(context, f"{at}.input_layernorm.{h}") for h in halves)
        self.self_attn = nn.ModuleList(Attention(context, f"{at}.self_attn.{h}", has_indexer=h == 0) for h in halves)
        self.post_attention_layernorm = nn.ModuleList(
            AddNorm(context, f"{at}.post_attention_layernorm.{h}") for h in halves
        )
        self.mlps = nn.ModuleList(Mlp(context, f"{at}.mlps.{h}") for h in halves)
        self.mlp = Moe(context, f"{at}.mlp")
        self.overlap = context.kernels.second_stream

    def forward(
        self, update: torch.Tensor, residual: torch.Tensor | None, step: Step | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden state travels as `residual + update`, so that each add is fused into the next norm."""
        x, residual = self.input_layernorm[0](update, residual)
        attended, selection = self.self_attn[0](x, step)
        x, residual = self.post_attention_layernorm[0](all_reduce(attended), residual)

        everyone = gather_tokens(x)
        shortcut = SideStream(lambda: self.mlp(everyone), self.overlap)

        x, residual = self.input_layernorm[1](all_reduce(self.mlps[0](x)), residual)
        attended, _ = self.self_attn[1](x, step, selection)
        x, residual = self.post_attention_layernorm[1](all_reduce(attended), residual)
        # One reduction serves the MoE and the second MLP.
        return all_reduce(self.mlps[1](x, lambda: own_tokens(shortcut.result(), len(x)))), residual


class Decoder(nn.Module):
    def __init__(self, context: LoadContext) -> None:
        super().__init__()
        config = context.config
        self.layers = nn.ModuleList(Layer(context, f"model.layers.{number}") for number in range(config.num_layers))
        self.norm = AddNorm(context, "model.norm")
        self.embed_tokens = WordEmbedding(context)
        self.embedding = NgramEmbedding(context)
        self.planner = StepPlanner(context)
        self.overlap = context.kernels.second_stream

    def forward(self, token_ids: torch.Tensor, positions: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        batch = cast(Attention, self.get_submodule("layers.0.self_attn.0")).batch()
        planning = SideStream(lambda: self.planner(batch, positions) if batch else None, self.overlap)
        update, residual = self.embedding(self.embed_tokens(token_ids), windows), None
        step = planning.result()
        for layer in self.layers:
            update, residual = layer(update, residual, step)
        return self.norm(update, residual)[0]
