"""An instant estimate of an engine's speed, for `plan`: a step's large ops, one after another, at `op_times`' prices.

`bench` traces the real engine and is the better figure. This one only has to rank layouts as `bench` does.
"""

import math
from dataclasses import dataclass

from longcat_ascend.spec import op_times
from longcat_ascend.spec.chips import Chip
from longcat_ascend.spec.limits import PAGE, int8_kv_row_bytes
from longcat_ascend.spec.memory import MemoryBudget
from longcat_ascend.spec.op_times import Work
from longcat_ascend.spec.routing import Routing
from longcat_ascend.spec.sharding import FETCHED_FOR_A_TOKEN, most_selected

# By the number of drafts. 3.11 is the paper's mean, and the two before it are our assumptions.
TOKENS_PER_STEP = (1, 1.85, 2.55, 3.11)
FEWEST_SPLIT_TOKENS = 32  # from here on, attention gains more by a split by tokens than its further weights cost
FEWEST_SHARING_QUERIES = 48  # with fewer, a second attention op and the merge cost more than the shared window saves
_MOST_HEADS = 128  # that the sparse attention op takes
_RUNNER_CALLS = (20, 60)  # outside the graphs, without drafts and with them; counted by `bench`
_EAGER_CALLS_IN_A_LAYER = 90  # likewise
_LARGEST_GRAPH = 1024  # tokens


