"""Repeats each fused op on the CPU, from its definition in the emulator, with the arguments that the device got."""

import inspect
from typing import Any

import torch
import torch_npu
from torch import Tensor

from longcat_ascend.comparison import Measure, Precision
from longcat_ascend.comparison.measure import relative_errors, scale_symptom
from longcat_ascend.emulator.formats import set_format
from longcat_ascend.emulator.ops.cache import PACKED_ROW, unpack_rows
from longcat_ascend.emulator.ops.kernels import KERNELS
from longcat_ascend.patches.torch_dispatch import TorchDispatchMode, op_name, tree_leaves, tree_map_only

# A choice among near ties has no one right answer, so the trials judge those as sets. The rest compute nothing.
_NOT_SHADOWED = ("lightning_indexer", "gating_top_k", "format")
_DEFINITIONS = {name: kernel for name, kernel in KERNELS.items() if not any(word in name for word in _NOT_SHADOWED)}
_WRITTEN = ("kv_cache", "kr_cache", "var")  # and not returned


class Shadow(TorchDispatchMode):
    def __init__(self, block: str, precision: Precision) -> None:
        super().__init__()
        self.block, self.precision = block, precision
        self.measures: list[Measure] = []

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple = (), kwargs: dict[str, Any] | None = None) -> Any:
        kwargs, definition = kwargs or {}, _DEFINITIONS.get(op_name(op))
        if definition is None or torch_npu.npu.is_current_stream_capturing():
            return op(*args, **kwargs)
        given = inspect.signature(definition).bind(*args, **kwargs).arguments
        copies = tree_map_only(Tensor, _on_cpu, given)
        result, expected = op(*args, **kwargs), definition(**copies)
        written = [name for name in _WRITTEN if name in given]
        sides = [result, [given[name] for name in written]], [expected, [copies[name] for name in written]]
        for found, defined in zip(*map(tree_leaves, sides), strict=True):
            if isinstance(defined, Tensor) and defined.numel():
                self._compare(op_name(op).partition("::")[2], found.cpu(), defined)
        return result

    def _compare(self, name: str, found: Tensor, expected: Tensor) -> None:
        noise = torch.tensor([1 / 127 if expected.dtype == torch.int8 else self.precision.least_noise])
        if found.shape != expected.shape:
            if _is_defined(expected).any():
                symptom = f"shape {list(found.shape)}, not {list(expected.shape)}"
                self.measures.append(Measure(self.block, name, torch.tensor([torch.inf]), noise, symptom))
            return
        if expected.dtype == torch.int8 and expected.shape[-1] == PACKED_ROW:
            found, expected = (torch.cat(unpack_rows(x.flatten(0, -2), torch.bfloat16), 1) for x in (found, expected))
        defined = _is_defined(expected)
        if defined.any():
            found, expected = found[defined].float()[None], expected[defined].float()[None]
            errors = relative_errors(found, expected)
            self.measures.append(Measure(self.block, name, errors, noise, scale_symptom(found, expected)))


def _on_cpu(tensor: Tensor) -> Tensor:
    copy = tensor.to("cpu", copy=True)
    set_format(copy, int(torch_npu.get_npu_format(tensor)))
    return copy


def _is_defined(expected: Tensor) -> Tensor:
    """A definition poisons what the op leaves undefined. Rows of zeros are padding, free to differ."""
    is_value = expected.isfinite() if expected.is_floating_point() else expected != torch.iinfo(expected.dtype).max
    return is_value & (expected != 0).any(dim=-1, keepdim=True)
