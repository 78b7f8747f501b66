"""The shortcut MoE: a router, real experts on grouped matmuls, and identity experts that cost no matmul."""

import torch
import torch_npu
from torch import nn

from longcat_ascend.model.layers import as_operand, quantize
from longcat_ascend.model.load_context import ALL, LoadContext


class Router(nn.Module):
    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        self.topk, self.factor = context.config.moe_topk, context.config.routed_scaling_factor
        self.classifier = as_operand(context.read(f"{at}.classifier.weight", dtype=torch.float32))
        self.bias = context.read(f"{at}.e_score_correction_bias", dtype=torch.float32)

    def forward(self, x: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Each token's weights (float32) and experts (int32), both [T, moe_topk]."""
        weights, experts, _ = torch_npu.npu_moe_gating_top_k(
            x.float() @ self.classifier, self.topk, bias=self.bias, norm_type=0, routed_scaling_factor=self.factor
        )
        return weights, experts


class Experts(nn.Module):
    """The experts on this rank: whole ones under expert parallel, else a slice of each."""

    def __init__(self, context: LoadContext, at: str, numbers: range, inner: slice) -> None:
        super().__init__()
        gate_up = [f"{at}.{number}.{name}_proj" for number in numbers for name in ("gate", "up")]
        down = [f"{at}.{number}.down_proj" for number in numbers]
        stacked = context.stack([f"{module}.weight" for module in gate_up], rows=inner)
        self.gate_up = as_operand(stacked.view(len(numbers), -1, stacked.shape[-1]))
        del stacked
        self.down = as_operand(context.stack([f"{module}.weight" for module in down], columns=inner))
        self.is_int8 = context.checkpoint.weight_format.is_int8(down[0])
        if self.is_int8:
            self.gate_up_scales = context.scales(gate_up, inner).view(len(numbers), -1)
            self.down_scales = context.scales(down).view(len(numbers), -1).to(context.dtype)

    def forward(self, rows: torch.Tensor, ends: torch.Tensor) -> torch.Tensor:
        """Expert e takes the rows before ends[e]. Output rows past the last end are undefined."""
        groups = {"group_list": ends, "split_item": 2, "group_type": 0, "group_list_type": 0}
        if not self.is_int8:
            (gate_up,) = torch_npu.npu_grouped_matmul([rows], [self.gate_up], **groups)
            return torch_npu.npu_grouped_matmul([torch_npu.npu_swiglu(gate_up)], [self.down], **groups)[0]
        codes, scales = quantize(rows)
        codes, scales = torch_npu.npu_grouped_matmul_swiglu_quant_v2(
            codes, [self.gate_up], [self.gate_up_scales], scales, ends, group_list_type=0
        )
        return torch_npu.npu_grouped_matmul(
            [codes], [self.down], scale=[self.down_scales], per_token_scale=[scales], output_dtype=rows.dtype, **groups
        )[0]


class Moe(nn.Module):
    """Returns this rank's partial sum. The first rank alone adds the identity experts' term."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        config, shard = context.config, context.engine_shard
        real, self.choices = config.n_routed_experts, config.n_routed_experts + config.zero_expert_num
        self.is_split = context.engine.enable_expert_parallel and shard.count > 1
        numbers = range(real)[shard.of(real) if self.is_split else ALL]
        inner = ALL if self.is_split else shard.of(config.expert_ffn_hidden_size)
        self.router = Router(context, f"{at}.router")
        self.experts = Experts(context, f"{at}.experts", numbers, inner)
        self.held, self.adds_identity = len(numbers), shard.is_first
        self.zero = torch.zeros(1, dtype=context.dtype, device=context.device)
        self.row_numbers = torch.arange(context.engine.max_tokens * config.moe_topk, device=context.device)[:, None]
        if self.is_split:
            every = torch.arange(self.choices, dtype=torch.int32, device=context.device)
            self.held_first = (every - numbers.start) % self.choices
            self.counts_here = ((self.held_first < self.held) | (every >= real)).float()

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        weights, experts = self.router(x)
        if self.is_split:
            weights, experts = weights * self.counts_here[experts], self.held_first[experts]
        rows, row_of_choice, ends, _ = torch_npu.npu_moe_init_routing_v2(
            x,
            experts,
            expert_num=self.choices,
            active_expert_range=[0, self.choices],
            expert_tokens_num_flag=True,
            expert_tokens_num_type=0,
        )
        # Sorted by expert, the rows of this rank's experts come first. An identity expert's row is its own output.
        computed = self.experts(rows, ends[: self.held])
        is_computed = self.row_numbers[: len(rows)] < ends[self.held - 1 : self.held]
        outputs = torch.where(is_computed, computed, rows if self.adds_identity else self.zero)
        return torch_npu.npu_moe_token_unpermute(outputs, row_of_choice, probs=weights)
