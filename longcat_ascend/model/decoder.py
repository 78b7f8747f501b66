"""The main model, top to bottom."""

from typing import cast

import torch
from torch import nn

from longcat_ascend.model.attention import Attention
from longcat_ascend.model.embedding import NgramEmbedding, WordEmbedding
from longcat_ascend.model.layers import AddNorm, Mlp
from longcat_ascend.model.moe import Moe
from longcat_ascend.model.parallel import gather_tokens, own_tokens, sum_over_cards
from longcat_ascend.model.source import Source
from longcat_ascend.model.step import Step, StepPlanner
from longcat_ascend.model.streams import Beside


class Layer(nn.Module):
    """Two attentions and two MLPs. The MoE branches off after the first attention and rejoins at the very end."""

    def __init__(self, source: Source, at: str) -> None:
        super().__init__()
        halves = (0, 1)
        self.input_layernorm = nn.ModuleList(AddNorm(source, f"{at}.input_layernorm.{h}") for h in halves)
        self.self_attn = nn.ModuleList(Attention(source, f"{at}.self_attn.{h}", has_indexer=h == 0) for h in halves)
        self.post_attention_layernorm = nn.ModuleList(
            AddNorm(source, f"{at}.post_attention_layernorm.{h}") for h in halves
        )
        self.mlps = nn.ModuleList(Mlp(source, f"{at}.mlps.{h}") for h in halves)
        self.mlp = Moe(source, f"{at}.mlp")
        self.overlap = source.paths.second_stream

    def forward(
        self, update: torch.Tensor, residual: torch.Tensor | None, step: Step | None
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The hidden state travels as `residual + update`, so that each add is fused into the next norm."""
        x, residual = self.input_layernorm[0](update, residual)
        attended, selection = self.self_attn[0](x, step)
        x, residual = self.post_attention_layernorm[0](sum_over_cards(attended), residual)

        everyone = gather_tokens(x)
        shortcut = Beside(lambda: self.mlp(everyone), self.overlap)

        x, residual = self.input_layernorm[1](sum_over_cards(self.mlps[0](x)), residual)
        attended, _ = self.self_attn[1](x, step, selection)
        x, residual = self.post_attention_layernorm[1](sum_over_cards(attended), residual)
        # One reduction serves the MoE and the second MLP.
        return sum_over_cards(self.mlps[1](x, lambda: own_tokens(shortcut.result(), len(x)))), residual


class Decoder(nn.Module):
    def __init__(self, source: Source) -> None:
        super().__init__()
        config = source.config
        self.layers = nn.ModuleList(Layer(source, f"model.layers.{number}") for number in range(config.num_layers))
        self.norm = AddNorm(source, "model.norm")
        self.embed_tokens = WordEmbedding(source)
        self.embedding = NgramEmbedding(source)
        self.planner = StepPlanner(source)
        self.overlap = source.paths.second_stream

    def forward(self, token_ids: torch.Tensor, positions: torch.Tensor, windows: torch.Tensor) -> torch.Tensor:
        batch = cast(Attention, self.get_submodule("layers.0.self_attn.0")).batch()
        planning = Beside(lambda: self.planner(batch, positions) if batch else None, self.overlap)
        update, residual = self.embedding(self.embed_tokens(token_ids), windows), None
        step = planning.result()
        for layer in self.layers:
            update, residual = layer(update, residual, step)
        return self.norm(update, residual)[0]
