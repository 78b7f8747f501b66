"""The published config, and smaller ones for tests and timing."""

import copy
from typing import Any

from longcat_ascend.errors import UserError

PUBLISHED: dict[str, Any] = {
    "architectures": ["LongcatCausalLM"],
    "attention_bias": False,
    "attention_dropout": 0.0,
    "vocab_size": 131072,
    "hidden_size": 3072,
    "ffn_hidden_size": 6144,
    "expert_ffn_hidden_size": 1024,
    "num_layers": 14,
    "num_attention_heads": 32,
    "kv_lora_rank": 512,
    "q_lora_rank": 1536,
    "qk_rope_head_dim": 64,
    "v_head_dim": 128,
    "qk_nope_head_dim": 128,
    "mla_scale_q_lora": True,
    "mla_scale_kv_lora": True,
    "routed_scaling_factor": 6.0,
    "n_routed_experts": 256,
    "max_position_embeddings": 983040,
    "rms_norm_eps": 1e-05,
    "use_cache": True,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "rope_theta": 1000000.0,
    "rope_scaling": {
        "original_max_position_embeddings": 8192,
        "rope_type": "deepseek_yarn",
        "factor": 120,
        "beta_fast": 32,
        "beta_slow": 1,
        "mscale": 1,
        "mscale_all_dim": 1,
    },
    "attention_method": "LSA",
    "zero_expert_num": 128,
    "zero_expert_type": "identity",
    "moe_topk": 12,
    "use_mla": 1,
    "oe_vocab_size_ratio": 78,
    "oe_neighbor_num": 4,
    "oe_split_num": 4,
    "mtp_num_layers": 1,
    "index_n_heads": 16,
    "index_head_dim": 128,
    "index_topk": 2048,
    "index_k_norm_type": "rms",
    "cli_factor": 2,
    "index_local_tokens": 1024,
    "index_init_tokens": 16,
}
# LongCat-2.0 and 2.5 are known second-hand, from descriptions and other programs' tests.
LONGCAT_2_0: dict[str, Any] = PUBLISHED | {
    "vocab_size": 163840,
    "hidden_size": 8192,
    "ffn_hidden_size": 12288,
    "expert_ffn_hidden_size": 2048,
    "num_layers": 38,
    "num_attention_heads": 64,
    "n_routed_experts": 768,
    "routed_scaling_factor": 9,
    "max_position_embeddings": 262144,
    "attention_method": "MLA",
    "oe_vocab_size_ratio": 100.567,
    "oe_neighbor_num": 5,
    "index_n_heads": 32,
}
LONGCAT_2_5 = LONGCAT_2_0 | {"model_type": "pro_v", "max_position_embeddings": 524288, "oe_ignore_tokens": "199:224"}

_FEW = {"vocab_size": 512, "oe_vocab_size_ratio": 3, "n_routed_experts": 16, "zero_expert_num": 8, "moe_topk": 4}
_THIN = _FEW | {"ffn_hidden_size": 512, "expert_ffn_hidden_size": 128, "num_layers": 2, "num_attention_heads": 4}
PRESETS: dict[str, dict[str, Any]] = {
    # Every dimension small: the sparse path starts at 33 tokens.
    "tiny": _THIN | {
        "hidden_size": 96, "ffn_hidden_size": 128, "expert_ffn_hidden_size": 32, "q_lora_rank": 48, "kv_lora_rank": 32,
        "qk_nope_head_dim": 16, "qk_rope_head_dim": 8, "v_head_dim": 16, "index_head_dim": 16, "index_topk": 32,
        "index_init_tokens": 4, "index_local_tokens": 12,
    },
    # The smallest sizes that every fused op accepts.
    "small": _THIN | {"hidden_size": 1024, "index_topk": 128, "index_local_tokens": 64},
    # The real head sizes and the real 2048 / 16 / 1024, on a small hidden size.
    "narrow": _THIN | {"hidden_size": 384, "q_lora_rank": 192},
    # One layer of the real attention and MLP sizes, for timing.
    "wide": _FEW | {"num_layers": 1},
}  # fmt: skip


def preset_config(preset: str, **overrides: Any) -> dict[str, Any]:
    """The content of a preset's config.json."""
    if preset not in PRESETS:
        raise UserError(f"There is no preset {preset!r}. Choose from {', '.join(PRESETS)}.")
    return copy.deepcopy(PUBLISHED) | PRESETS[preset] | overrides
