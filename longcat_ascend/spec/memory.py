"""Where a device's memory goes, counted from the config. `plan` and the engine's start-up share this arithmetic."""

import functools
import math
import re
from collections import Counter
from dataclasses import dataclass, replace
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.layout import tensor_specs
from longcat_ascend.checkpoint.weight_format import WeightFormat
from longcat_ascend.spec.chips import GIB
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions, choice
from longcat_ascend.spec.limits import EXPERT_TOKENS_AT_ONCE, PAGE, int8_kv_row_bytes
from longcat_ascend.spec.sharding import FETCHED_FOR_A_TOKEN, most_selected

USEFUL_CONTEXT = 262_144
TABLES = "n-gram tables"
_RUNTIME_SHARE = 0.01  # a guess at what CANN and HCCL take outside torch's allocator
_OVERHEAD_BYTES = int(0.85 * GIB)  # CANN's context, 0.41 GiB in a user's log, and as much again for gaps
_PROMPT_LOGPROB_ROWS = 1024  # vLLM's run of logits for prompt_logprobs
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
# Likewise for how it is split.
_SPLITS = {
    r"oe_embed|\.experts\.": "engine",
    r"(down|o)_proj\.weight_scale": "whole",  # these matrices are split by inputs
    r"(q_b|kv_b|o)_proj": "heads",
    r"(gate|up|down|eh)_proj|lm_head": "tensor parallel",
    r"": "whole",
}


def table_bytes(config: LongcatConfig) -> int:
    """All the n-gram tables, in bfloat16."""
    return sum(config.ngram_rows) * config.ngram_width * 2


