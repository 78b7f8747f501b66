"""Which tensors a checkpoint holds: names, shapes and dtypes, for the float and the W8A8 layout."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from longcat_ascend.checkpoint import weight_format
from longcat_ascend.checkpoint.config import LongcatConfig

Shape = tuple[int, ...]
ITEM_BYTES = {"F32": 4, "BF16": 2, "I8": 1}  # by safetensors' names
W8A8 = "W8A8_DYNAMIC"  # msModelSlim's word for int8 weights per output channel and int8 activations per token
FORMAT_VERSION_KEY = "longcat_ascend_format"
FORMAT_VERSION = "1"

_FLOAT32 = re.compile(r"\.router\.|\.weights_proj\.")


class TensorSpec(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def is_int8_in_w8a8(name: str) -> bool:
    """The one quantisation layout: every expert and MLP, the attention projections but kv_b_proj, and wq_b."""
    return name.endswith(".weight") and weight_format.W8A8.is_int8(name.removesuffix(".weight"))


def tensor_shapes(config: LongcatConfig) -> dict[str, Shape]:
    """Every tensor of the float checkpoint. Matrices are [out, in]."""
    shapes = dict(_embedding(config))
    for layer in range(config.num_layers):
        shapes.update(_layer(config, f"model.layers.{layer}"))
    shapes["model.norm.weight"] = (config.hidden_size,)
    shapes["lm_head.weight"] = (config.vocab_size, config.hidden_size)
    shapes.update(_mtp(config))
    return shapes


def tensor_specs(config: LongcatConfig, quantized: bool = False) -> dict[str, TensorSpec]:
    """Every stored tensor with its published dtype; if `quantized`, as W8A8 with scales and offsets."""
    specs = {
        name: TensorSpec("F32" if _FLOAT32.search(name) else "BF16", shape)
        for name, shape in tensor_shapes(config).items()
    }
    return w8a8_specs(specs) if quantized else specs


def w8a8_specs(specs: dict[str, TensorSpec]) -> dict[str, TensorSpec]:
    """What the given float tensors become in a W8A8 checkpoint."""
    stored = {}
    for name, spec in specs.items():
        if is_int8_in_w8a8(name):
            stored[name] = TensorSpec("I8", spec.shape)
            stored[f"{name}_scale"] = stored[f"{name}_offset"] = TensorSpec("F32", (spec.shape[0], 1))
        else:
            stored[name] = spec
    return stored


def w8a8_labels(config: LongcatConfig) -> dict[str, str]:
    """Each stored tensor's entry in quant_model_description.json."""
    return {
        name: W8A8 if is_int8_in_w8a8(name.removesuffix("_scale").removesuffix("_offset")) else "FLOAT"
        for name in tensor_specs(config, quantized=True)
    }


def w8a8_description(config: LongcatConfig) -> dict[str, str]:
    """The whole of quant_model_description.json. `version` is msModelSlim's; ours has its own key."""
    return {"version": "1.0.0", "model_quant_type": W8A8, FORMAT_VERSION_KEY: FORMAT_VERSION} | w8a8_labels(config)


def _embedding(config: LongcatConfig) -> Iterator[tuple[str, Shape]]:
    yield "model.embed_tokens.weight", (config.vocab_size, config.hidden_size)
    for table, rows in enumerate(config.ngram_rows):
        yield f"model.oe_embed_tokens{table}.weight", (rows, config.ngram_width)
        yield f"model.oe_embed_proj{table}.weight", (config.hidden_size, config.ngram_width)


def _layer(config: LongcatConfig, at: str) -> Iterator[tuple[str, Shape]]:
    hidden, router_outputs = config.hidden_size, config.n_routed_experts + config.zero_expert_num
    for half in (0, 1):
        yield f"{at}.input_layernorm.{half}.weight", (hidden,)
        yield f"{at}.post_attention_layernorm.{half}.weight", (hidden,)
        yield from _attention(config, f"{at}.self_attn.{half}", indexer=half == 0)
        yield from _mlp(f"{at}.mlps.{half}", hidden, config.ffn_hidden_size)
    yield f"{at}.mlp.router.classifier.weight", (router_outputs, hidden)
    yield f"{at}.mlp.router.e_score_correction_bias", (router_outputs,)
    for expert in range(config.n_routed_experts):
        yield from _mlp(f"{at}.mlp.experts.{expert}", hidden, config.expert_ffn_hidden_size)


def _mtp(config: LongcatConfig) -> Iterator[tuple[str, Shape]]:
    hidden, at = config.hidden_size, "model.mtp.layers.0"
    yield "model.mtp.embed_tokens.weight", (config.vocab_size, hidden)  # stored, never used
    for norm in ("enorm.m", "hnorm.m", "input_layernorm", "post_attention_layernorm"):
        yield f"{at}.{norm}.weight", (hidden,)
    yield f"{at}.eh_proj.weight", (hidden, 2 * hidden)
    yield from _attention(config, f"{at}.self_attn", indexer=True)
    yield from _mlp(f"{at}.transformer_layer.mlp", hidden, config.ffn_hidden_size)
    yield "model.mtp.norm.weight", (hidden,)


def _attention(config: LongcatConfig, at: str, indexer: bool) -> Iterator[tuple[str, Shape]]:
    hidden, heads = config.hidden_size, config.num_attention_heads
    q_rank, kv_rank = config.q_lora_rank, config.kv_lora_rank
    nope, rope, value = config.qk_nope_head_dim, config.qk_rope_head_dim, config.v_head_dim
    yield f"{at}.q_a_proj.weight", (q_rank, hidden)
    yield f"{at}.q_a_layernorm.weight", (q_rank,)
    yield f"{at}.q_b_proj.weight", (heads * (nope + rope), q_rank)
    yield f"{at}.kv_a_proj_with_mqa.weight", (kv_rank + rope, hidden)
    yield f"{at}.kv_a_layernorm.weight", (kv_rank,)
    yield f"{at}.kv_b_proj.weight", (heads * (nope + value), kv_rank)
    yield f"{at}.o_proj.weight", (hidden, heads * value)
    if indexer:
        yield f"{at}.indexer.wq_b.weight", (config.index_n_heads * config.index_head_dim, q_rank)
        yield f"{at}.indexer.wk.weight", (config.index_head_dim, hidden)
        yield f"{at}.indexer.k_norm.weight", (config.index_head_dim,)
        yield f"{at}.indexer.weights_proj.weight", (config.index_n_heads, hidden)


def _mlp(at: str, hidden: int, inner: int) -> Iterator[tuple[str, Shape]]:
    yield f"{at}.gate_proj.weight", (inner, hidden)
    yield f"{at}.up_proj.weight", (inner, hidden)
    yield f"{at}.down_proj.weight", (hidden, inner)
