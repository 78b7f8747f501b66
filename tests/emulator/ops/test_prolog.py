import functools

import pytest
import torch

from tests.emulator.ops.calls import (
    bf16,
    close,
    cos_sin,
    halves,
    limits,
    nz,
    randn,
    refuses,
    restores,
    rms,
    rotated,
    run,
    strided,
)

NAME = "npu_mla_prolog_v3"
ANGLES = torch.linspace(-3, 3, 96).view(3, 32)


def quantized(x, dim):
    scale = x.abs().amax(dim, keepdim=True) / 127
    return (x / scale).round().to(torch.int8), scale


@functools.cache
def inputs(weight_mode, dtype):
    call = {
        "token_x": randn(3, 1024),
        "weight_dq": randn(1024, 1536) / 32,
        "weight_uq_qr": randn(1536, 2 * 192) / 40,
        "weight_uk": randn(2, 128, 512) / 12,
        "weight_dkv_kr": randn(1024, 576) / 32,
        "rmsnorm_gamma_cq": randn(1536),
        "rmsnorm_gamma_ckv": randn(512),
    }
    call["rope_cos"], call["rope_sin"] = cos_sin(ANGLES)
    call = {name: tensor.to(dtype) for name, tensor in call.items()}
    for name in ([], ["uq_qr"], ["uq_qr", "dq", "dkv_kr"])[weight_mode]:
        call[f"weight_{name}"], call[f"dequant_scale_w_{name}"] = quantized(call[f"weight_{name}"].float(), 0)
    if weight_mode == 2:
        call["token_x"], call["dequant_scale_x"] = quantized(call["token_x"].float(), 1)
    return call | {name: nz(call[name]) for name in ("weight_dq", "weight_uq_qr", "weight_dkv_kr")}


def arguments(weight_mode=0, packed=False, dtype=torch.float32):
    call = inputs(weight_mode, dtype) | {"weight_quant_mode": weight_mode, "cache_index": torch.tensor([17, -1, 2])}
    call |= {"qc_qr_scale": 1.5, "kc_scale": 2.5, "rmsnorm_epsilon_cq": 0.1, "rmsnorm_epsilon_ckv": 0.2}
    if packed:
        call |= {"kv_cache": torch.zeros(2, 16, 1, 656, dtype=torch.int8), "kr_cache": torch.empty(0, dtype=bf16)}
        call |= {"kv_cache_quant_mode": 3, "ckvkr_repo_mode": 1, "quant_scale_repo_mode": 1}
        return call | {"k_nope_clip_alpha": torch.ones(1)}
    return call | {"kv_cache": torch.zeros(2, 16, 1, 512).to(dtype), "kr_cache": torch.zeros(2, 16, 1, 64).to(dtype)}


def weight(call, name):
    return call[f"weight_{name}"].double() * call.get(f"dequant_scale_w_{name}", 1)


def hidden(call):
    return call["token_x"].double() * call.get("dequant_scale_x", 1)


@pytest.mark.parametrize("weight_mode", [0, 1, 2])
def test_queries(weight_mode):
    call = arguments(weight_mode)
    query, query_rope, _, norm, norm_scale = run(NAME, **call, query_norm_flag=True)
    latent = 1.5 * rms(hidden(call) @ weight(call, "dq"), call["rmsnorm_gamma_cq"], 0.1)
    if weight_mode:
        restores(norm, norm_scale[:, 0], latent)
        latent = norm.double() * norm_scale
    else:
        close(norm, latent)
    heads = (latent @ weight(call, "uq_qr")).view(3, 2, 192)
    close(query, torch.einsum("tnd,ndr->tnr", heads[..., :128], call["weight_uk"].double()))
    close(query_rope, halves(rotated(heads[..., 128:], ANGLES[:, None])))


