"""Moves outliers from activations into weights, as SmoothQuant does, and measures the error that is left.

A token's activations share one int8 scale, so one large lane costs all the others their precision. Dividing that
lane where it is made, and multiplying the columns that read it, leaves the model's function unchanged. Our factors
are powers of two, so this holds to the last bit.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.maths.int8 import through_int8

MTP = "model.mtp.layers.0"
_WORTHWHILE = 0.85  # a scale must cut the error to this share; less may be chance
_TINY = 1e-30


class Site(NamedTuple):
    """An activation that is quantised, and whose lanes can be rescaled."""

    source: str  # the module whose output rows make the lanes: a norm, up_proj or kv_b_proj
    readers: list[str]  # every linear module that takes the lanes as input, int8 or not
    moe: str = ""  # the MoE that takes them too, whose identity experts must undo the scale


def stages(config: LongcatConfig) -> list[str]:
    return [*(f"model.layers.{number}" for number in range(config.num_layers)), MTP]


def sites(config: LongcatConfig, stage: str) -> Iterator[Site]:
    if stage == MTP:
        yield from _attention_sites(f"{MTP}.input_layernorm", f"{MTP}.self_attn", has_indexer=True)
        yield from _mlp_sites(f"{MTP}.post_attention_layernorm", [f"{MTP}.transformer_layer.mlp"])
        return
    for half in (0, 1):
        yield from _attention_sites(f"{stage}.input_layernorm.{half}", f"{stage}.self_attn.{half}", half == 0)
    experts = [f"{stage}.mlp.experts.{number}" for number in range(config.n_routed_experts)]
    shared, *inner = _mlp_sites(f"{stage}.post_attention_layernorm.0", [f"{stage}.mlps.0", *experts])
    yield Site(shared.source, [*shared.readers, f"{stage}.mlp.router.classifier"], moe=f"{stage}.mlp")
    yield from inner
    yield from _mlp_sites(f"{stage}.post_attention_layernorm.1", [f"{stage}.mlps.1"])


def _attention_sites(norm: str, at: str, has_indexer: bool) -> Iterator[Site]:
    def modules(*names: str) -> list[str]:
        return [f"{at}.{name}" for name in names if has_indexer or not name.startswith("indexer.")]

    yield Site(norm, modules("q_a_proj", "kv_a_proj_with_mqa", "indexer.wk", "indexer.weights_proj"))
    yield Site(f"{at}.q_a_layernorm", modules("q_b_proj", "indexer.wq_b"))
    yield Site(f"{at}.kv_b_proj", modules("o_proj"))


def _mlp_sites(norm: str, mlps: list[str]) -> Iterator[Site]:
    yield Site(norm, [f"{mlp}.{name}_proj" for mlp in mlps for name in ("gate", "up")])
    yield from (Site(f"{mlp}.up_proj", [f"{mlp}.down_proj"]) for mlp in mlps)


def row_factors(config: LongcatConfig, site: Site, scale: Tensor) -> Tensor:
    """What each row of the source's weight is multiplied by."""
    if not site.source.endswith("kv_b_proj"):
        return 1 / scale
    values = 1 / scale.view(config.num_attention_heads, -1)
    return torch.nn.functional.pad(values, (config.qk_nope_head_dim, 0), value=1).flatten()  # the keys' rows stay


def choose_scale(x: Tensor, weight: Tensor) -> Tensor:
    """What to divide each lane of `x` [tokens, lanes] by, before `weight` [rows, lanes] reads it. Often all ones."""
    sizes = x.abs() / x.abs().median(dim=1, keepdim=True).values.clamp(min=_TINY)
    typical, peak = _relative(sizes.norm(dim=0)), _relative(sizes.amax(dim=0))
    weight = weight / (weight * typical).norm(dim=1, keepdim=True).clamp(min=_TINY)  # no row outweighs the others
    columns = _relative(weight.norm(dim=0))
    # Never past the point where a lane, or its column, is ordinary: a lane that was quiet here may not always be.
    least, most = (1 / columns).clamp(max=1), peak.clamp(min=1)
    scales = [(lanes / columns).sqrt().clamp(least, most).log2().round().exp2() for lanes in (typical, peak)]
    scales = [torch.ones_like(typical), *(scale for scale in scales if (scale != 1).any())]
    if len(scales) == 1:
        return scales[0]
    errors = torch.tensor([_error_in_all_rows(x, weight, scale) for scale in scales])
    errors[0] *= _WORTHWHILE
    return scales[int(errors.nan_to_num(torch.inf).argmin())]


def _error_in_all_rows(x: Tensor, weight: Tensor, scale: Tensor) -> float:
    """For rows of equal size. Unlike `linear_errors`, it sees a few ruined rows among many."""
    exact = x @ weight.T
    return overall((int8_linear(x, weight, scale) - exact).norm(dim=1) / _percentile(exact).clamp(min=_TINY))


def _relative(sizes: Tensor) -> Tensor:
    return (sizes / sizes.median().clamp(min=_TINY)).nan_to_num(1).clamp(2**-20, 2**20)


def int8_linear(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    """As W8A8 would compute it, after smoothing by `scale`."""
    return through_int8(x / scale) @ through_int8(weight * scale).T


def linear_errors(x: Tensor, weight: Tensor, scale: Tensor) -> Tensor:
    return token_errors(int8_linear(x, weight, scale), x @ weight.T)


def token_errors(found: Tensor, exact: Tensor) -> Tensor:
    """Each token's relative error. It compares 90th percentiles, since a few huge lanes would hide the rest."""
    return _percentile(found - exact) / _percentile(exact).clamp(min=_TINY)


def _percentile(lanes: Tensor) -> Tensor:
    return lanes.abs().kthvalue(math.ceil(0.9 * lanes.shape[1]), dim=1).values


def overall(errors: Tensor) -> float:
    """A mean of fourth powers, so that one ruined token in hundreds shows."""
    return float(errors.double().pow(4).mean().pow(1 / 4))
