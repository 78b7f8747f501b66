"""config.json, parsed once into a frozen record. Whatever we do not implement is refused here."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import MISSING, dataclass, fields
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint import compressed_tensors
from longcat_ascend.checkpoint.files import CONFIG_FILE, locate, read_json, refuse_unfinished
from longcat_ascend.errors import UserError

ARCHITECTURE = "LongcatCausalLM"
_FIX = "Restore the value from the published config.json."
_MOST_TENSORS = 1_000_000  # LongCat-2.0 has 88,780
_MOST_IGNORED = 1024  # LongCat-2.5 has 25; the hash compares each token with them all

# Keys that may be absent or null, with the only values that we implement.
_IMPLEMENTED: dict[str, tuple[Any, ...]] = {
    "architectures": ([ARCHITECTURE],),
    "attention_bias": (False,),
    "attention_method": ("LSA", "MLA"),  # LongCat-2.0 and 2.5 say MLA too; index_topk is what counts
    "cli_factor": (2,),
    "dsa_mtp_cli": (True,),
    "dtype": ("bfloat16", "float32"),  # activations overflow float16
    "torch_dtype": ("bfloat16", "float32"),
    "hidden_act": ("silu",),
    "index_k_norm_type": ("rms",),
    "mtp_disable_over_tokenizer": (True,),
    "mtp_num_layers": (1, 3),  # both mean one stored module, run three times
    "norm_topk_prob": (False,),
    "router_bias": (False,),
    "tie_word_embeddings": (False,),
    "use_mla": (1,),
    "zero_expert_type": ("identity",),
}
_IMPLEMENTED_ROPE: dict[str, tuple[Any, ...]] = {
    "rope_type": ("deepseek_yarn", "yarn"),
    "type": ("deepseek_yarn", "yarn"),
    "attention_factor": (1,),
    "attn_factor": (1,),
    "partial_rotary_factor": (1,),
    "truncate": (True,),
}
_MAY_BE_ZERO = {"eos_token_id", "index_init_tokens", "index_local_tokens", "zero_expert_num"}


@dataclass(frozen=True)
class Yarn:
    factor: float
    original_max_position_embeddings: int
    beta_fast: float
    beta_slow: float
    mscale: float
    mscale_all_dim: float


@dataclass(frozen=True)
class LongcatConfig:
    vocab_size: int
    hidden_size: int
    num_layers: int  # each holds two attentions
    ffn_hidden_size: int
    rms_norm_eps: float
    eos_token_id: int
    max_position_embeddings: int

    num_attention_heads: int
    q_lora_rank: int
    kv_lora_rank: int
    qk_nope_head_dim: int
    qk_rope_head_dim: int
    v_head_dim: int
    mla_scale_q_lora: bool
    mla_scale_kv_lora: bool
    rope_theta: float
    rope_scaling: Yarn

    index_n_heads: int
    index_head_dim: int
    index_topk: int  # counts the sinks and the local window
    index_init_tokens: int
    index_local_tokens: int

    n_routed_experts: int
    zero_expert_num: int
    moe_topk: int
    expert_ffn_hidden_size: int
    routed_scaling_factor: float

    oe_vocab_size_ratio: float
    oe_neighbor_num: int  # the highest n-gram order
    oe_split_num: int  # tables per order
    oe_ignore_tokens: tuple[int, ...] = ()  # each takes its word embedding alone, and ends n-grams as an EOS does

    mtp_steps = 3
    index_norm_eps = 1e-6  # the indexer's k_norm does not follow rms_norm_eps

    @classmethod
    def read(cls, source: str | Path, revision: str | None = None) -> "LongcatConfig":
        """From a checkpoint's folder, a config file or a hub name (of which only config.json is fetched)."""
        path = locate(source, revision, [CONFIG_FILE])
        refuse_unfinished(path)
        path = path / CONFIG_FILE if path.is_dir() else path
        return cls.from_dict(read_json(path), str(path))

    @classmethod
    def from_dict(cls, raw: Mapping[str, Any], origin: str = CONFIG_FILE) -> "LongcatConfig":
        try:
            _refuse_dense_models(raw)
            _refuse_unimplemented(raw)
            config = cls(**_typed_fields(cls, _published_spelling(raw)), oe_ignore_tokens=_ignored_tokens(raw))
            config._check_sizes()
        except UserError as error:
            raise UserError(f"{origin}: {error}") from None
        return config

    @property
    def ngram_tables(self) -> int:
        return self.oe_split_num * (self.oe_neighbor_num - 1)

    @property
    def ngram_rows(self) -> tuple[int, ...]:
        return tuple(int(self.oe_vocab_size_ratio * self.vocab_size) + 2 * i + 1 for i in range(self.ngram_tables))

    @property
    def ngram_width(self) -> int:
        return self.hidden_size // self.ngram_tables

    @property
    def softmax_scale(self) -> float:
        yarn = 1 + 0.1 * self.rope_scaling.mscale_all_dim * math.log(self.rope_scaling.factor)
        return yarn**2 / math.sqrt(self.qk_nope_head_dim + self.qk_rope_head_dim)

    @property
    def q_scale(self) -> float:
        return math.sqrt(self.hidden_size / self.q_lora_rank) if self.mla_scale_q_lora else 1.0

    @property
    def kv_scale(self) -> float:
        return math.sqrt(self.hidden_size / self.kv_lora_rank) if self.mla_scale_kv_lora else 1.0

    def _check_sizes(self) -> None:
        yarn = self.rope_scaling
        tensors = 3 * self.num_layers * self.n_routed_experts + 2 * self.ngram_tables
        rules = {
            "eos_token_id must be below vocab_size": self.eos_token_id < self.vocab_size,
            "oe_ignore_tokens must be below vocab_size": max(self.oe_ignore_tokens, default=0) < self.vocab_size,
            "index_topk must be at least index_init_tokens + index_local_tokens": (
                self.index_topk >= self.index_init_tokens + self.index_local_tokens
            ),
            "moe_topk must be at most n_routed_experts + zero_expert_num": (
                self.moe_topk <= self.n_routed_experts + self.zero_expert_num
            ),
            "qk_rope_head_dim must be even, and at most index_head_dim": (
                self.qk_rope_head_dim % 2 == 0 and self.qk_rope_head_dim <= self.index_head_dim
            ),
            "oe_split_num and oe_neighbor_num must give between 1 and hidden_size n-gram tables": (
                1 <= self.ngram_tables <= self.hidden_size
            ),
            f"num_layers and n_routed_experts must give at most {_MOST_TENSORS:,} tensors": tensors <= _MOST_TENSORS,
            "rope_theta must be above 1": self.rope_theta > 1,
            "rope_scaling.factor must be at least 1": yarn.factor >= 1,
            "rope_scaling.mscale must equal rope_scaling.mscale_all_dim": yarn.mscale == yarn.mscale_all_dim,
        }
        for rule, holds in rules.items():
            if not holds:
                raise UserError(f"{rule}. {_FIX}")