@pytest.mark.parametrize(("weight_mode", "packed"), [(0, False), (1, False), (2, False), (1, True), (2, True)])
def test_keys_go_to_their_slots_and_padding_nowhere(weight_mode, packed):
    call = arguments(weight_mode, packed)
    assert [output.numel() for output in run(NAME, **call)[2:]] == [0, 0, 0]
    keys = (hidden(call) @ weight(call, "dkv_kr"))[[0, 2]]
    latent = 2.5 * rms(keys[:, :512], call["rmsnorm_gamma_ckv"], 0.2)
    rope = halves(rotated(keys[:, 512:], ANGLES[[0, 2]]))
    cache = call["kv_cache"].flatten(0, 2)
    assert cache.any(1).nonzero().flatten().tolist() == [2, 17]
    rows = cache[[17, 2]]
    if packed:
        restores(rows[:, :512].view(2, 4, 128), rows[:, 640:].view(torch.float32), latent.view(2, 4, 128))
        close(rows[:, 512:640].view(bf16), rope, 2**-8)
    else:
        close(rows, latent)
        close(call["kr_cache"].flatten(0, 2)[[17, 2]], rope)


@limits(
    ({"weight_uk": torch.Tensor.half}, "weight_uk must be ("),
    ({"weight_uk": nz}, "weight_uk must be in format ND"),
    ({"weight_uk": lambda w: w[[0, 1, 1]]}, "weight_uk must have shape"),
    ({"weight_dq": torch.clone}, "weight_dq must be in format FRACTAL_NZ"),
    ({"weight_uq_qr": torch.clone}, "weight_uq_qr must be in format FRACTAL_NZ"),
    ({"weight_dkv_kr": torch.clone}, "weight_dkv_kr must be in format FRACTAL_NZ"),
    ({"weight_dq": lambda w: nz(w[:, :1024])}, "weight_dq must have shape"),
    ({"token_x": lambda x: x[:, :512]}, "token_x must have shape"),
    ({"token_x": strided}, "token_x must be contiguous"),
    ({"rmsnorm_gamma_cq": torch.Tensor.float}, "rmsnorm_gamma_cq must be"),
    ({"rope_sin": lambda sin: sin[:, :32]}, "rope_sin must have shape"),
    ({"kr_cache": strided}, "kr_cache must be contiguous"),
    ({"cache_index": torch.Tensor.int}, "cache_index must be"),
    ({"cache_index": lambda index: index + 20}, "must lie in [-1, 31]"),
    ({"cache_mode": "PA_NZ"}, "not emulated"),
    ({"weight_quant_mode": 3}, "weight_quant_mode must be"),
    ({"kv_cache_quant_mode": 3}, "kv_cache_quant_mode must be"),
    ({"dequant_scale_x": torch.ones(3, 1)}, "dequant_scale_x must be None"),
)
def test_limits(changes, message):
    refuses(NAME, arguments(dtype=bf16), changes, message)


@limits(
    ({"token_x": torch.Tensor.bfloat16}, "token_x must be torch.int8"),
    ({"dequant_scale_x": torch.flatten}, "dequant_scale_x must have shape"),
    ({"dequant_scale_w_dq": None}, "dequant_scale_w_dq is required"),
    ({"dequant_scale_w_uq_qr": torch.Tensor.bfloat16}, "dequant_scale_w_uq_qr must be"),
    ({"kv_cache_quant_mode": 1}, "not emulated"),
    ({"kv_cache_quant_mode": 2}, "kv_cache_quant_mode must be"),
    ({"ckvkr_repo_mode": 0}, "ckvkr_repo_mode must be"),
    ({"k_nope_clip_alpha": None}, "k_nope_clip_alpha is required"),
    ({"kr_cache": torch.ones(1, dtype=bf16)}, "kr_cache must be empty"),
    ({"kv_cache": lambda cache: cache[..., :512]}, "kv_cache must have shape"),
)
def test_int8_limits(changes, message):
    refuses(NAME, arguments(2, packed=True, dtype=bf16), changes, message)
