"""The routed experts that live on this rank, in two ways.

Both take the rows of every token in the engine, and each token's chosen `experts` with their `weights`. The weight of
an expert that lives elsewhere is 0. Both return the weighted sum of their own experts' outputs.
"""

import torch
import torch_npu
from torch import nn

from longcat_ascend.model.layers import Mlp, swiglu
from longcat_ascend.model.linear import INT8, Int8GroupedSwiglu, Quantized, Rows, format_of, moved
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.spec.limits import EXPERT_TOKENS_AT_ONCE

_PLAIN_SWIGLU = {"alpha": 1.0, "limit": 3e38, "bias": 0.0, "interleaved": False}  # a limit that clips nothing


class GroupedExperts(nn.Module):
    """Sorts the rows by expert, so that each projection is one matmul."""

    def __init__(self, context: LoadContext, at: str, numbers: range) -> None:
        super().__init__()
        config, self.kernels = context.config, context.kernels
        self.numbers, self.choices = numbers, config.n_routed_experts + config.zero_expert_num
        gate_up = [f"{at}.{number}.{name}_proj" for number in numbers for name in ("gate", "up")]
        down = [f"{at}.{number}.down_proj" for number in numbers]
        self.is_fused = self.kernels.grouped_swiglu and format_of(context, gate_up[0], down[0]) is INT8
        first = Int8GroupedSwiglu if self.is_fused else format_of(context, gate_up[0]).grouped_linear
        self.gate_up_proj = first(context, gate_up, len(numbers))
        self.down_proj = format_of(context, down[0]).grouped_linear(context, down, len(numbers))

    def forward(self, x: Rows, weights: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        if len(experts) <= EXPERT_TOKENS_AT_ONCE:
            return self._at_once(x, weights, experts)
        starts = range(0, len(experts), EXPERT_TOKENS_AT_ONCE)
        runs = [slice(start, start + EXPERT_TOKENS_AT_ONCE) for start in starts]
        return torch.cat([self._at_once(_part(x, run), weights[run], experts[run]) for run in runs])

    def _at_once(self, x: Rows, weights: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        rows, row_of_choice, counts = self._sorted(x, experts)
        rows = self.gate_up_proj(rows, counts)  # one name for all stages, so that each frees the one before
        if not self.is_fused:
            rows = self._swiglu(rows, counts)
        rows = self.down_proj(rows, counts)
        # A choice that is not ours has row -1 and weight 0. The op reads no row whose weight is 0.
        return torch_npu.npu_moe_token_unpermute(rows, row_of_choice.abs(), probs=weights)

    def _sorted(self, x: Rows, experts: torch.Tensor) -> tuple[Rows, torch.Tensor, torch.Tensor]:
        """There is room for every choice's row, but only those for our experts are written."""
        values, scales = x if isinstance(x, Quantized) else (x, None)
        rows, row_of_choice, counts, row_scales = torch_npu.npu_moe_init_routing_v2(
            values,
            experts,
            scale=scales,
            active_num=experts.numel(),
            expert_num=self.choices,
            expert_tokens_num_type=1,
            expert_tokens_num_flag=True,
            active_expert_range=[self.numbers.start, self.numbers.stop],
            quant_mode=-1,
        )
        return rows if scales is None else Quantized(rows, row_scales), row_of_choice, counts

    def _swiglu(self, gate_up: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        if self.kernels.grouped_swiglu:
            return torch_npu.npu_clipped_swiglu(gate_up, group_index=counts, **_PLAIN_SWIGLU)
        return swiglu(gate_up, self.kernels.fused_swiglu)


class PlainExperts(nn.Module):
    """The fallback: every expert computes every token. That is slow, but takes no op beyond the dense MLP's."""

    def __init__(self, context: LoadContext, at: str, numbers: range) -> None:
        super().__init__()
        self.mlps = nn.ModuleList(Mlp(context, f"{at}.{number}", is_whole=True) for number in numbers)
        self.numbers = torch.arange(numbers.start, numbers.stop, dtype=torch.int32, device=context.device)
        self.width = context.config.hidden_size

    def forward(self, x: Rows, weights: torch.Tensor, experts: torch.Tensor) -> torch.Tensor:
        by_expert = ((experts == self.numbers[:, None, None]) * weights.float()).sum(-1, keepdim=True)
        total = by_expert.new_zeros(len(experts), self.width)
        for mlp, weight in zip(self.mlps, by_expert, strict=True):
            total.addcmul_(mlp(x).float(), weight)
        return total.to(weights.dtype)


def _part(x: Rows, run: slice) -> Rows:
    return moved(lambda rows: rows[run], x)
