"""What `quantize` does to each tensor: which modules become int8, and by what their rows and columns are scaled."""

import hashlib
import math
from collections import Counter
from dataclasses import replace

import torch
from torch import Tensor

from longcat_ascend.checkpoint import layout
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.weight_format import W8A8, WeightFormat, group_of
from longcat_ascend.maths.int8 import quantize_rows
from longcat_ascend.quantize.smoothing import row_factors, sites, stages

ATTENTION_CHOICES = ("auto", "int8", "bfloat16")
# The relative error up to which a group is int8. Weights and activations with no outliers give about 2/3 of it.
TOLERANCES = {"qkv_proj": 0.03, "o_proj": 0.02, "gate_up_proj": 0.025, "down_proj": 0.035}
# Experts in bfloat16 may add this much, or an eighth of all experts' size if that is more. With it, the published
# model still fits one device with 256K of context.
_ROOM_FOR_EXPERTS = 4 << 30


def suffers(group: str, error: float) -> bool:
    return not error <= TOLERANCES[group.rpartition(".")[2]]


def choose_format(config: LongcatConfig, errors: dict[str, float], attention: str) -> WeightFormat:
    """`errors` is empty without calibration. Then nothing is known to suffer, and no attention is known to be safe."""
    shapes, sizes = layout.tensor_shapes(config), Counter[str]()
    for module in filter(W8A8.is_int8, layout.linear_modules(config)):
        sizes[group_of(module)] += math.prod(shapes[f"{module}.weight"])
    room = max(_ROOM_FOR_EXPERTS, sum(size for group, size in sizes.items() if ".experts." in group) // 8)
    floats = set()
    for group in sorted(sizes, key=lambda group: -errors.get(group, 0) / sizes[group]):  # most relief for a byte first
        if ".self_attn" in group:
            is_unsafe = suffers(group, errors.get(group, math.inf))
            is_float = attention == "bfloat16" or (attention == "auto" and is_unsafe)
        else:
            is_float = suffers(group, errors.get(group, 0))
        if is_float and ".experts." in group:
            is_float = sizes[group] <= room
            room -= sizes[group] if is_float else 0
        floats |= {group} if is_float else set()
    return replace(W8A8, float_groups=frozenset(floats))


class Int8Recipe:
    def __init__(self, config: LongcatConfig, weight_format: WeightFormat, scales: dict[str, Tensor]) -> None:
        self.weight_format, self._scales = weight_format, scales
        self._rows: dict[str, Tensor] = {}
        self._columns: dict[str, Tensor] = {}
        self._added: dict[str, dict[str, Tensor]] = {}  # new tensors, by the one that they are stored beside
        for site in (site for stage in stages(config) for site in sites(config, stage) if site.source in scales):
            scale, source = scales[site.source], f"{site.source}.weight"
            self._rows[source] = row_factors(config, site, scale)
            self._columns |= {f"{reader}.weight": scale for reader in site.readers}
            if site.moe:
                self._added[source] = {f"{site.moe}.identity_scale": scale}

    def digest(self) -> str:
        digest = hashlib.sha256(" ".join(sorted(self.weight_format.float_groups)).encode())
        for source, scale in sorted(self._scales.items()):
            digest.update(source.encode() + scale.numpy().tobytes())
        return digest.hexdigest()

    def specs(self, originals: dict[str, layout.TensorSpec]) -> dict[str, layout.TensorSpec]:
        """What these tensors are stored as."""
        added = {new: tensor for name in originals for new, tensor in self._added.get(name, {}).items()}
        specs = layout.with_int8(originals, self.weight_format.is_int8)
        return specs | {name: layout.TensorSpec("F32", tuple(tensor.shape)) for name, tensor in added.items()}

    def convert(self, name: str, piece: Tensor, rows: slice) -> dict[str, Tensor]:
        """What `piece`, which is these rows of a tensor, becomes. A vector comes whole."""
        if name in self._rows:
            piece = piece * self._rows[name][rows].view(-1, *[1] * (piece.dim() - 1)).to(piece.dtype)
        if name in self._columns:
            piece = piece * self._columns[name].to(piece.dtype)
        if not self.weight_format.is_int8(name.removesuffix(".weight")):
            return {name: piece} | self._added.get(name, {})
        weight, scale = quantize_rows(piece)
        return {name: weight, f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}
