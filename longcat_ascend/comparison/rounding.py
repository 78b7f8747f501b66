"""The reference's twin, which rounds where the device does. How far the two part is the noise floor.

The twin still multiplies in float32: many CPUs have no fast bfloat16, and the NPU accumulates in float32 too.
"""

from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from longcat_ascend.checkpoint.weight_format import BFLOAT16, WeightFormat
from longcat_ascend.maths.int8 import through_int8
from longcat_ascend.reference.model import Block, Indexer, Model
from longcat_ascend.reference.weights import Weights
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.limits import KV_TILE


@dataclass(frozen=True)
class Precision:
    dtype: torch.dtype = torch.bfloat16
    weight_format: WeightFormat = BFLOAT16
    int8_kv_cache: bool = False
    int8_indexer_cache: bool = False

    @classmethod
    def of(cls, engine: EngineSpec) -> "Precision":
        return cls(getattr(torch, engine.dtype), engine.weight_format, engine.int8_kv_cache, engine.int8_indexer_cache)

    def __str__(self) -> str:
        extras = {
            "W8A8": self.weight_format != BFLOAT16,
            "int8 KV cache": self.int8_kv_cache,
            "int8 indexer cache": self.int8_indexer_cache,
        }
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
        if isinstance(block, Indexer) and precision.int8_indexer_cache:  # both its queries and its keys pass here
            vars(block).update(rotate=partial(_rotate_to_int8, block))
    vars(twin).update(lm_head=lambda normed: precision.round(Model.lm_head(twin, normed)))
    return twin


def _linear(block: Block, precision: Precision, name: str, x: Tensor) -> Tensor:
    module = f"{block.path}.{name}"
    x, weight = precision.round(x), block.weights.get(f"{module}.weight")
    if precision.weight_format.is_int8(module):
        # From the reference's own weights, so that a badly quantised checkpoint does not pass for noise.
        x, weight = (
            through_int8(x),
            weight if block.weights.checkpoint.weight_format.is_int8(module) else through_int8(weight),
        )
    return precision.round(functional.linear(x, weight))


def _norm(block: Block, precision: Precision, name: str, x: Tensor, eps: float | None = None) -> Tensor:
    normed = precision.round(Block.rms_norm(block, name, precision.round(x), eps))
    is_cached_as_int8 = precision.int8_kv_cache and name == "kv_a_layernorm"
    return through_int8(normed, KV_TILE) if is_cached_as_int8 else normed


def _rotate_to_int8(block: Block, *arguments: Any, **named: Any) -> Tensor:
    return through_int8(Block.rotate(block, *arguments, **named))
