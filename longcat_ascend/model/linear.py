"""Linear maps in each weight format. A checkpoint may mix the formats, module by module."""

from collections.abc import Callable, Sequence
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


Rows = torch.Tensor | Quantized


def quantize(rows: Rows) -> Quantized:
    return rows if isinstance(rows, Quantized) else Quantized(*torch_npu.npu_dynamic_quant(rows))


def moved(move: Callable[[torch.Tensor], torch.Tensor], rows: Rows) -> Rows:
    """`move` gathers or slices rows. Scales travel with their codes."""
    return Quantized(*map(move, rows)) if isinstance(rows, Quantized) else move(rows)


def as_operand(weight: torch.Tensor, tiled: bool = False) -> torch.Tensor:
    """A stored [..., out, in] weight as the [..., in, out] operand of a matmul.

    The int8 ops and the prolog need the tiled NZ layout; for the rest, vllm-ascend's weight_nz_mode decides.
    """
    operand = weight.mT.contiguous()
    if tiled or weight.dtype == torch.int8:
        return torch_npu.npu_format_cast(operand, ACL_FORMAT_FRACTAL_NZ)
    return maybe_trans_nz(operand)


class Linear(nn.Module):
    """One matmul for the named modules, their outputs side by side."""

    scales: torch.Tensor | None = None  # of each output, in int8

    def __init__(self, context: LoadContext, modules: Sequence[str], rows: slice, columns: slice, tiled: bool) -> None:
        super().__init__()
        stacked = context.stack([f"{module}.weight" for module in modules], rows, columns)
        self.weight = as_operand(stacked.flatten(0, 1), tiled)


class FloatLinear(Linear):
    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return x @ self.weight


class Int8Linear(Linear):
    def __init__(self, context: LoadContext, modules: Sequence[str], rows: slice, columns: slice, tiled: bool) -> None:
        super().__init__(context, modules, rows, columns, tiled)
        self.scales, self.dtype = context.scales(modules, rows), context.dtype

    def forward(self, x: Rows) -> torch.Tensor:
        codes, scales = quantize(x)
        return torch_npu.npu_quant_matmul(
            codes, self.weight, self.scales, pertoken_scale=scales, output_dtype=self.dtype
        )


class GroupedLinear(nn.Module):
    """A `Linear` for each of `count` experts, in one op.

    The rows come sorted by expert, `counts[e]` of them for expert e. Any further output rows are undefined.
    """

    def __init__(self, context: LoadContext, modules: Sequence[str], count: int) -> None:
        super().__init__()
        stacked = context.stack([f"{module}.weight" for module in modules])
        self.weight = as_operand(stacked.view(count, -1, stacked.shape[-1]))
        # The op refuses a single count, and takes the same number as a running total.
        self.grouping = {"split_item": 2, "group_type": 0, "group_list_type": int(count > 1)}


class FloatGroupedLinear(GroupedLinear):
    def forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return torch_npu.npu_grouped_matmul([rows], [self.weight], group_list=counts, **self.grouping)[0]


class Int8GroupedLinear(GroupedLinear):
    def __init__(self, context: LoadContext, modules: Sequence[str], count: int) -> None:
        super().__init__(context, modules, count)
        self.scales, self.dtype = self._scales(context, modules).view(count, -1), context.dtype

    def _scales(self, context: LoadContext, modules: Sequence[str]) -> torch.Tensor:
        return context.scales(modules).to(context.dtype)

    def forward(self, rows: Rows, counts: torch.Tensor) -> Rows:
        codes, scales = quantize(rows)
        options = {"scale": [self.scales], "per_token_scale": [scales], "output_dtype": self.dtype}
        return torch_npu.npu_grouped_matmul([codes], [self.weight], group_list=counts, **options, **self.grouping)[0]


class Int8GroupedSwiglu(Int8GroupedLinear):
    """The experts' gate and up projections, their SwiGLU, and its quantisation for an int8 down projection."""

    def _scales(self, context: LoadContext, modules: Sequence[str]) -> torch.Tensor:
        return context.scales(modules)

    def forward(self, rows: Rows, counts: torch.Tensor) -> Rows:
        # Not torch_npu's op of this kind: vllm-ascend's library shadows that one with a build for int4.
        codes, scales = quantize(rows)
        ends = counts.int().cumsum(0, dtype=torch.int32).long()  # in int64, the sum would run on the AI CPU
        codes, scales, _ = torch.ops._C_ascend.grouped_matmul_swiglu_quant_weight_nz(
            x=codes, weight=self.weight, weight_scale=self.scales, x_scale=scales, group_list=ends
        )
        return Quantized(codes, scales)


class Format(NamedTuple):
    """What a weight format builds, and how it wants its input."""

    linear: type[Linear]
    grouped_linear: type[GroupedLinear]
    prepare: Callable[[Rows], Rows]


FLOAT = Format(FloatLinear, FloatGroupedLinear, lambda rows: rows)
INT8 = Format(Int8Linear, Int8GroupedLinear, quantize)


def format_of(context: LoadContext, *modules: str) -> Format:
    """For several modules, the format of an input that suits them all."""
    return INT8 if all(map(context.checkpoint.weight_format.is_int8, modules)) else FLOAT


def linear(context: LoadContext, *modules: str, rows: slice = ALL, columns: slice = ALL, tiled: bool = False) -> Linear:
    return format_of(context, *modules).linear(context, modules, rows, columns, tiled)
