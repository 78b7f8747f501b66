"""Norms and the dense MLP."""

import torch
import torch.nn.functional as F
import torch_npu
from torch import nn

from longcat_ascend.model.linear import FLOAT, INT8, Format, Quantized, Rows, format_of, linear
from longcat_ascend.model.load_context import ALL, LoadContext


def swiglu(gate_up: torch.Tensor, is_fused: bool) -> torch.Tensor:
    if is_fused:
        return torch_npu.npu_swiglu(gate_up)
    gate, up = gate_up.float().chunk(2, dim=-1)
    return (F.silu(gate) * up).to(gate_up.dtype)


class Norm(nn.Module):
    def __init__(self, context: LoadContext, module: str, scale: float = 1.0, epsilon: float | None = None) -> None:
        super().__init__()
        self.gain = (context.read(f"{module}.weight", dtype=torch.float32) * scale).to(context.dtype)
        self.epsilon = epsilon or context.config.rms_norm_eps
        self.is_fused = context.kernels.fused_norm

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if self.is_fused:
            return torch_npu.npu_rms_norm(x, self.gain, self.epsilon)[0]
        x = x.float()
        return (x * (x.square().mean(-1, keepdim=True) + self.epsilon).rsqrt() * self.gain).to(self.gain.dtype)


class AddNorm(nn.Module):
    """The norm of `residual + update`, and that sum. If the norm's `reader` is int8, it may come quantised."""

    def __init__(self, context: LoadContext, module: str, reader: Format = FLOAT) -> None:
        super().__init__()
        self.norm = Norm(context, module)
        self.quantizes = reader is INT8 and context.kernels.fused_quant

    def forward(self, update: torch.Tensor, residual: torch.Tensor | None) -> tuple[Rows, torch.Tensor]:
        norm = self.norm
        if residual is None or not norm.is_fused:
            total = update if residual is None else residual + update
            return norm(total), total
        if self.quantizes:
            codes, _, total, scales, _ = torch_npu.npu_add_rms_norm_dynamic_quant(
                update, residual, norm.gain, epsilon=norm.epsilon, output_mask=[True, False]
            )
            return Quantized(codes, scales), total
        normed, _, total = torch_npu.npu_add_rms_norm(update, residual, norm.gain, norm.epsilon)
        return normed, total


class Mlp(nn.Module):
    """Returns this rank's partial sum, unless it `is_whole`."""

    def __init__(self, context: LoadContext, at: str, is_whole: bool = False) -> None:
        super().__init__()
        inner = ALL if is_whole else context.tp_shard.of(context.config.ffn_hidden_size)
        self.format = format_of(context, f"{at}.gate_proj")
        self.gate_up_proj = linear(context, f"{at}.gate_proj", f"{at}.up_proj", rows=inner)
        self.down_proj = linear(context, f"{at}.down_proj", columns=inner)
        self.is_fused = context.kernels.fused_swiglu

    def forward(self, x: Rows) -> torch.Tensor:
        return self.down_proj(swiglu(self.gate_up_proj(x), self.is_fused))
