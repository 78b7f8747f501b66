"""The launches of Huawei's recipe for the dense Lite, described as a trace.

The source is cann-recipes-infer at fbc225d, models/longcat_flash_lite. Its runner times the forward pass and the head
between two device syncs, so input preparation and sampling are not here. Its graph compiler fuses some of these ops.
"""

from dataclasses import dataclass, replace
from typing import Any

import torch

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.emulator.formats import ND
from longcat_ascend.emulator.trace import Event, Kind, Operand

_BF16, _F32, _I8, _I64 = torch.bfloat16, torch.float32, torch.int8, torch.int64
_SHIFT_OPS = 18  # to find the token n places back, stopping at an EOS
DATA_PARALLEL_SIZE = 2  # with expert parallel
_CORE_LIMITS = ((16, 32), (8, 16))  # cube and vector cores, of the main stream and the MoE's


@dataclass(frozen=True)
class Recipe:
    devices: int = 8
    batch: int = 1
    context: int = 4096
    prefill: bool = False  # of the whole context, always eager
    graph: bool = True
    embedding_in_graph: bool = True
    prolog: bool = True
    expert_parallel: bool = False  # with two data-parallel ranks, and the dense MLPs whole on each device
    w8a8: bool = False  # the MLPs and the experts
    second_stream: bool = False  # for the MoE, in a graph

    def events(self, config: LongcatConfig) -> list[Event]:
        return _Writer(self, config).step()


def _t(*shape: int, dtype: torch.dtype = _BF16, name: str = "", strided: bool = False) -> Operand:
    return Operand(name, shape, dtype, not strided, ND)


