"""Linear maps, norms and the dense MLP."""

from collections.abc import Callable
from typing import NamedTuple

import torch
import torch_npu
from torch import nn
from vllm_ascend.utils import ACL_FORMAT_FRACTAL_NZ, maybe_trans_nz

from longcat_ascend.model.load_context import ALL, LoadContext


class Quantized(NamedTuple):
    """int8 rows with a float32 scale each."""

    codes: torch.Tensor
    scales: torch.Tensor


def quantize(rows: torch.Tensor | Quantized) -> Quantized:
    return rows if isinstance(rows, Quantized) else Quantized(*torch_npu.npu_dynamic_quant(rows))


def as_operand(weight: torch.Tensor, tiled: bool = False) -> torch.Tensor:
    """A stored [..., out, in] weight as the [..., in, out] operand of a matmul.

    The int8 ops and the prolog need the tiled NZ layout; for the rest, vllm-ascend's weight_nz_mode decides.
    """
    operand = weight.mT.contiguous()
    if tiled or weight.dtype == torch.int8:
        return torch_npu.npu_format_cast(operand, ACL_FORMAT_FRACTAL_NZ)
    return maybe_trans_nz(operand)


class Linear(nn.Module):
    """One matmul for the named modules, their outputs side by side. W8A8 if the checkpoint stores them so."""

    def __init__(
        self, context: LoadContext, *modules: str, rows: slice = ALL, columns: slice = ALL, tiled: bool = False
    ) -> None:
        super().__init__()
        stacked = context.stack([f"{module}.weight" for module in modules], rows, columns)
        self.weight = as_operand(stacked.flatten(0, 1), tiled)
        self.scales = context.scales(modules, rows) if context.checkpoint.weight_format.is_int8(modules[0]) else None
        self.dtype = context.dtype

    def forward(self, x: torch.Tensor | Quantized, plus: torch.Tensor | None = None) -> torch.Tensor:
        if self.scales is None:
            assert isinstance(x, torch.Tensor)
            return x @ self.weight if plus is None else torch.addmm(plus, x, self.weight)
        codes, scales = quantize(x)
        y = torch_npu.npu_quant_matmul(codes, self.weight, self.scales, pertoken_scale=scales, output_dtype=self.dtype)
        return y if plus is None else y + plus


class Norm(nn.Module):
    def __init__(self, context: LoadContext, module: str, scale: float = 1.0, epsilon: float | None = None) -> None:
        super().__init__()
        self.gain = (context.read(f"{module}.weight", dtype=torch.float32) * scale).to(context.dtype)
        self.epsilon = epsilon or context.config.rms_norm_eps

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_rms_norm(x, self.gain, self.epsilon)[0]


class AddNorm(nn.Module):
    """The norm of `residual + update`, and that sum, in one op."""

    def __init__(self, context: LoadContext, module: str) -> None:
        super().__init__()
        self.norm = Norm(context, module)

    def forward(self, update: torch.Tensor, residual: torch.Tensor | None) -> tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            return self.norm(update), update
        normed, _, total = torch_npu.npu_add_rms_norm(update, residual, self.norm.gain, self.norm.epsilon)
        return normed, total


class Mlp(nn.Module):
    """Returns this rank's partial sum."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        inner = context.tp_shard.of(context.config.ffn_hidden_size)
        self.gate_up_proj = Linear(context, f"{at}.gate_proj", f"{at}.up_proj", rows=inner)
        self.down_proj = Linear(context, f"{at}.down_proj", columns=inner)

    def forward(self, x: torch.Tensor, plus: Callable[[], torch.Tensor] | None = None) -> torch.Tensor:
        """The last matmul adds `plus()`, which is asked for as late as possible."""
        inner = torch_npu.npu_swiglu(self.gate_up_proj(x))
        return self.down_proj(inner, plus() if plus else None)
