"""vLLM features that we do not serve. Each is refused by name, never run wrong or ignored."""

import os
import sys
from typing import Any

import torch
from vllm import envs
from vllm.config import CompilationMode, CUDAGraphMode, VllmConfig

from longcat_ascend.errors import UserError
from longcat_ascend.serving.graphs import allows_prefill_graphs
from longcat_ascend.spec.limits import PAGE

_FLASHCOMM = "VLLM_ASCEND_ENABLE_FLASHCOMM1"
# No config holds --grpc, and `python -m` starts that server without the flag. Every way in imports this.
_GRPC_SERVICER = "smg_grpc_servicer.vllm.servicer"
# The other options of vllm-ascend act on its own layers and schedulers, none of which this model uses.
_ASCEND_OPTIONS = (
    "ascend_log_path",
    "dump_config",
    "dump_config_path",
    "enable_cpu_binding",
    "enable_sparse_li_c8",
    "enable_sparse_sfa_c8",
    "msmonitor_use_daemon",
    "npu_op_timeout_seconds",
    "refresh",
    "torch_npu_profiler_with_stack",
    "weight_nz_mode",
)


def refuse_unserved(config: VllmConfig) -> None:
    found = [f"{feature}: {fix}" for feature, (is_on, fix) in _features(config).items() if is_on]
    if found:
        raise UserError("longcat-ascend does not serve " + "; nor ".join(found) + ".")