def window_group(queries_each: int, queries: int, heads: int) -> int:
    """How many of a rank's `queries` read their local window as one, if every request has `queries_each`."""
    if not queries_each or queries < FEWEST_SHARING_QUERIES:
        return 1
    return math.gcd(queries_each, queries, _MOST_HEADS // heads)


@dataclass(frozen=True)
class SpeedEstimate:
    budget: MemoryBudget
    chip: Chip

    def decode_step_ms(self, requests: int, context: int) -> float:
        """`requests` are in the whole engine."""
        engine = self.budget.engine
        own = math.ceil(requests / engine.data_parallel_size)
        return _StepEstimate(self.budget, self.chip, own, 1 + engine.draft_tokens, context).ms()

    def tokens_per_second(self, requests: int, context: int) -> float:
        return (
            1e3 * requests * TOKENS_PER_STEP[self.budget.engine.draft_tokens] / self.decode_step_ms(requests, context)
        )

    def prefill_ms(self, tokens: int, context: int | None = None) -> float:
        """Until the first token of a prompt, whose last `tokens` of `context` are not cached."""
        end, chunk = context or tokens, self.budget.engine.chunk
        sizes = ((start, min(chunk, end - start)) for start in range(end - tokens, end, chunk))
        return sum(_StepEstimate(self.budget, self.chip, 1, size, start + size).ms() for start, size in sizes)

    def stall_ms(self, context: int) -> float:
        """A prompt's longest step. Every other request in the engine gets its next tokens only after it."""
        return self.prefill_ms(min(context, self.budget.engine.chunk), context)

    def reload_ms(self, tokens: int) -> float:
        """To bring a conversation back from the host cache. Each page of each cache is one copy."""
        config, engine, blocks = self.budget.config, self.budget.engine, self._blocks(tokens)
        kv_caches, indexers = 2 * config.num_layers + engine.draft_tokens, config.num_layers + bool(engine.draft_tokens)
        copies = kv_caches * (2 - engine.int8_kv_cache) + indexers * (1 + engine.int8_indexer_cache)
        copy = Work("elementwise", host_bytes=self.budget.block_bytes() / copies)
        return 1e3 * blocks * copies * op_times.seconds(copy, self.chip)

    def handover_ms(self, tokens: int) -> float:
        """For a decoder to pull a conversation's pages from a prefiller on another node."""
        rate = self.chip.links[-1].bytes_per_second * op_times.LINK_EFFICIENCY
        return 1e3 * self._blocks(tokens) * self.budget.block_bytes() / rate

    def _blocks(self, tokens: int) -> int:
        return math.ceil(tokens / self.budget.block_tokens())


class _StepEstimate:
    """On one data-parallel rank: each of `requests` gains `new` tokens, and then holds `context`."""

    def __init__(self, budget: MemoryBudget, chip: Chip, requests: int, new: int, context: int) -> None:
        self.config, self.engine, self.chip = budget.config, budget.engine, chip
        self.requests, self.new, self.context, self.tokens = requests, new, context, requests * new
        self.is_prefill = new > 1 + self.engine.draft_tokens
        self.keys = context - (new - 1) / 2  # that the mean query sees
        self.tp, self.hidden = self.engine.tensor_parallel_size, self.config.hidden_size
        self.split = self.tp if self.tokens >= FEWEST_SPLIT_TOKENS else 1
        self.held = math.ceil(self.tokens / self.split)  # tokens on this rank, between the blocks

    def ms(self) -> float:
        config, drafts = self.config, self.engine.draft_tokens
        parts = [
            (2 * config.num_layers + drafts, self._attention() + self._mlp()),
            (config.num_layers + bool(drafts), self._indexer()),
            (config.num_layers, self._moe()),
            (1 + drafts, [self._linear(self.requests, self.hidden, config.vocab_size / self.tp)]),
            (drafts, [self._linear(self.tokens, 2 * self.hidden / self.tp, self.hidden), *self._reduce()]),
        ]
        device = sum(count * op_times.seconds(work, self.chip) for count, works in parts for work in works)
        calls: float = _RUNNER_CALLS[bool(drafts)]
        if self.tokens > _LARGEST_GRAPH or self.engine.enforce_eager:
            calls += _EAGER_CALLS_IN_A_LAYER * (config.num_layers + drafts / 2)
        host = op_times.python_seconds(self.requests, bool(drafts)) + calls * op_times.MODEL_CALL_SECONDS
        return 1e3 * max(device, host)

    def _attention(self) -> list[Work]:
        config, rank, rows = self.config, self.config.kv_lora_rank, self.held
        heads = config.num_attention_heads * self.split // self.tp
        return [
            *[self._vector(rows, self.hidden)] * 3,  # norms and rope
            self._linear(rows, self.hidden, config.q_lora_rank + rank + config.qk_rope_head_dim, "q_a_proj"),
            self._linear(
                rows, config.q_lora_rank, heads * (config.qk_nope_head_dim + config.qk_rope_head_dim), "q_b_proj"
            ),
            self._linear(rows * heads, config.qk_nope_head_dim, rank, kind="batched matmul"),
            *self._attend(),
            self._linear(rows * heads, rank, config.v_head_dim, kind="batched matmul"),
            self._linear(rows, heads * config.v_head_dim, self.hidden, "o_proj"),
            *(self._exchange("all_gather", self.tokens * rank, self.tp) if self.split > 1 else self._reduce()),
        ]

    def _attend(self) -> list[Work]:
        config, sharing = self.config, self.engine.decode_context_parallel_size
        width, slots = config.kv_lora_rank + config.qk_rope_head_dim, min(self.keys, config.index_topk)
        if sharing == 1:
            return self._read(slots)
        if self.is_prefill and self.context <= FETCHED_FOR_A_TOKEN * self.engine.chunk:  # the pages come to the queries
            row = int8_kv_row_bytes(config) / 2 if self.engine.int8_kv_cache else width
            return [*self._exchange("all_gather", self.context * row, sharing), *self._read(slots)]
        own_slots = min(self.keys / sharing + PAGE, most_selected(config, sharing))
        queries = self.tokens * config.num_attention_heads * width
        return [
            *self._exchange("all_gather", queries, sharing),
            self._sparse_attention(self.tokens, own_slots),
            *self._exchange("all_to_all", 2 * queries, sharing),
            *[self._vector(self.tokens, queries / self.tokens)] * 2,
        ]

    def _read(self, slots: float) -> list[Work]:
        """From a whole KV cache. An eager prefill reads the local window with the dense op, and drafts share it."""
        config, window = self.config, min(self.config.index_local_tokens, slots)
        heads = config.num_attention_heads * self.split // self.tp
        values, group = heads * config.kv_lora_rank, window_group(self.new, self.held, heads)
        if self.is_prefill and self.tokens > _LARGEST_GRAPH and not self.engine.int8_kv_cache:
            near = Work("dense attention", 4 * self.held * values, 5 * self.held * values * window)
            rest = slots - window
        elif not (self.is_prefill or self.engine.enforce_eager) and group > 1:
            near = self._sparse_attention(self.held // group, window)
            rest = min(slots, config.index_topk - config.index_local_tokens)  # the op walks the empty slots too
        else:
            return [self._sparse_attention(self.held, slots)]
        return [near, self._sparse_attention(self.held, rest), self._vector(self.held, 1.5 * values)]

    def _sparse_attention(self, queries: int, slots: float) -> Work:
        parts = min(max(self.chip.cube_cores // queries, 1), 4)  # a few queries share their keys among the cores
        return Work("sparse attention", slots=math.ceil(queries / self.chip.cube_cores) * slots / parts)

    def _indexer(self) -> list[Work]:
        config, row = self.config, self.config.index_head_dim * (1 if self.engine.int8_indexer_cache else 2)
        keys = max(self.keys - config.index_local_tokens, 0)
        return [
            self._linear(self.held, config.q_lora_rank, config.index_n_heads * config.index_head_dim, "indexer.wq_b"),
            *[self._linear(self.held, self.hidden, config.index_head_dim)] * 2,
            *[self._vector(self.held, config.index_topk)] * 4,
            Work("indexer", math.ceil(self.requests / self.split) * keys * row, pairs=self.held * keys),
        ]

    def _mlp(self) -> list[Work]:
        inner = self.config.ffn_hidden_size / self.tp
        return [
            self._vector(self.held, 2 * self.hidden),
            self._linear(self.tokens, self.hidden, 2 * inner, "gate_proj"),
            self._vector(self.tokens, 1.5 * inner),
            self._linear(self.tokens, inner, self.hidden, "down_proj"),
            *self._reduce(),
        ]

    def _moe(self) -> list[Work]:
        config, engine, routing = self.config, self.engine, Routing.of(self.config)
        tokens, held = self.tokens * engine.data_parallel_size, config.n_routed_experts // engine.ranks
        rows, read = routing.rows(tokens, held), routing.experts_read(tokens, held)
        inner, dp, span = config.expert_ffn_hidden_size, engine.data_parallel_size, engine.ranks
        return [
            self._linear(self.held, 2 * self.hidden, routing.choices, kind="float32 matmul"),
            Work("gating", rows=self.held),
            *self._exchange("all_gather", tokens * self.hidden, dp, span),
            Work("routing", 2 * self.hidden * (tokens + rows), rows=tokens),
            self._linear(rows, self.hidden, 2 * inner, "gate_proj", "grouped matmul", read, held),
            self._vector(rows, 1.5 * inner),
            self._linear(rows, inner, self.hidden, "down_proj", "grouped matmul", read, held),
            *[self._vector(tokens, self.hidden)] * 2,
            *self._exchange("reduce_scatter", tokens * self.hidden, dp, span),
        ]

    def _linear(
        self,
        rows: float,
        width: float,
        out: float,
        name: str = "",
        kind: str = "matmul",
        read: float = 1,
        held: int = 0,
    ) -> Work:
        is_int8 = self.engine.weight_format.is_int8(f"model.layers.0.self_attn.0.{name}")
        moved = read * width * out * (1 if is_int8 else 2) + 2 * rows * (width + out)
        return Work(kind, moved, 2 * rows * width * out, "int8" if is_int8 else "bfloat16", groups=held)

    def _vector(self, rows: float, width: float) -> Work:
        return Work("fused vector", 4 * rows * width, rows=rows)

    def _reduce(self) -> list[Work]:
        kinds = ("all_gather", "reduce_scatter") if self.split > 1 else ("all_reduce",)
        return [work for kind in kinds for work in self._exchange(kind, self.tokens * self.hidden, self.tp)]

    def _exchange(self, kind: str, values: float, ranks: int, span: int = 1) -> list[Work]:
        return [Work(kind, message_bytes=2 * values, group_size=ranks, group_span=span)] if ranks > 1 else []
