"""Which tensors a checkpoint holds: names, shapes and dtypes."""

import math
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple, Protocol

from longcat_ascend.checkpoint.config import LongcatConfig

Shape = tuple[int, ...]
ITEM_BYTES = {"F32": 4, "BF16": 2, "I8": 1}  # by safetensors' names

INT8_MODULES = r"\.((gate|up|down|q_a|q_b|o)_proj|kv_a_proj_with_mqa|indexer\.wq_b)$"
_FLOAT32 = re.compile(r"\.router\.|\.weights_proj\.")
# LongCat-2.0 and 2.5 store n-gram tables for a drafter that takes none, and 2.5 stores its vision model.
_UNUSED = ("model.mtp.oe_embed_", "model.visual_model.", "model.visual_bridge_model.")


class Int8Rule(Protocol):
    def is_int8(self, module: str) -> bool: ...


class TensorSpec(NamedTuple):
    dtype: str
    shape: Shape

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * ITEM_BYTES[self.dtype]


def is_unused(name: str) -> bool:
    """Such a tensor may be there or not, in any form. It is never read."""
    return name.startswith(_UNUSED)


def is_int8_in_w8a8(name: str) -> bool:
    """Whether we can serve this tensor in int8. Format 1 stores all of these so."""
    return name.endswith(".weight") and re.search(INT8_MODULES, name.removesuffix(".weight")) is not None


def tensor_shapes(config: LongcatConfig) -> dict[str, Shape]:
    """Every tensor of the float checkpoint. Matrices are [out, in]."""
    shapes = dict(_embedding(config))
    for layer in range(config.num_layers):
        shapes.update(_layer(config, f"model.layers.{layer}"))
    shapes["model.norm.weight"] = (config.hidden_size,)
    shapes["lm_head.weight"] = (config.vocab_size, config.hidden_size)
    shapes.update(_mtp(config))
    return shapes


def linear_modules(config: LongcatConfig) -> list[str]:
    matrices = (name for name, shape in tensor_shapes(config).items() if len(shape) == 2)
    return [name.removesuffix(".weight") for name in matrices if "embed_tokens" not in name]


def tensor_specs(config: LongcatConfig, weight_format: Int8Rule | None = None) -> dict[str, TensorSpec]:
    """Every tensor with its published dtype; an int8 module with its scales and offsets, as msModelSlim stores it."""
    specs = {
        name: TensorSpec("F32" if _FLOAT32.search(name) else "BF16", shape)
        for name, shape in tensor_shapes(config).items()
    }
    return with_int8(specs, weight_format.is_int8) if weight_format else specs


def with_int8(specs: dict[str, TensorSpec], is_int8: Callable[[str], bool]) -> dict[str, TensorSpec]:
    """What these float tensors become when some of their modules are quantised."""
    stored = dict(specs)
    for name, spec in specs.items():
        if is_int8(name.removesuffix(".weight")):
            stored[name] = TensorSpec("I8", spec.shape)
            stored[f"{name}_scale"] = stored[f"{name}_offset"] = TensorSpec("F32", (spec.shape[0], 1))
    return stored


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