def _features(config: VllmConfig) -> dict[str, tuple[Any, str]]:
    model, parallel, cache = config.model_config, config.parallel_config, config.cache_config
    attention, compilation, offload = config.attention_config, config.compilation_config, config.offload_config
    graph_modes = (None, CUDAGraphMode.NONE, CUDAGraphMode.FULL_DECODE_ONLY, CUDAGraphMode.FULL_AND_PIECEWISE)
    float_caches = ("auto", str(model.dtype).removeprefix("torch."))
    features = {
        "float16, in which this model overflows": (model.dtype == torch.float16, "use --dtype bfloat16"),
        "prompt embeddings, which have no tokens to hash": (model.enable_prompt_embeds, "drop --enable-prompt-embeds"),
        "LoRA": (config.lora_config, "drop --enable-lora, and merge the adapter into the checkpoint"),
        "pooling": (model.runner_type != "generate", "drop --runner and --convert"),
        f"--model-impl {model.model_impl}": (model.model_impl not in ("auto", "vllm"), "drop it"),
        "pipeline parallel": (parallel.pipeline_parallel_size > 1, "use --tensor-parallel-size"),
        "prefill context parallel": (parallel.prefill_context_parallel_size > 1, "use --tensor-parallel-size"),
        "another interleave of the sharded KV cache": (
            {parallel.cp_kv_cache_interleave_size, parallel.dcp_kv_cache_interleave_size} - {1, PAGE},
            f"use --cp-kv-cache-interleave-size {PAGE}",
        ),
        "expert load balancing": (parallel.enable_eplb, "drop --enable-eplb"),
        "elastic expert parallel": (parallel.enable_elastic_ep, "drop --enable-elastic-ep"),
        "round-robin experts": (parallel.expert_placement_strategy != "linear", "drop --expert-placement-strategy"),
        "micro-batching": (parallel.use_ubatching, "drop --enable-dbo and --ubatch-size"),
        "fault tolerance": (parallel.enable_fault_tolerance, "drop --enable-fault-tolerance"),
        "HiSparse": (attention.hisparse_config, "drop hisparse_config"),
        "another attention backend": (attention.backend, "drop --attention-backend"),
        f"a KV cache in {cache.cache_dtype}": (
            cache.cache_dtype not in (*float_caches, "int8"),
            "use --kv-cache-dtype int8 or auto, since A2 and A3 have no fp8",
        ),
        f"an indexer cache in {attention.indexer_kv_dtype}": (
            attention.indexer_kv_dtype not in ("auto", "bf16", "int8"),
            "use indexer_kv_dtype int8 or auto, since A2 and A3 have no fp8",
        ),
        "a cache dtype for each layer": (cache.kv_cache_dtype_skip_layers, "drop --kv-cache-dtype-skip-layers"),
        f"--block-size {cache.block_size}": (
            cache.user_specified_block_size and cache.block_size != PAGE,
            f"use {PAGE}",
        ),
        f"--quantization {model.quantization}": (
            model.quantization not in (None, "ascend"),
            "drop it, since a W8A8 checkpoint is recognised; `longcat-ascend quantize` makes one",
        ),
        f"--load-format {config.load_config.load_format}": (
            config.load_config.load_format not in ("auto", "hf", "safetensors"),
            "drop it, since each rank reads its own slices",
        ),
        "weights in object storage": (model.model_weights, "copy them to a folder"),
        "FlashComm": (os.environ.get(_FLASHCOMM, "").strip().lower() in ("1", "true"), f"unset {_FLASHCOMM}"),
        "weight offloading": (
            offload.uva.cpu_offload_gb or offload.prefetch.offload_group_size,
            "use LONGCAT_ASCEND_NGRAM_TABLES=host or a W8A8 checkpoint",
        ),
        "sleep mode": (model.enable_sleep_mode, "drop --enable-sleep-mode"),
        "weight transfer": (config.weight_transfer_config, "drop --weight-transfer-config"),
        "returning routed experts": (
            config.aux_output_config.enable_return_routed_experts,
            "drop --enable-return-routed-experts",
        ),
        "batch-invariant mode": (envs.VLLM_BATCH_INVARIANT, "unset VLLM_BATCH_INVARIANT"),
        "the Rust front end, which would skip our key check, parsers and limits on a request": (
            envs.VLLM_USE_RUST_FRONTEND,
            "unset VLLM_USE_RUST_FRONTEND",
        ),
        "the gRPC server, which checks no API key and would skip our parsers": (
            _GRPC_SERVICER in sys.modules,
            "use the HTTP server of `vllm serve`, and drop --grpc",
        ),
        "torch.compile": (compilation.mode not in (None, CompilationMode.NONE), "drop the compilation mode"),
        f"cudagraph_mode {compilation.cudagraph_mode}": (
            compilation.cudagraph_mode not in graph_modes,
            "use FULL_AND_PIECEWISE, FULL_DECODE_ONLY or NONE",
        ),
        "prefill graphs with both MTP and data parallel": (
            compilation.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE and not allows_prefill_graphs(config),
            "use cudagraph_mode FULL_DECODE_ONLY",
        ),
    }
    unknown = [key for key in config.additional_config or {} if key not in _ASCEND_OPTIONS]
    features[" and ".join(unknown)] = (unknown, f"--additional-config takes only {', '.join(_ASCEND_OPTIONS)}")
    return features | (_speculative_features(config) if config.speculative_config else {})


def _speculative_features(config: VllmConfig) -> dict[str, tuple[Any, str]]:
    spec, drop = config.speculative_config, "drop it from --speculative-config"
    if (method := spec.custom_method or spec.method) != "mtp":
        return {f"speculative method {method}": (True, 'use "method": "mtp"')}
    options = (
        "draft_lm_head_quantization",
        "draft_load_config",
        "enable_adaptive_verification",
        "index_share_for_mtp_iteration",
        "kv_cache_dtype",
        "num_speculative_tokens_per_batch_size",
        "parallel_drafting",
        "prefill_context_kv_only",
    )
    ranks = config.parallel_config.tensor_parallel_size
    return {option: (getattr(spec, option), drop) for option in options} | {
        "a separate draft model": (spec.draft_model_config.model != config.model_config.model, drop),
        "draft_decode_context_parallel_size": (
            spec.draft_decode_context_parallel_size not in (None, config.parallel_config.decode_context_parallel_size),
            drop,
        ),
        "draft_tensor_parallel_size": (spec.draft_tensor_parallel_size != ranks, drop),
    }
