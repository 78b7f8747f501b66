"""Emulated ops that behave otherwise than we assume, each in a way that some document allows."""

import contextlib
import os
from unittest.mock import patch

import torch

from longcat_ascend.emulator.ops.kernels import KERNELS

BAD_OPS = {}


def bad(op):
    def register(function):
        BAD_OPS[function.__name__] = op, function

    return register


@contextlib.contextmanager
def misbehaving(name, on_card=None):
    op, function = BAD_OPS[name]
    sound = KERNELS[op]

    def kernel(*arguments, **named):
        is_spared = arguments[0][0].is_meta or on_card not in (None, torch.npu.current_device())
        return sound(*arguments, **named) if is_spared else function(sound, *arguments, **named)

    with patch.dict(KERNELS, {op: kernel}):
        yield


@bad("npu::npu_lightning_indexer")
def small_pages_read_as_large(sound, query, key, weights, **named):
    if key.shape[1] != 128:
        named["block_table"] = named["block_table"] // 8
    return sound(query, key, weights, **named)


@bad("npu::npu_lightning_indexer")
def float32_gates_refused(sound, query, key, weights, **named):
    if weights.dtype == torch.float32:
        raise RuntimeError("weights must have the query's dtype")
    return sound(query, key, weights, **named)


@bad("npu::npu_lightning_indexer")
def long_queries_lose_the_mask(sound, query, key, weights, **named):
    if named["actual_seq_lengths_query"][0] > named["actual_seq_lengths_key"][0]:
        named["sparse_mode"] = 0
    return sound(query, key, weights, **named)


@bad("npu::npu_mla_prolog_v3")
def prolog_scales_the_latent(sound, *arguments, **named):
    return sound(*arguments, **named | {"kc_scale": 1.1})


@bad("npu::npu_mla_prolog_v3")
def prolog_writes_padding(sound, *arguments, **named):
    return sound(*arguments, **named | {"cache_index": named["cache_index"].clamp(min=0)})


@bad("_C_ascend::npu_scatter_nd_update_sk")
def scatter_wraps_padding(sound, target, indices, rows):
    return sound(target, indices % len(target), rows)


@bad("npu::npu_moe_gating_top_k")
def gating_renormalises(sound, *arguments, **named):
    return sound(*arguments, **named | {"renorm": 1})


@bad("npu::npu_grouped_matmul")
def empty_groups_refused(sound, *arguments, **named):
    if not named["group_list"].any():
        raise RuntimeError("the groups must hold a row")
    return sound(*arguments, **named)


@bad("npu::npu_quant_lightning_indexer")
def key_scales_ignored(sound, query, key, weights, query_scales, key_scales, *arguments, **named):
    return sound(query, key, weights, query_scales, torch.ones_like(key_scales), *arguments, **named)


@bad("npu::npu_kv_quant_sparse_flash_attention")
def int8_attention_is_576_wide(sound, *arguments, **named):
    return torch.nn.functional.pad(sound(*arguments, **named), (0, 64))


@bad("npu::npu_swiglu")
def swiglu_halves_swapped(sound, x, *arguments, **named):
    return sound(x.roll(x.shape[-1] // 2, -1), *arguments, **named)


class OnSecondCard:
    """As a worker extension: importing this plants the op named in BAD_OP."""

    def chosen_prolog(self):
        return self.model_runner.model.kernels.prolog


if planted := os.environ.get("BAD_OP"):
    _kept_open = misbehaving(planted, on_card=1)
    _kept_open.__enter__()
