"""Kernel options: where the model can be computed in two ways, which one runs."""

import os
from dataclasses import dataclass, fields

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.errors import UserError

SMALLEST_PAGE = 16  # the indexer op takes pages that are a multiple of this
_PROLOG_HIDDEN_SIZES = (1024, 2048, 3072, 4096, 5120, 6144, 7168, 7680, 8192)


@dataclass(frozen=True)
class KernelOptions:
    """True is the faster or more exact way; False is its plainer fallback."""

    prolog: bool  # npu_mla_prolog_v3, or separate ops around npu_kv_rmsnorm_rope_cache
    page_shift: bool  # hide the sinks from the indexer, or fetch extra positions and drop them
    float32_gates: bool  # the indexer's head weights in float32, or in the model's dtype
    second_stream: bool  # in decode graphs, the MoE and the indexer's keys run beside other work, on some cores
    split_tokens: bool  # in large steps, each rank attends for some tokens with all heads, whose weights it keeps too
    index_rope: bool = True  # the indexer's rope in npu_rotary_mul, or in plain ops
    split_keys: bool = True  # in small steps, each query's keys are shared among the cores
    dense_window: bool = True  # in long prefills, dense attention reads the local window, or sparse attention does
    shared_window: bool = True  # in large decode graphs, a token and its drafts read their local window together
    dcp_kernels: bool = True  # with a sharded KV cache, vllm-ascend's Triton kernels and all-to-all, or plain ops
    fused_norm: bool = True  # npu_rms_norm and npu_add_rms_norm, or plain torch
    fused_swiglu: bool = True  # npu_swiglu, or plain torch
    fused_router: bool = True  # npu_moe_gating_top_k, or softmax and topk
    grouped_experts: bool = True  # sort rows by expert for grouped matmuls, or run every expert on every token
    grouped_swiglu: bool = True  # the experts' SwiGLU skips the rows that no local expert took; in W8A8 it is fused
    fused_quant: bool = True  # in W8A8, the norm before an MLP also quantises its result
    local_argmax: bool = True  # drafts are picked from each rank's part of the vocabulary, or from gathered logits
    graph_collectives: bool = True  # graphs hold the collectives, or an engine of several ranks runs without graphs
    draft_kernels: bool = True  # vLLM's Triton kernels prepare the drafter's inputs, or plain torch does

    @classmethod
    def fastest(cls, config: LongcatConfig, ranks: int = 1) -> "KernelOptions":
        """Every fast way that the ops' documents allow at these sizes and that the user has not switched off."""
        allowed = cls(
            prolog=config.hidden_size in _PROLOG_HIDDEN_SIZES
            and config.q_lora_rank in (1536, 2048)
            and config.qk_nope_head_dim == 128,
            page_shift=config.index_init_tokens % SMALLEST_PAGE == 0,
            float32_gates=True,
            second_stream=True,
            split_tokens=ranks > 1 and config.num_attention_heads in (2, 4, 8, 16, 32, 64),  # all on one rank
            dense_window=0 < config.index_local_tokens < config.index_topk,
            shared_window=config.mtp_steps <= config.index_init_tokens and config.mtp_steps < config.index_local_tokens,
            split_keys=config.index_topk % 1024 == 0,
        )
        chosen = {}
        for field in fields(cls):
            possible, wish = getattr(allowed, field.name), choice(field.name)
            if wish == "on" and not possible:
                raise UserError(f"{variable(field.name)}=on does not suit these sizes or this rank count. Unset it.")
            chosen[field.name] = possible and wish != "off"
        return cls(**chosen)


def table_choices() -> tuple[str, str]:
    """The user's wishes: where the n-gram tables live, and whether the device reads them in host memory itself."""
    return choice("ngram_tables", ("device", "host")), choice("mapped_gather")


def variable(setting: str) -> str:
    return f"LONGCAT_ASCEND_{setting.upper()}"


def choice(setting: str, options: tuple[str, ...] = ("on", "off")) -> str:
    """The user's wish, from the environment: "auto" or one of `options`."""
    value = os.environ.get(variable(setting), "").strip().lower() or "auto"
    if value not in ("auto", *options):
        raise UserError(f"{variable(setting)}={value} is not valid. Use auto, {' or '.join(options)}.")
    return value
