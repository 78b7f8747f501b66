"""Where a device's memory goes, counted from the config. `plan` and the engine's start-up share this arithmetic."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, replace

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.layout import tensor_specs
from longcat_ascend.model.limits import LATENT_TILE, PAGE

USEFUL_CONTEXT = 262_144
TABLES = "n-gram tables"
_RUNTIME_SHARE = 0.01  # a guess at what CANN and HCCL take outside torch's allocator
_SAMPLER_BYTES_PER_LOGIT = 10  # bfloat16 logits and two float32 copies

# The first pattern that matches a tensor's name gives its part.
_PARTS = {
    r"mtp\.embed_tokens|_offset$": None,  # never loaded
    r"\.mtp\.": "MTP head",
    r"oe_embed_tokens": TABLES,
    r"embed|lm_head": "embeddings and head",
    r"\.mlp\.": "experts and routers",
    r"\.self_attn\.": "attention and indexers",
    r"": "dense MLPs and norms",
}
_SPLIT_IN_ENGINE = re.compile(r"oe_embed|\.experts\.")
_SPLIT_IN_REPLICA = re.compile(r"(gate|up|down|q_b|kv_b|o|eh)_proj|lm_head")
_SCALES_OF_SUMS = re.compile(r"(down|o)_proj\.weight_scale")  # these matrices are split by inputs, so scales stay whole


@dataclass(frozen=True)
class Setup:
    """How an engine is started. The defaults are those of `vllm serve`."""

    config: LongcatConfig
    device_bytes: int  # what torch sees of one device
    cards: int = 1  # tensor parallel
    replicas: int = 1  # data parallel
    expert_parallel: bool = False
    quantized: bool = False
    draft_steps: int = 0
    int8_latent_cache: bool = False
    int8_index_cache: bool = False
    host_tables: bool = False
    context: int | None = None  # --max-model-len
    utilization: float = 0.92
    most_requests: int = 256
    most_tokens: int = 2048
    float_bytes: int = 2


def weights(setup: Setup) -> dict[str, int]:
    """Bytes on each device, by part."""
    item_bytes = {"I8": 1, "BF16": setup.float_bytes, "F32": 4}
    engine = setup.cards * setup.replicas
    ways = {
        "whole": 1,
        "replica": setup.cards,
        "engine": engine,
        "with its expert": engine if setup.expert_parallel else 1,
    }
    parts: Counter[str] = Counter()
    for (part, split, dtype), count in _elements(setup.config, setup.quantized).items():
        parts[part] += count * item_bytes[dtype] // ways[split]
    if setup.host_tables:
        parts[TABLES] = 0
    if not setup.draft_steps:
        del parts["MTP head"]
    return dict(parts)


@functools.cache
def _elements(config: LongcatConfig, quantized: bool) -> Counter[tuple[str, str, str]]:
    """By part, by how it is split, and by dtype on the device."""
    patterns = [(re.compile(pattern), part) for pattern, part in _PARTS.items()]
    counts: Counter[tuple[str, str, str]] = Counter()
    for name, (dtype, shape) in tensor_specs(config, quantized).items():
        if _SCALES_OF_SUMS.search(name):
            split, dtype = ("with its expert", "BF16") if ".experts." in name else ("whole", dtype)
        else:
            split = (
                "engine" if _SPLIT_IN_ENGINE.search(name) else "replica" if _SPLIT_IN_REPLICA.search(name) else "whole"
            )
        if part := next(part for pattern, part in patterns if pattern.search(name)):
            counts[part, split, dtype] += math.prod(shape)
    return counts


def activations(setup: Setup) -> int:
    """The peak of vLLM's measuring run: a full step through the experts, or sampling for every request."""
    config, row = setup.config, setup.config.hidden_size * setup.float_bytes
    tokens = setup.most_tokens * setup.replicas
    experts = tokens * (3 * config.moe_topk + 6) * row  # three rows for each choice, and the layer's hidden states
    sampler = min(setup.most_requests, setup.most_tokens) * config.vocab_size * _SAMPLER_BYTES_PER_LOGIT
    lookback = (setup.context or config.max_position_embeddings) * config.oe_neighbor_num * 16  # made in that run
    return max(experts, sampler + setup.most_tokens * row) + lookback


def runtime(setup: Setup) -> int:
    return int(setup.device_bytes * _RUNTIME_SHARE)


def token_table(setup: Setup) -> int:
    """vLLM keeps every request's token ids on the device, and again in each worker's host memory."""
    return setup.most_requests * (setup.context or setup.config.max_position_embeddings) * 4


def request_state(setup: Setup) -> int:
    """vLLM's large buffers. It does not count them, so they come out of what `utilization` leaves free."""
    return token_table(setup) + setup.most_requests * setup.config.vocab_size * 4  # and the counts for penalties


def cache_per_token(setup: Setup) -> int:
    """Every card of a replica holds the whole cache."""
    config = setup.config
    rank, key = config.kv_lora_rank, config.index_head_dim
    lanes = config.qk_rope_head_dim
    int8_row = rank + lanes * 2 + rank // LATENT_TILE * 4
    latent = int8_row if setup.int8_latent_cache else (rank + lanes) * setup.float_bytes
    index = key + 2 if setup.int8_index_cache else key * setup.float_bytes
    return (2 * config.num_layers + setup.draft_steps) * latent + (config.num_layers + bool(setup.draft_steps)) * index


def room_for_cache(setup: Setup) -> int:
    """Negative if the model itself does not fit."""
    budget = int(setup.device_bytes * setup.utilization)
    return budget - sum(weights(setup).values()) - activations(setup) - runtime(setup)


def cache_tokens(setup: Setup) -> int:
    """In each replica. vLLM keeps one page for itself."""
    return max(room_for_cache(setup) // (PAGE * cache_per_token(setup)) - 1, 0) * PAGE


def longest_context(setup: Setup) -> int:
    return min(cache_tokens(setup), setup.config.max_position_embeddings)


def host_memory(setup: Setup) -> dict[str, int]:
    """Bytes on a node that runs the whole engine, beside the processes themselves."""
    tables = sum(setup.config.ngram_rows) * setup.config.ngram_width * 2 if setup.host_tables else 0
    return {TABLES: tables, "vLLM's token tables": token_table(setup) * setup.cards * setup.replicas}


def needs_host_tables(setup: Setup, cache_bytes: int | None = None) -> bool:
    """The rule behind LONGCAT_ASCEND_NGRAM_TABLES=auto. `cache_bytes` is a cache size that the user has fixed."""
    on_device = replace(setup, host_tables=False)
    if cache_bytes:
        return room_for_cache(on_device) < cache_bytes
    if setup.context:
        return longest_context(on_device) < setup.context
    is_short = longest_context(on_device) < min(USEFUL_CONTEXT, setup.config.max_position_embeddings)
    would_help = weights(on_device)[TABLES] > room_for_cache(on_device) / 10
    return is_short and would_help
