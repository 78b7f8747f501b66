"""The stock baseline: vllm-ascend's own DeepSeek-V3.2 blocks, at our sizes."""

from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.spec.routing import Routing

_SAME_NAME = (
    *("vocab_size", "hidden_size", "num_attention_heads", "q_lora_rank", "kv_lora_rank", "qk_nope_head_dim"),
    *("qk_rope_head_dim", "v_head_dim", "index_n_heads", "index_head_dim", "index_topk", "n_routed_experts"),
    *("routed_scaling_factor", "rms_norm_eps", "max_position_embeddings"),
)


def engine_options() -> dict[str, Any]:
    graphs = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}
    return {"load_format": "dummy", "compilation_config": graphs, "hf_overrides": _without_shared_experts}


def _without_shared_experts(hf_config: Any) -> Any:
    vars(hf_config)["n_shared_experts"] = None  # vLLM's way to say so, which transformers' setter refuses
    return hf_config


def routing(config: LongcatConfig) -> Routing:
    """It has no identity experts, so it picks only as many as ours has real picks on average."""
    ours = Routing.of(config)
    return Routing(max(1, round(ours.picks * ours.experts / ours.choices)), ours.experts, ours.experts)


def hf_config(config: LongcatConfig) -> dict[str, Any]:
    return {key: getattr(config, key) for key in _SAME_NAME} | {
        "architectures": ["DeepseekV32ForCausalLM"],
        "model_type": "deepseek_v32",
        "dtype": "bfloat16",
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "num_key_value_heads": config.num_attention_heads,
        "intermediate_size": config.ffn_hidden_size,
        "moe_intermediate_size": config.expert_ffn_hidden_size,
        "num_experts_per_tok": routing(config).picks,
        "n_group": 1,
        "topk_group": 1,
        "norm_topk_prob": False,
        "scoring_func": "softmax",
        "topk_method": "noaux_tc",
        "rope_parameters": {"rope_type": "default", "rope_theta": config.rope_theta},
    }
