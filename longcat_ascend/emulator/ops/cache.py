"""Writes to paged caches, and the row format of the int8 KV cache."""

import torch
from torch import Tensor

from .contract import (
    FLOATS,
    LATENT,
    PAGE_SIZES,
    ROPE,
    Written,
    expect,
    forbidden,
    mode,
    op,
    poison,
    require,
    unemulated,
    within,
)
from .norm import rms_norm
from .quantization import quantize
from .rope import interleave_rope

TILE = 128
_PACKED_BYTES = [LATENT, 2 * ROPE, 4 * LATENT // TILE]  # int8 codes, 16-bit rope, a float32 scale for each tile
PACKED_ROW = sum(_PACKED_BYTES)


def _packed_rope_dtype(dtype: torch.dtype) -> torch.dtype:
    """The row has no room for float32, so a float32 run stores what a bfloat16 run would."""
    return torch.bfloat16 if dtype == torch.float32 else dtype


def pack_rows(latent: Tensor, rope: Tensor, dtype: torch.dtype) -> Tensor:
    codes, scales = quantize(latent.unflatten(1, (-1, TILE)))
    return torch.cat(
        [codes.flatten(1), rope.to(_packed_rope_dtype(dtype)).view(torch.int8), scales.view(torch.int8)], 1
    )


def unpack_rows(rows: Tensor, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The kernel multiplies in the query's dtype, so the vendor's golden function rounds each restored value to it."""
    codes, rope, scales = rows.split(_PACKED_BYTES, 1)
    latent = codes.unflatten(1, (-1, TILE)) * scales.view(torch.float32)[..., None]
    return latent.flatten(1).to(dtype).float(), rope.view(_packed_rope_dtype(dtype)).float()


def write_slots(cache: Tensor, slots: Tensor, rows: Tensor) -> None:
    """Padding carries slot -1. The pages forbid that, but the kernels skip it and vllm-ascend relies on them."""
    page_size = cache.shape[1]
    within("the cache slots", slots, -1, len(cache) * page_size - 1)
    live = slots >= 0
    slots = slots[live]
    cache[slots // page_size, slots % page_size, 0] = rows[live].to(cache.dtype)


@op("torch_npu-npu_kv_rmsnorm_rope_cache.md")
def npu_kv_rmsnorm_rope_cache(
    kv: Tensor,
    gamma: Tensor,
    cos: Tensor,
    sin: Tensor,
    index: Tensor,
    k_cache: Tensor,
    ckv_cache: Tensor,
    *,
    k_rope_scale: Tensor | None = None,
    c_kv_scale: Tensor | None = None,
    k_rope_offset: Tensor | None = None,
    c_kv_offset: Tensor | None = None,
    v: Tensor | None = None,
    epsilon: float = 1e-5,
    cache_mode: str = "Norm",
    is_output_kv: bool = False,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Writes both caches, although the published schema does not say so."""
    mode("cache_mode", cache_mode, ("PA", "PA_BNSD"), ("Norm", "PA_NZ", "PA_BLK_BNSD", "PA_BLK_NZ"))
    unemulated(k_rope_scale=k_rope_scale, c_kv_scale=c_kv_scale, v=v)
    forbidden(k_rope_offset=k_rope_offset, c_kv_offset=c_kv_offset)
    expect("kv", kv, FLOATS, (None, 1, None, LATENT + ROPE), strided=True)
    require(kv.numel() > 0, "kv must not be empty")
    tokens = kv.shape[:3]
    expect("gamma", gamma, kv.dtype, (LATENT,), strided=True)
    expect("cos", cos, kv.dtype, (*tokens, ROPE), strided=True)
    expect("sin", sin, kv.dtype, cos.shape, strided=True)
    expect("index", index, torch.int64, (tokens.numel(),), strided=True)
    expect("k_cache", k_cache, kv.dtype, (None, PAGE_SIZES, 1, ROPE), strided=True)
    expect("ckv_cache", ckv_cache, kv.dtype, (*k_cache.shape[:3], LATENT), strided=True)
    if not kv.is_meta:
        live = index[index >= 0]
        require(len(live.unique()) == len(live), "index must not name a slot twice")
        latent = rms_norm(kv[..., :LATENT], gamma, epsilon)[0].to(kv.dtype)
        rope = interleave_rope(kv[..., LATENT:], cos, sin).to(kv.dtype)
        write_slots(ckv_cache, index, latent.flatten(0, 2))
        write_slots(k_cache, index, rope.flatten(0, 2))
        if is_output_kv:
            return k_cache, ckv_cache, rope, latent
    return k_cache, ckv_cache, poison(kv, (*tokens, ROPE)), poison(kv, (*tokens, LATENT))


@op("torch_npu-npu_scatter_nd_update_.md")
def npu_scatter_nd_update_(input: Written, indices: Tensor, updates: Tensor) -> Written:
    expect("input", input, (*FLOATS, torch.bool, torch.int64, torch.int8), strided=True)
    _scatter(input, indices, updates)
    return input


@op("vllm-ascend's ascendc/scatter_nd_update_sk", "_C_ascend::npu_scatter_nd_update_sk")
def npu_scatter_nd_update_sk(var: Written, indices: Tensor, update: Tensor) -> None:
    _scatter(var, indices, update)


def _scatter(target: Tensor, indices: Tensor, updates: Tensor) -> None:
    expect("indices", indices, (torch.int32, torch.int64), strided=True)
    require(
        indices.dim() >= 2 and indices.shape[-1] <= target.dim(), "indices must be [..., at most the target's rank]"
    )
    expect("updates", updates, target.dtype, indices.shape[:-1] + target.shape[indices.shape[-1] :], strided=True)
    if target.is_meta:
        return
    live = (indices >= 0).all(-1)  # as in write_slots
    coordinates = indices[live].long().unbind(1)
    for coordinate, size in zip(coordinates, target.shape, strict=False):
        within("indices", coordinate, 0, size - 1)
    target[coordinates] = updates[live]