@dataclass(frozen=True)
class MemoryBudget:
    """Sizes are bytes on each device. Tables that are not yet placed count as being there."""

    config: LongcatConfig
    engine: EngineSpec
    device_bytes: int  # what torch sees of one device
    may_split_tokens: bool = True

    def changed(self, **settings: Any) -> "MemoryBudget":
        return replace(self, engine=replace(self.engine, **settings))

    def weights(self) -> dict[str, int]:
        engine = self.engine
        item_bytes = {"I8": 1, "BF16": self._float_bytes, "F32": 4}
        ways = {
            "whole": 1,
            "tensor parallel": engine.tensor_parallel_size,
            "heads": engine.tensor_parallel_size,
            "engine": engine.ranks,
        }
        parts: Counter[str] = Counter()
        for (part, split, dtype), count in _elements(self.config, engine.weight_format).items():
            size = count * item_bytes[dtype]
            if split == "heads":  # to attend for its own tokens, a rank keeps every head too
                parts[part] += size * self.splits_tokens
            parts[part] += size // ways[split]
        if engine.has_host_tables:
            parts[TABLES] = 0
        if not engine.draft_tokens:
            del parts["MTP head"]
        return dict(parts)

    def activations(self) -> int:
        """The peak of vLLM's measuring run: a full step's experts or attention, or sampling for every request."""
        config, engine, row = self.config, self.engine, self.config.hidden_size * self._float_bytes
        own_rows = math.ceil(engine.chunk / engine.tensor_parallel_size) if self.splits_tokens else engine.chunk
        # The second attention runs beside the experts' result and, with several ranks, their gathered input.
        attention = self._attention_peak() + own_rows * 7 * row + engine.max_tokens * row * (1 + (engine.ranks > 1))
        in_a_layer = max(self._experts_peak() + own_rows * 5 * row, attention) + self._selections(own_rows)
        sampler = min(engine.max_num_seqs, engine.chunk) * config.vocab_size * _SAMPLER_BYTES_PER_LOGIT
        if engine.draft_tokens:  # the drafter keeps its last selection
            sampler += self._selections(own_rows)
        lookback = self._max_model_len * config.oe_neighbor_num * 16  # made in that run
        return max(in_a_layer, sampler + engine.chunk * row) + lookback

    def _selections(self, own_rows: int) -> int:
        """The step's fixed positions, a layer's selected ones, the block table, and the indexer's of 16-token pages."""
        config, engine, sharing = self.config, self.engine, self.engine.decode_context_parallel_size
        sent = engine.chunk * most_selected(config, sharing) if sharing > 1 else 0
        tables = engine.max_num_seqs * (self._max_model_len // self.block_tokens() + self._max_model_len // 16)
        return 4 * (2 * own_rows * config.index_topk + sent + tables)

    def _experts_peak(self) -> int:
        """Each choice has a row before and after a projection. With several ranks, all tokens are gathered too."""
        config, engine, row = self.config, self.engine, self.config.hidden_size * self._float_bytes
        is_int8 = engine.weight_format.is_int8("model.layers.0.mlp.experts.0.gate_proj")
        choice = row + config.expert_ffn_hidden_size * (1 if is_int8 else 2 * self._float_bytes)
        gathered = engine.max_tokens * row * (1 + 2 * (engine.max_tokens > EXPERT_TOKENS_AT_ONCE)) * (engine.ranks > 1)
        return min(engine.max_tokens, EXPERT_TOKENS_AT_ONCE) * config.moe_topk * choice + gathered

    def _attention_peak(self) -> int:
        """Each head's query and result, and the largest thing that lives beside them."""
        config, engine = self.config, self.engine
        heads = engine.chunk * config.num_attention_heads * self._float_bytes
        own, result = heads // engine.tensor_parallel_size, config.kv_lora_rank
        query = result + config.qk_rope_head_dim
        # An int8 cache's op takes a joined copy of the query. Otherwise, the narrow forms of both count.
        beside = own * (query if engine.int8_kv_cache else config.qk_nope_head_dim + config.v_head_dim)
        if engine.decode_context_parallel_size > 1:
            held = engine.max_num_seqs * self._in_whole_blocks(self._max_model_len)
            pages = min(FETCHED_FOR_A_TOKEN * engine.chunk, held) * self._kv_row
            parts = (3 * heads + 2 * own) * result  # of sent queries: as computed, sent, received and merged
            beside = max(pages, parts)
        return own * (query + result) + beside

    def runtime(self) -> int:
        return int(self.device_bytes * _RUNTIME_SHARE)

    def token_table(self) -> int:
        """vLLM keeps every request's token ids on the device, and again in each worker's host memory."""
        return self.engine.max_num_seqs * self._max_model_len * 4

    def request_state(self) -> int:
        """vLLM's large buffers. It does not count them, so they come out of what it leaves unplanned."""
        return self.token_table() + self.engine.max_num_seqs * self.config.vocab_size * 4  # counts, for penalties

    def unmeasured(self) -> int:
        """What a full batch takes beyond the measuring run's peak."""
        engine = self.engine
        rows = max(engine.max_num_seqs * (1 + engine.draft_tokens), _PROMPT_LOGPROB_ROWS)
        logits = min(rows, engine.chunk) * self.config.vocab_size * _SAMPLER_BYTES_PER_LOGIT
        graphs = 0 if engine.enforce_eager else self.activations()  # their pool is apart from an eager step's
        overhead = min(_OVERHEAD_BYTES, self.device_bytes // 32)
        return self.request_state() + graphs + max(logits - self.activations(), 0) + overhead

    def reserve(self) -> int:
        """What the cache gives up where the share that vLLM leaves free cannot hold the unmeasured part."""
        return max(self.unmeasured() - (self.device_bytes - self.planned()), 0)

    def planned(self) -> int:
        return int(self.device_bytes * self.engine.gpu_memory_utilization)

    def block_tokens(self) -> int:
        """The scheduler's unit: a page on each rank that shares the KV cache."""
        return PAGE * self.engine.decode_context_parallel_size

    def block_bytes(self) -> int:
        caches = 2 * self.config.num_layers + self.engine.draft_tokens
        return PAGE * caches * self._kv_row + self.indexer_block_bytes()

    def indexer_block_bytes(self) -> int:
        """The indexer cache is whole on every rank, even where the KV cache is sharded."""
        config, engine = self.config, self.engine
        key = config.index_head_dim + 2 if engine.int8_indexer_cache else config.index_head_dim * self._float_bytes
        return self.block_tokens() * (config.num_layers + bool(engine.draft_tokens)) * key

    def cache_per_token(self) -> int:
        return self.block_bytes() // self.block_tokens()

    def room_for_cache(self) -> int:
        """Negative if the model itself does not fit."""
        return self.planned() - self.reserve() - sum(self.weights().values()) - self.activations() - self.runtime()

    def cache_tokens(self) -> int:
        """On each data-parallel rank. vLLM keeps one block for itself."""
        return max(self.room_for_cache() // self.block_bytes() - 1, 0) * self.block_tokens()

    def longest_context(self) -> int:
        return min(self.cache_tokens(), self.config.max_position_embeddings)

    def requests_at_once(self, context: int) -> int:
        """In the whole engine, if each holds `context` tokens."""
        requests = self.cache_tokens() // self._in_whole_blocks(context)
        return min(requests, self.engine.max_num_seqs) * self.engine.data_parallel_size

    def _in_whole_blocks(self, tokens: int) -> int:
        return math.ceil(tokens / self.block_tokens()) * self.block_tokens()

    def host_memory(self, nodes: int = 1, replicas: int = 1) -> dict[str, int]:
        """Bytes on each of the engine's `nodes`, or on one with `replicas` engines, beside the processes themselves."""
        caches = math.ceil(self.engine.data_parallel_size / nodes) * replicas
        return {
            TABLES: table_bytes(self.config) if self.engine.has_host_tables else 0,
            "host cache": int((self.engine.kv_offloading_size or 0) * GIB) * caches,
            "vLLM's token tables": self.token_table() * self.engine.ranks * replicas // nodes,
        }

    def host_cache_tokens(self) -> int:
        """In the whole engine. The host keeps one copy of each row, however many ranks hold it."""
        block = self.changed(decode_context_parallel_size=1).block_bytes() * self.engine.decode_context_parallel_size
        return self.host_memory()["host cache"] // block * self.block_tokens()

    def needs_host_tables(self, cache_bytes: int | None = None) -> bool:
        """The rule behind LONGCAT_ASCEND_NGRAM_TABLES=auto. `cache_bytes` is a cache size that the user has fixed."""
        on_device = self.changed(ngram_tables="device")
        if cache_bytes:
            return on_device.room_for_cache() < cache_bytes
        are_large = on_device.weights()[TABLES] > on_device.room_for_cache() / 10
        if are_large and self.engine.decode_context_parallel_size > 1:  # the user shards the cache to hold more
            return True
        if self.engine.max_model_len:
            return on_device.longest_context() < self.engine.max_model_len
        return are_large and on_device.longest_context() < min(USEFUL_CONTEXT, self.config.max_position_embeddings)

    def placed(self) -> "MemoryBudget":
        """With the tables where the engine would put them. The token split gives way if --max-model-len needs that."""
        budget, wanted = self, self.engine.max_model_len or 0
        if self.engine.ngram_tables == "auto":
            budget = self.changed(ngram_tables="host" if self.needs_host_tables() else "device")
        leaner = replace(budget, may_split_tokens=choice("split_tokens") == "on")
        return leaner if budget.longest_context() < wanted <= leaner.longest_context() else budget

    @property
    def splits_tokens(self) -> bool:
        return (
            self.may_split_tokens and KernelOptions.fastest(self.config, self.engine.tensor_parallel_size).split_tokens
        )

    @property
    def _kv_row(self) -> int:
        float_row = (self.config.kv_lora_rank + self.config.qk_rope_head_dim) * self._float_bytes
        return int8_kv_row_bytes(self.config) if self.engine.int8_kv_cache else float_row

    @property
    def _float_bytes(self) -> int:
        return 4 if self.engine.dtype == "float32" else 2

    @property
    def _max_model_len(self) -> int:
        return self.engine.max_model_len or self.config.max_position_embeddings


@functools.cache
def _elements(config: LongcatConfig, weight_format: WeightFormat) -> Counter[tuple[str, str, str]]:
    """By part, by how it is split, and by dtype on the device."""
    counts: Counter[tuple[str, str, str]] = Counter()
    for name, (dtype, shape) in tensor_specs(config, weight_format).items():
        if ".experts." in name and ".experts.0." not in name:  # a layer's experts are all alike
            continue
        part = next(part for pattern, part in _PARTS.items() if re.search(pattern, name))
        split = next(split for pattern, split in _SPLITS.items() if re.search(pattern, name))
        is_expert = ".experts." in name
        dtype = "BF16" if is_expert and name.endswith("down_proj.weight_scale") else dtype
        if part:
            counts[part, split, dtype] += math.prod(shape) * (config.n_routed_experts if is_expert else 1)
    return counts
