"""The sizes and layouts that the fused ops can serve."""

from contextlib import suppress
from dataclasses import replace

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec

PAGE = 128  # tokens in a page of the caches
EXPERT_TOKENS_AT_ONCE = 8192  # more go through the experts in runs, which bounds their memory
KV_TILE = 128  # an int8 KV cache has one scale for this many values
_FIXED_BY_THE_OPS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
_MOST_FOR_THE_OPS = {"index_n_heads": 64, "index_topk": 2048, "n_routed_experts": 1024}


def int8_kv_row_bytes(config: LongcatConfig) -> int:
    """The latent's codes, the rotary key in bfloat16, and a float32 scale for each tile."""
    return config.kv_lora_rank + config.qk_rope_head_dim * 2 + config.kv_lora_rank // KV_TILE * 4


def check_sizes(config: LongcatConfig, engine: EngineSpec) -> None:
    fix = "Restore the published value; the CPU reference runs any."
    for key, size in _FIXED_BY_THE_OPS.items():
        if getattr(config, key) != size:
            raise UserError(f"{key} is {getattr(config, key)}, but the NPU's ops take only {size}. {fix}")
    for key, size in _MOST_FOR_THE_OPS.items():
        if getattr(config, key) > size:
            raise UserError(f"{key} is {getattr(config, key)}, but the NPU's ops take at most {size}. {fix}")

    tensor_parallel = engine.tensor_parallel_size
    splits = {"num_attention_heads": tensor_parallel, "ffn_hidden_size": tensor_parallel, "hidden_size": engine.ranks}
    for key, count in (splits | {"n_routed_experts": engine.ranks}).items():
        if getattr(config, key) % count:
            raise UserError(
                f"{count} ranks do not divide {key} = {getattr(config, key)}. "
                "Use a --tensor-parallel-size and a --data-parallel-size that are powers of two, or fewer devices."
            )
    heads = config.num_attention_heads * engine.decode_context_parallel_size // tensor_parallel
    if heads > 64 or heads.bit_count() != 1:
        raise UserError(
            f"num_attention_heads = {config.num_attention_heads} leaves {heads} on each rank, but sparse attention "
            "takes a power of two up to 64. Change --tensor-parallel-size."
        )
    if engine.decode_context_parallel_size not in (1, tensor_parallel):
        raise UserError(
            f"--decode-context-parallel-size is {engine.decode_context_parallel_size}, but vllm-ascend needs it to "
            f"equal --tensor-parallel-size, which is {tensor_parallel}. Make them equal, or drop it."
        )


def fill_devices(
    config: LongcatConfig, engine: EngineSpec, devices: int, tensor_parallel_size: int | None = None
) -> EngineSpec:
    """With the given tensor-parallel size, else the largest that the devices and the model's sizes allow."""
    if engine.decode_context_parallel_size > 1:
        tensor_parallel_size = tensor_parallel_size or engine.decode_context_parallel_size
    least = replace(engine, tensor_parallel_size=tensor_parallel_size or 1)
    if least.ranks > devices:
        raise UserError(
            f"--tensor-parallel-size {least.tensor_parallel_size} and --data-parallel-size {least.data_parallel_size} "
            f"need {least.ranks} devices, not {devices}. Lower one of them."
        )
    for size in range(0 if tensor_parallel_size else devices // engine.data_parallel_size, 1, -1):
        with suppress(UserError):
            check_sizes(config, wider := replace(engine, tensor_parallel_size=size))
            return wider
    check_sizes(config, least)
    return least
