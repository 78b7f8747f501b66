"""The sizes and card counts that the fused ops can serve."""

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.errors import UserError

PAGE = 128  # tokens in a page of the caches
LATENT_TILE = 128  # int8 latents have one scale for this many values
_FIXED_BY_THE_OPS = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "index_head_dim": 128}
_MOST_FOR_THE_OPS = {"index_n_heads": 64, "index_topk": 2048, "n_routed_experts": 1024}


def check_sizes(config: LongcatConfig, cards: int, replicas: int = 1, expert_parallel: bool = False) -> None:
    """`cards` is the tensor-parallel size and `replicas` the data-parallel size."""
    cure = "Restore the published value; the CPU reference runs any."
    for key, size in _FIXED_BY_THE_OPS.items():
        if getattr(config, key) != size:
            raise UserError(f"{key} is {getattr(config, key)}, but the NPU's ops take only {size}. {cure}")
    for key, size in _MOST_FOR_THE_OPS.items():
        if getattr(config, key) > size:
            raise UserError(f"{key} is {getattr(config, key)}, but the NPU's ops take at most {size}. {cure}")

    experts = "n_routed_experts" if expert_parallel else "expert_ffn_hidden_size"
    splits = {"num_attention_heads": cards, "ffn_hidden_size": cards, "hidden_size": cards * replicas}
    for key, count in (splits | {experts: cards * replicas}).items():
        if getattr(config, key) % count:
            raise UserError(
                f"{count} cards do not divide {key} = {getattr(config, key)}. "
                "Use a --tensor-parallel-size and a --data-parallel-size that are powers of two, or fewer cards."
            )
    heads = config.num_attention_heads // cards
    if heads > 64 or heads.bit_count() != 1:
        raise UserError(
            f"num_attention_heads = {config.num_attention_heads} leaves {heads} on each card, but sparse attention "
            "takes a power of two up to 64. Change --tensor-parallel-size."
        )