class _Writer:
    def __init__(self, recipe: Recipe, config: LongcatConfig) -> None:
        self.recipe, self.config, self.hidden = recipe, config, config.hidden_size
        data_parallel = DATA_PARALLEL_SIZE if recipe.expert_parallel else 1
        self.split = recipe.devices // data_parallel
        self.requests = recipe.batch // data_parallel
        self.new = recipe.context if recipe.prefill else 1
        self.tokens = self.requests * self.new
        self.splits_tokens = recipe.expert_parallel and recipe.prefill  # outside attention
        self.own_tokens = self.tokens // self.split if self.splits_tokens else self.tokens
        self.events: list[Event] = []
        self.label, self.stream, self.in_graph, self.is_limited = "", 0, False, False

    def step(self) -> list[Event]:
        recipe, config = self.recipe, self.config
        if recipe.embedding_in_graph:
            self._enter_graph()
        self._embedding()
        self._enter_graph()
        self.label = "model"
        self._small(2, self.tokens * config.qk_rope_head_dim)  # cos and sin
        for number in range(config.num_layers):
            self._layer(f"model.layers.{number}")
        self.label = "head"
        self._vector("npu_rms_norm", _t(self.own_tokens, self.hidden))
        self._linear(self.requests, self.hidden, config.vocab_size // recipe.devices)
        self._collective("all_gather", recipe.devices, self.requests * config.vocab_size)
        self._emit("sync", "device")
        return self.events

    def _enter_graph(self) -> None:
        if self.recipe.graph and not self.recipe.prefill and not self.in_graph:
            self._emit("replay", "graph")
            self.in_graph = True

    def _embedding(self) -> None:
        config, tokens, x = self.config, self.tokens, _t(self.tokens, self.hidden)
        self.label = "model.embed_tokens"
        self._lookup(self.hidden, 1 if self.recipe.expert_parallel else self.recipe.devices)
        self.label = "model.embedding"
        self._vector("clone", x)
        self._small(3 + _SHIFT_OPS * (config.oe_neighbor_num - 1), tokens)  # three keep the last tokens
        for table in range(config.ngram_tables):
            self._small(2 + 2 * (1 + table // config.oe_split_num), tokens)  # the hash
            self._lookup(config.ngram_width, self.recipe.devices)
            self._linear(tokens, config.ngram_width, self.hidden)
            self._vector("add", x, x)
        self._vector("div", x)

    def _lookup(self, width: int, devices: int) -> None:
        """Each device holds a range of rows, and masks the ids outside it."""
        rows, ids, mask = _t(self.tokens, width), _t(self.tokens, dtype=_I64), _t(self.tokens, dtype=torch.bool)
        if devices > 1:
            self._small(4, self.tokens)
            self._vector("mul", ids, mask)
        self._emit("kernel", "embedding", [rows, ids], [rows])
        if devices > 1:
            self._vector("mul", rows, mask)
            self._collective("all_reduce", devices, self.tokens * width)

    def _layer(self, at: str) -> None:
        x = _t(self.own_tokens, self.hidden)
        for half in (0, 1):
            self.label = at
            self._norm(x, adds=half == 1)
            self.label = f"{at}.self_attn.{half}"
            self._attention()
            self.label = at
            self._norm(x, adds=True)
            if half == 0:
                self.label = f"{at}.mlp"
                self._hand_over(0, int(self.recipe.second_stream))
                self.is_limited = self.recipe.second_stream
                self._moe()
                self.stream = 0
            self.label = f"{at}.mlps.{half}"
            self._mlp()
        self.label, self.is_limited = at, False
        self._hand_over(int(self.recipe.second_stream), 0)
        self._vector("add", x, x)
        self._vector("add", x, x)

    def _norm(self, x: Operand, adds: bool) -> None:
        self._emit("kernel", "npu_add_rms_norm" if adds else "npu_rms_norm", [x] * (1 + adds), [x] * (1 + adds))

    def _attention(self) -> None:
        config, tokens, heads = self.config, self.tokens, self.config.num_attention_heads // self.split
        rank, nope, value = config.kv_lora_rank, config.qk_nope_head_dim, config.v_head_dim
        if self.splits_tokens:
            self._collective("all_gather", self.split, tokens * self.hidden)
        if self.recipe.prefill:  # keys and values are expanded for each head
            self._projections(heads)
            self._vector("mul", _t(tokens, rank))
            self._linear(tokens, rank, heads * nope)
            self._linear(tokens, rank, heads * value)
            for width in (config.qk_rope_head_dim, config.qk_rope_head_dim, nope):
                self._vector("clone", _t(tokens, heads, width))
            self._attend(heads, nope, heads, value)
        else:
            if self.recipe.prolog:
                self._prolog(heads)
            else:
                self._projections(heads)
                self._per_head(heads, nope, rank)
            self._vector("mul", _t(tokens, heads, rank))
            self._attend(heads, rank, 1, rank)
            self._vector("mul", _t(tokens, heads, rank))
            self._per_head(heads, rank, value)
        self._linear(tokens, heads * value, self.hidden)
        self._collective("reduce_scatter" if self.splits_tokens else "all_reduce", self.split, tokens * self.hidden)

    def _projections(self, heads: int) -> None:
        config, tokens, nope, rope = (
            self.config,
            self.tokens,
            self.config.qk_nope_head_dim,
            self.config.qk_rope_head_dim,
        )
        self._linear(tokens, self.hidden, config.q_lora_rank)
        self._vector("npu_rms_norm", _t(tokens, config.q_lora_rank))
        self._linear(tokens, config.q_lora_rank, heads * (nope + rope))
        self._vector("mul", _t(tokens, heads, nope, strided=True))
        self._vector("mul", _t(tokens, heads, rope, strided=True))
        self._vector("npu_interleave_rope", _t(tokens, heads, rope, strided=tokens > 1))
        self._linear(tokens, self.hidden, config.kv_lora_rank + rope)
        self._emit("kernel", "npu_kv_rmsnorm_rope_cache", [_t(tokens, config.kv_lora_rank + rope, name="kv")])

    def _prolog(self, heads: int) -> None:
        config, rank, nope = self.config, self.config.kv_lora_rank, self.config.qk_nope_head_dim
        row = rank + config.qk_rope_head_dim
        inputs = [
            _t(self.tokens, self.hidden, name="token_x"),
            _t(self.hidden, config.q_lora_rank, name="weight_dq"),
            _t(config.q_lora_rank, heads * (nope + config.qk_rope_head_dim), name="weight_uq_qr"),
            _t(heads, nope, rank, name="weight_uk"),
            _t(self.hidden, row, name="weight_dkv_kr"),
            _t(1, row, name="kv_cache"),
        ]
        self._emit("kernel", "npu_mla_prolog_v3", inputs, [_t(self.tokens, heads, row)])

    def _attend(self, heads: int, width: int, key_heads: int, value: int) -> None:
        rope, requests = self.config.qk_rope_head_dim, range(1, self.requests + 1)
        inputs = [
            _t(self.tokens, heads, width + rope, name="query"),
            _t(key_heads, width + rope, name="key"),
            _t(key_heads, value, name="value"),
        ]
        options = {
            "actual_seq_lengths": [self.new * n for n in requests],
            "actual_seq_lengths_kv": [self.recipe.context * n for n in requests],
            "num_key_value_heads": key_heads,
            "sparse_mode": 3,
        }
        self._emit("kernel", "npu_fused_infer_attention_score", inputs, [_t(self.tokens, heads, value)], **options)

    def _mlp(self) -> None:
        split, tokens = 1 if self.recipe.expert_parallel else self.split, self.own_tokens
        inner, dtype = self.config.ffn_hidden_size // split, _I8 if self.recipe.w8a8 else _BF16
        if self.recipe.w8a8:
            self._vector("npu_dynamic_quant", _t(tokens, self.hidden))
        self._linear(tokens, self.hidden, 2 * inner, dtype)
        self._emit("kernel", "npu_swiglu", [_t(tokens, 2 * inner)], [_t(tokens, inner, dtype=dtype)])
        self._linear(tokens, inner, self.hidden, dtype)
        self._collective("all_reduce", split, tokens * self.hidden)

    def _moe(self) -> None:
        config, recipe, tokens = self.config, self.recipe, self.own_tokens
        picks, scores = tokens * config.moe_topk, config.n_routed_experts + config.zero_expert_num
        x, rows = _t(tokens, self.hidden), _t(picks, self.hidden)
        self._emit("kernel", "copy_", [x], [_t(tokens, self.hidden, dtype=_F32)])
        self._linear(tokens, self.hidden, scores, _F32)
        self._vector("npu_moe_gating_top_k", _t(tokens, scores, dtype=_F32))
        if recipe.expert_parallel and not recipe.prefill:  # two fused ops send the rows and bring them back
            self._collective("all_to_all", recipe.devices, picks * self.hidden)
            self._experts(picks)
            self._collective("all_to_all", recipe.devices, picks * self.hidden)
            return
        choices = _t(picks, dtype=torch.int32, name="expert_idx")
        self._small(9, picks)  # masks and weights, for the real and the identity experts
        self._emit("kernel", "npu_moe_init_routing_v2", [replace(x, name="x"), choices], [rows])
        if recipe.expert_parallel:
            self._collective("all_to_all", recipe.devices, config.n_routed_experts)
            self._small(8, picks)  # counts for the host, and the order back
            self._emit("sync", "counts")
            self._collective("all_to_all", recipe.devices, picks * self.hidden)
            self._vector("npu_moe_re_routing", rows)
            self._experts(picks)
            self._emit("kernel", "index_select", [rows, _t(picks, dtype=_I64)], [rows])
            self._collective("all_to_all", recipe.devices, picks * self.hidden)
        else:
            self._experts(picks)
        self._emit("kernel", "npu_moe_finalize_routing", [rows], [x])
        self._collective("all_reduce", 1 if recipe.expert_parallel else recipe.devices, tokens * self.hidden)
        self._vector("mul", x)
        self._vector("add", x, x)

    def _experts(self, received: int) -> None:
        config, recipe = self.config, self.recipe
        held, inner = config.n_routed_experts, config.expert_ffn_hidden_size
        held, inner = (held // recipe.devices, inner) if recipe.expert_parallel else (held, inner // recipe.devices)
        rows, dtype = recipe.batch * self.new * config.moe_topk, _I8 if recipe.w8a8 else _BF16

        def grouped(width: int, out: int) -> None:
            inputs = [_t(rows, width, dtype=dtype, name="x"), _t(held, width, out, dtype=dtype, name="weight")]
            self._emit("kernel", "npu_grouped_matmul", inputs, [_t(rows, out)])

        if recipe.w8a8:
            self._vector("npu_dynamic_quant", _t(received, self.hidden))
        grouped(self.hidden, 2 * inner)
        self._emit("kernel", "npu_swiglu", [_t(received, 2 * inner)], [_t(received, inner, dtype=dtype)])
        grouped(inner, self.hidden)

    def _linear(self, tokens: int, width: int, out: int, dtype: torch.dtype = _BF16) -> None:
        inputs = [_t(tokens, width, dtype=dtype, name="self"), _t(width, out, dtype=dtype, name="mat2")]
        self._emit("kernel", "mm", inputs, [_t(tokens, out)])

    def _per_head(self, heads: int, width: int, out: int) -> None:
        inputs = [_t(heads, self.tokens, width, name="input"), _t(heads, width, out, name="weight")]
        self._emit("kernel", "npu_transpose_batchmatmul", inputs, [_t(self.tokens, heads, out)])

    def _vector(self, name: str, first: Operand, *others: Operand) -> None:
        self._emit("kernel", name, [first, *others], [replace(first, contiguous=True)])

    def _small(self, count: int, elements: int) -> None:
        for _ in range(count):
            self._vector("add", _t(elements, dtype=_I64))

    def _collective(self, name: str, devices: int, elements: int) -> None:
        if devices > 1:
            self._emit("collective", name, bytes=elements * _BF16.itemsize, group_size=devices, group_span=devices)

    def _hand_over(self, source: int, target: int) -> None:
        """Go on in the target stream, after what the source stream has been given."""
        if source != target:
            event, self.stream = len(self.events), source
            self._emit("record", "event", event=event)
            self.stream = target
            self._emit("wait", "event", event=event)

    def _emit(self, kind: Kind, name: str, inputs: Any = (), outputs: Any = (), **scalars: Any) -> None:
        cores = _CORE_LIMITS[self.stream] if self.is_limited else None
        self.events.append(
            Event(kind, name, self.stream, self.in_graph, (self.label,), tuple(inputs), tuple(outputs), scalars, cores)
        )
