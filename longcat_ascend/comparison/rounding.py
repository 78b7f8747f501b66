"""The reference's twin, which rounds where the device does. How far the two part is the noise floor.

The twin still multiplies in float32: many CPUs have no fast bfloat16, and the NPU accumulates in float32 too.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from longcat_ascend.checkpoint.layout import is_int8_in_w8a8
from longcat_ascend.quantize.int8 import quantize_rows
from longcat_ascend.reference.model import Block, Indexer, Model
from longcat_ascend.reference.weights import Weights

_LATENT_TILE = 128  # values of an int8 latent that share a scale


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype = torch.bfloat16
    w8a8: bool = False
    int8_latent_cache: bool = False
    int8_index_cache: bool = False

    def __str__(self) -> str:
        extras = {"W8A8": self.w8a8, "int8 latents": self.int8_latent_cache, "int8 index keys": self.int8_index_cache}
        return ", ".join([str(self.dtype).removeprefix("torch."), *(name for name, is_on in extras.items() if is_on)])

    @property
    def least_noise(self) -> float:
        """One rounding at its worst. In float32 the twin shows nothing, but sums in another order still differ."""
        return max(torch.finfo(self.dtype).eps / 2, 3e-5)

    def round(self, x: Tensor) -> Tensor:
        return x.to(self.dtype).float()


def rounding_twin(weights: Weights, precision: Precision) -> Model:
    twin = Model(weights)
    block: Any
    for block in twin.modules():
        if isinstance(block, Block):
            vars(block).update(linear=partial(_linear, block, precision), rms_norm=partial(_norm, block, precision))
        if isinstance(block, Indexer) and precision.int8_index_cache:  # both its queries and its keys pass here
            vars(block).update(rotate=partial(_rotate_to_int8, block))
    vars(twin).update(lm_head=lambda normed: precision.round(Model.lm_head(twin, normed)))
    return twin


def _through_int8(x: Tensor, width: int | None = None) -> Tensor:
    codes, scales = quantize_rows(x.reshape(-1, width or x.shape[-1]))
    return (codes * scales).view(x.shape)


def _linear(block: Block, precision: Precision, name: str, x: Tensor) -> Tensor:
    full_name = f"{block.path}.{name}.weight"
    x, weight = precision.round(x), block.weights.get(full_name)
    if precision.w8a8 and is_int8_in_w8a8(full_name):
        # From the reference's own weights, so that a badly quantised checkpoint does not pass for noise.
        x, weight = _through_int8(x), weight if block.weights.checkpoint.quantized else _through_int8(weight)
    return precision.round(functional.linear(x, weight))


def _norm(block: Block, precision: Precision, name: str, x: Tensor, eps: float | None = None) -> Tensor:
    normed = precision.round(Block.rms_norm(block, name, precision.round(x), eps))
    is_cached_as_int8 = precision.int8_latent_cache and name == "kv_a_layernorm"
    return _through_int8(normed, _LATENT_TILE) if is_cached_as_int8 else normed


def _rotate_to_int8(block: Block, *arguments: Any, **named: Any) -> Tensor:
    return _through_int8(Block.rotate(block, *arguments, **named))
