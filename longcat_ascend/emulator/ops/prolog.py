"""MLA's prolog: from hidden states to absorbed queries, with the keys written to the cache."""

import torch
from torch import Tensor

from longcat_ascend.emulator.formats import FRACTAL_NZ

from .cache import PACKED_ROW, TILE, pack_rows, write_slots
from .contract import (
    BFLOAT16,
    HEAD_COUNTS,
    LATENT,
    PAGE_SIZES,
    ROPE,
    AlsoWritten,
    Written,
    expect,
    forbidden,
    mode,
    op,
    poison,
    require,
    unemulated,
)
from .matmul import product
from .norm import rms_norm
from .quantization import quantize
from .rope import interleave_rope

_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)


@op("torch_npu-npu_mla_prolog_v3.md")
def npu_mla_prolog_v3(
    token_x: Tensor,
    weight_dq: Tensor,
    weight_uq_qr: Tensor,
    weight_uk: Tensor,
    weight_dkv_kr: Tensor,
    rmsnorm_gamma_cq: Tensor,
    rmsnorm_gamma_ckv: Tensor,
    rope_sin: Tensor,
    rope_cos: Tensor,
    kv_cache: Written,
    kr_cache: AlsoWritten,
    *,
    cache_index: Tensor | None = None,
    dequant_scale_x: Tensor | None = None,
    dequant_scale_w_dq: Tensor | None = None,
    dequant_scale_w_uq_qr: Tensor | None = None,
    dequant_scale_w_dkv_kr: Tensor | None = None,
    quant_scale_ckv: Tensor | None = None,
    quant_scale_ckr: Tensor | None = None,
    smooth_scales_cq: Tensor | None = None,
    actual_seq_len: Tensor | None = None,
    k_nope_clip_alpha: Tensor | None = None,
    rmsnorm_epsilon_cq: float = 1e-5,
    rmsnorm_epsilon_ckv: float = 1e-5,
    cache_mode: str = "PA_BSND",
    query_norm_flag: bool = False,
    weight_quant_mode: int = 0,
    kv_cache_quant_mode: int = 0,
    query_quant_mode: int = 0,
    ckvkr_repo_mode: int = 0,
    quant_scale_repo_mode: int = 0,
    tile_size: int = TILE,
    qc_qr_scale: float = 1.0,
    kc_scale: float = 1.0,
    token_x_dtype: int | None = None,
    weight_dq_dtype: int | None = None,
    weight_uq_qr_dtype: int | None = None,
    weight_dkv_kr_dtype: int | None = None,
    kv_cache_dtype: int | None = None,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
    """Returns query, query_rope, dequant_scale_q_nope, query_norm and dequant_scale_q_norm; an unused one is empty.

    The page's formulas omit qc_qr_scale and kc_scale: they follow op-plugin's test_mla_prolog_v3.py.
    """
    mode("cache_mode", cache_mode, ("PA_BSND",), ("PA_NZ", "PA_BLK_BSND", "PA_BLK_NZ", "BSND", "TND"))
    mode("weight_quant_mode", weight_quant_mode, (0, 1, 2))
    int8_up, int8_down, packed = weight_quant_mode > 0, weight_quant_mode == 2, kv_cache_quant_mode == 3
    static_cache_modes = ((), (2,), (1,))[weight_quant_mode]
    mode("kv_cache_quant_mode", kv_cache_quant_mode, (0, 3) if int8_up else (0,), static_cache_modes)
    mode("query_quant_mode", query_quant_mode, (0,))
    mode("ckvkr_repo_mode", ckvkr_repo_mode, (int(packed),))
    mode("quant_scale_repo_mode", quant_scale_repo_mode, (int(packed),))
    unemulated(smooth_scales_cq=smooth_scales_cq, actual_seq_len=actual_seq_len)
    unemulated(a_batch_axis=token_x.dim() == 3 or None)
    forbidden(quant_scale_ckv=quant_scale_ckv, quant_scale_ckr=quant_scale_ckr, kv_cache_dtype=kv_cache_dtype)
    forbidden(token_x_dtype=token_x_dtype, weight_dq_dtype=weight_dq_dtype)
    forbidden(weight_uq_qr_dtype=weight_uq_qr_dtype, weight_dkv_kr_dtype=weight_dkv_kr_dtype)

    heads, nope, _ = expect("weight_uk", weight_uk, BFLOAT16, (HEAD_COUNTS, (128, 192), LATENT)).shape
    dtype = weight_uk.dtype
    down_dtype, up_dtype = torch.int8 if int8_down else dtype, torch.int8 if int8_up else dtype
    tokens, hidden = expect("token_x", token_x, down_dtype, (None, _HIDDEN_SIZES)).shape
    rank = expect("weight_dq", weight_dq, down_dtype, (hidden, (1536, 2048)), layout=FRACTAL_NZ).shape[1]
    expect("weight_uq_qr", weight_uq_qr, up_dtype, (rank, heads * (nope + ROPE)), layout=FRACTAL_NZ)
    expect("weight_dkv_kr", weight_dkv_kr, down_dtype, (hidden, LATENT + ROPE), layout=FRACTAL_NZ)
    expect("rmsnorm_gamma_cq", rmsnorm_gamma_cq, dtype, (rank,))
    expect("rmsnorm_gamma_ckv", rmsnorm_gamma_ckv, dtype, (LATENT,))
    expect("rope_sin", rope_sin, dtype, (tokens, ROPE))
    expect("rope_cos", rope_cos, dtype, (tokens, ROPE))
    cache_index = expect("cache_index", cache_index, torch.int64, (tokens,))
    _scale("dequant_scale_x", dequant_scale_x, int8_down, (tokens, 1))
    _scale("dequant_scale_w_dq", dequant_scale_w_dq, int8_down, (1, rank))
    _scale("dequant_scale_w_dkv_kr", dequant_scale_w_dkv_kr, int8_down, (1, LATENT + ROPE))
    _scale("dequant_scale_w_uq_qr", dequant_scale_w_uq_qr, int8_up, (1, weight_uq_qr.shape[1]))
    _scale("k_nope_clip_alpha", k_nope_clip_alpha, packed, (1,))
    if packed:
        mode("tile_size", tile_size, (TILE,))
        expect("kv_cache", kv_cache, torch.int8, (None, PAGE_SIZES, 1, PACKED_ROW))
        require(expect("kr_cache", kr_cache, BFLOAT16).numel() == 0, "kr_cache must be empty: kv_cache holds the rope")
    else:
        expect("kv_cache", kv_cache, dtype, (None, PAGE_SIZES, 1, LATENT))
        expect("kr_cache", kr_cache, dtype, (*kv_cache.shape[:3], ROPE))

    outputs = (
        poison(token_x, (tokens, heads, LATENT), dtype),
        poison(token_x, (tokens, heads, ROPE), dtype),
        poison(token_x, [0], torch.float32),
        poison(token_x, (tokens, rank) if query_norm_flag else [0], up_dtype),
        poison(token_x, (tokens, 1) if query_norm_flag and int8_up else [0], torch.float32),
    )
    if token_x.is_meta:
        return outputs
    query, query_rope, _, query_norm, query_norm_scale = outputs

    cq = product(token_x, weight_dq, dequant_scale_x, dequant_scale_w_dq)
    cq, cq_scale = qc_qr_scale * rms_norm(cq, rmsnorm_gamma_cq, rmsnorm_epsilon_cq)[0], None
    if int8_up:
        cq, cq_scale = quantize(cq)
    q = product(cq, weight_uq_qr, cq_scale, dequant_scale_w_uq_qr).unflatten(1, (heads, nope + ROPE))
    query.copy_((q[..., :nope].transpose(0, 1) @ weight_uk.float()).transpose(0, 1))
    query_rope.copy_(interleave_rope(q[..., nope:], rope_cos[:, None], rope_sin[:, None]))
    if query_norm_flag:
        query_norm.copy_(cq)
        if cq_scale is not None:
            query_norm_scale.copy_(cq_scale[:, None])

    kv = product(token_x, weight_dkv_kr, dequant_scale_x, dequant_scale_w_dkv_kr)
    latent = kc_scale * rms_norm(kv[:, :LATENT], rmsnorm_gamma_ckv, rmsnorm_epsilon_ckv)[0]
    rope = interleave_rope(kv[:, LATENT:], rope_cos, rope_sin)
    if k_nope_clip_alpha is not None:
        mode("k_nope_clip_alpha", "ones" if k_nope_clip_alpha == 1 else "clipping", ("ones",), ("clipping",))
        write_slots(kv_cache, cache_index, pack_rows(latent, rope, dtype))
    else:
        write_slots(kv_cache, cache_index, latent)
        write_slots(kr_cache, cache_index, rope)
    return outputs


def _scale(name: str, scale: Tensor | None, needed: bool, shape: tuple[int, ...]) -> None:
    if needed:
        expect(name, scale, torch.float32, shape)
    else:
        forbidden(**{name: scale})