def _refuse_dense_models(raw: Mapping[str, Any]) -> None:
    if "index_topk" in raw:
        return
    if "ngram_vocab_size_ratio" in raw:
        model = "the dense LongCat-Flash-Lite (it has no index_topk)"
    elif "oe_vocab_size_ratio" not in raw and "zero_expert_num" in raw:
        model = "a dense model such as LongCat-Flash-Thinking-2601 (it has no index_topk and no n-gram tables)"
    else:
        return
    raise UserError(
        f"this is {model}, which longcat-ascend does not serve. "
        "Use LongCat-Flash-Lite-Sparse, LongCat-2.0 or LongCat-2.5."
    )


def _refuse_unimplemented(raw: Mapping[str, Any]) -> None:
    _refuse_other_values(raw, _IMPLEMENTED)
    if raw.get("mtp_num_layers") == 3:
        _refuse_other_values(raw, {"mtp_replicate_modules": (True,)})
    compressed_tensors.settings_of(raw)


def _refuse_other_values(raw: Mapping[str, Any], implemented: dict[str, tuple[Any, ...]], prefix: str = "") -> None:
    for key, values in implemented.items():
        if raw.get(key) is not None and raw[key] not in values:
            choices = " or ".join(map(_show, values))
            raise UserError(f"{prefix}{key} = {_show(raw[key])} is not implemented, only {choices}. {_FIX}")


def _published_spelling(raw: Mapping[str, Any]) -> dict[str, Any]:
    """transformers re-saves rope_scaling and rope_theta together, as rope_parameters."""
    rope = raw.get("rope_scaling") or raw.get("rope_parameters")
    if not isinstance(rope, Mapping) or not (rope.get("rope_type") or rope.get("type")):
        raise UserError(f"rope_scaling must be an object with a rope_type, not {_show(rope)}. {_FIX}")
    _refuse_other_values(rope, _IMPLEMENTED_ROPE, "rope_scaling.")
    eos = raw.get("eos_token_id")
    return {
        **raw,
        "rope_theta": rope.get("rope_theta", raw.get("rope_theta")),
        "rope_scaling": Yarn(**_typed_fields(Yarn, rope, "rope_scaling.")),
        "eos_token_id": eos[0] if isinstance(eos, list) and len(eos) == 1 else eos,
    }


def _ignored_tokens(raw: Mapping[str, Any]) -> tuple[int, ...]:
    """From a list of ids, or from text such as "8,199:224", whose ranges leave out their end."""
    given = raw.get("oe_ignore_tokens") or []
    tokens: set[int] = set()
    for part in map(str, given) if isinstance(given, list | tuple) else str(given).split(","):
        match = re.fullmatch(r"(\d{1,9})(?::(\d{1,9}))?", part.strip())
        ids = range(int(match[1]), int(match[2] or int(match[1]) + 1)) if match else range(0)
        tokens.update(ids[: _MOST_IGNORED + 1])
        if not ids or len(tokens) > _MOST_IGNORED:
            raise UserError(
                f'oe_ignore_tokens must name at most {_MOST_IGNORED:,} token ids, as in "8,199:224", '
                f"not {_show(given)}. {_FIX}"
            )
    return tuple(sorted(tokens))


def _typed_fields(record: type, raw: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    values = {}
    for field in (field for field in fields(record) if field.default is MISSING):
        value = values[field.name] = raw.get(field.name)
        if value is None:
            raise UserError(f"{prefix}{field.name} is missing. Is this LongCat-Flash-Lite-Sparse? {_FIX}")
        if field.type is int:
            least = 0 if field.name in _MAY_BE_ZERO else 1
            valid, wanted = type(value) is int and least <= value < 2**31, f"a whole number from {least} to 2^31 - 1"
        elif field.type is float:
            valid, wanted = type(value) in (int, float) and 0 < value < 2**63, "a positive number below 2^63"
        else:
            valid, wanted = type(value) is field.type, "true or false"
        if not valid:
            raise UserError(f"{prefix}{field.name} must be {wanted}, not {_show(value)}. {_FIX}")
    return values


def _show(value: Any) -> str:
    return json.dumps(value, default=str)
