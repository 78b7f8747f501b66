"""The shortcut MoE: a router, real experts, and zero-computation (identity) experts, which return their input."""

from typing import NamedTuple

import torch
import torch_npu
from torch import nn

from longcat_ascend.model.experts import GroupedExperts, PlainExperts
from longcat_ascend.model.linear import Rows, as_operand, format_of, moved
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import TokenLayout


class Router(nn.Module):
    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        self.topk, self.factor = context.config.moe_topk, context.config.routed_scaling_factor
        self.classifier = as_operand(context.read(f"{at}.classifier.weight", dtype=torch.float32))
        self.bias = context.read(f"{at}.e_score_correction_bias", dtype=torch.float32)
        self.is_fused = context.kernels.fused_router

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's weights (float32) and experts (int32), both [T, moe_topk]."""
        logits = x.float() @ self.classifier
        if self.is_fused:
            return torch_npu.npu_moe_gating_top_k(
                logits, self.topk, bias=self.bias, norm_type=0, routed_scaling_factor=self.factor
            )[:2]
        probabilities = logits.softmax(-1)
        experts = (probabilities + self.bias).topk(self.topk).indices
        return probabilities.gather(1, experts) * self.factor, experts.int()


class Dispatched(NamedTuple):
    """The MoE's input, once it has crossed the ranks."""

    tokens: TokenLayout
    held: torch.Tensor
    rows: Rows  # of the whole engine
    choice: tuple[torch.Tensor, torch.Tensor] | None  # their weights and experts, if they are routed already


class Moe(nn.Module):
    """Each rank of the engine holds some whole experts. Slices of all would leave most of a matmul's groups empty."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        config, real = context.config, context.config.n_routed_experts
        own = context.engine_shard.of(real)
        self.router = Router(context, f"{at}.router")
        experts = GroupedExperts if context.kernels.grouped_experts else PlainExperts
        self.experts = experts(context, f"{at}.experts", range(real)[own])
        self.format = format_of(context, f"{at}.experts.0.gate_proj")
        # For each choice: is it one of this rank's experts, and is it an identity expert?
        kinds = torch.zeros(2, real + config.zero_expert_num, dtype=context.dtype, device="cpu")
        kinds[0, own] = kinds[1, real:] = 1
        self.kinds = kinds.to(context.device)
        # `quantize` may have rescaled the input's lanes, which the identity experts then undo.
        scale = f"{at}.identity_scale"
        self.identity_scale = context.read(scale) if scale in context.checkpoint.stored else None
        self.adds_identity = context.tp_shard.is_last  # where all ranks hold the same tokens

    def dispatch(self, held: torch.Tensor, gathered: Rows, tokens: TokenLayout) -> Dispatched:
        """Every collective that the MoE needs first. In a large step, each rank routes only the rows that it holds."""
        if not tokens.is_large:
            return Dispatched(tokens, held, moved(tokens.dp_gather, gathered), None)
        weights, experts = map(tokens.gather, self.router(held))
        choice = tokens.dp_gather(weights), tokens.dp_gather(experts)
        return Dispatched(tokens, held, moved(tokens.dp_gather, self.format.prepare(gathered)), choice)

    def forward(self, given: Dispatched) -> torch.Tensor:
        """This rank's partial sum, for the rows of the whole engine."""
        weights, experts = given.choice or self.router(given.rows)
        if given.tokens.is_padding is not None:
            # Padded rows are all alike, and would crowd a few experts. The last one, an identity expert, is no work.
            experts.masked_fill_(given.tokens.is_padding, self.kinds.shape[1] - 1)
        kinds = self.kinds.index_select(1, experts.flatten()).view(2, *experts.shape)
        here, identity = kinds * weights.to(kinds.dtype)
        partial = self.experts(self.format.prepare(given.rows), here, experts)
        if self.adds_identity or given.tokens.is_split:
            held = given.tokens.held_in_engine
            x = given.held if self.identity_scale is None else given.held * self.identity_scale
            partial[held].addcmul_(x, identity[held].sum(1, keepdim=True))
        return partial
