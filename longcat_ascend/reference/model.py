"""LongCat-Flash-Lite-Sparse in plain torch, from the embedding to the draft head.

Activations are [tokens, features]. Each block can be called alone: without a `batch`, its input is one sequence from
position 0. A `selection` is int32 [tokens, at most index_topk]: the positions that each token attends to, in any
order, padded with -1. Attributes are named as in the checkpoint, so `get_submodule("layers.0.mlps.1")` works.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

from longcat_ascend.maths.ngram import NgramHash
from longcat_ascend.maths.rope import angles
from longcat_ascend.reference.batch import PackedBatch, Segment
from longcat_ascend.reference.matmul import linear
from longcat_ascend.reference.weights import Weights

CHUNK_ELEMENTS = 1 << 22  # the most that a buffer of queries x keys holds


class Block(nn.Module):
    """A part of the model, whose tensors lie under `path` in the checkpoint."""

    def __init__(self, weights: Weights, path: str) -> None:
        super().__init__()
        self.weights = weights
        self.config = weights.config
        self.path = path

    def linear(self, name: str, x: Tensor) -> Tensor:
        return self.weights.linear(f"{self.path}.{name}", x)

    def rms_norm(self, name: str, x: Tensor, eps: float | None = None) -> Tensor:
        unit = functional.rms_norm(x.float(), x.shape[-1:], eps=eps or self.config.rms_norm_eps)
        return unit.to(x.dtype) * self.weights.get(f"{self.path}.{name}.weight")

    def rotate(self, x: Tensor, batch: PackedBatch, first_lane: int) -> Tensor:
        """RoPE on qk_rope_head_dim lanes of [tokens, heads, lanes], in place: adjacent lanes turn as a pair."""
        angle = angles(self.config, batch.positions)[:, None]
        lanes = x.narrow(-1, first_lane, self.config.qk_rope_head_dim)
        pairs = torch.complex(lanes[..., 0::2].float(), lanes[..., 1::2].float())
        lanes.copy_(torch.view_as_real(pairs * torch.complex(angle.cos(), angle.sin())).flatten(-2))
        return x


class Embedding(Block):
    """The mean of a token's own embedding and those of the n-grams that end in it."""

    word_weight = 1

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, "model")
        self.hash = NgramHash(self.config)

    def forward(self, token_ids: Tensor, batch: PackedBatch | None = None) -> Tensor:
        batch = batch or PackedBatch.whole(len(token_ids))
        windows = torch.cat([self._windows(token_ids, segment) for segment in batch.segments])
        word = self.weights.rows("model.embed_tokens.weight", token_ids)
        total = word * self.word_weight
        for table, rows in enumerate(self.hash(windows).T):
            ngram = self.weights.rows(f"model.oe_embed_tokens{table}.weight", rows)
            total += self.linear(f"oe_embed_proj{table}", ngram)
        return torch.where(self.hash.is_ignored(token_ids), word, total / (1 + self.config.ngram_tables))

    def _windows(self, token_ids: Tensor, segment: Segment) -> Tensor:
        """Each token and those before it, newest first, with 0 before the start."""
        history = segment.write_cache("token_ids", token_ids)
        earlier = segment.positions[:, None] - torch.arange(self.config.oe_neighbor_num)
        return history[earlier.clamp(min=0)] * (earlier >= 0)


class Indexer(Block):
    """Chooses the index_topk positions that a token attends to: the first few, the latest, and the best scored."""

    def forward(self, x: Tensor, query_latent: Tensor, batch: PackedBatch | None = None) -> Tensor:
        config, batch = self.config, batch or PackedBatch.whole(len(x))
        new_keys = self._keys(x, batch)
        keys = [
            segment.write_cache(self.path, new_keys) for segment in batch.segments
        ]  # later tokens need them, scored or not
        longest = max(segment.stop for segment in batch.segments)
        everything = torch.arange(min(longest, config.index_topk), dtype=torch.int32)
        selection = torch.where(everything <= batch.positions[:, None], everything, -1)
        if longest > config.index_topk:
            queries, gates = self._queries(x, query_latent, batch)
            for segment, known in zip(batch.segments, keys, strict=True):
                for chunk in segment.chunks(_chunk_size(config.index_n_heads * segment.stop)):
                    if chunk.stop > config.index_topk:
                        scores = _index_scores(queries[chunk.rows], gates[chunk.rows], known[: chunk.stop])
                        selection[chunk.rows] = self.select(scores, chunk.positions)
        return selection

    def scores(self, x: Tensor, query_latent: Tensor, rows: Tensor | slice) -> Tensor:
        """float32 [rows, tokens]: how some rows of one sequence rate every position, before any masking."""
        batch = PackedBatch.whole(len(x))
        queries, gates = self._queries(x, query_latent, batch)
        return _index_scores(queries[rows], gates[rows], self._keys(x, batch))

    def select(self, scores: Tensor, positions: Tensor) -> Tensor:
        """The selection of the tokens at `positions`, given their scores."""
        candidates = torch.arange(scores.shape[1])
        distance = positions[:, None] - candidates
        forced = (candidates < self.config.index_init_tokens) | (distance < self.config.index_local_tokens)
        scores = scores.masked_fill(forced, torch.inf).masked_fill_(distance < 0, -torch.inf)
        chosen = scores.topk(min(self.config.index_topk, len(candidates)), sorted=False).indices
        return torch.where(chosen <= positions[:, None], chosen, -1).int()

    def _keys(self, x: Tensor, batch: PackedBatch) -> Tensor:
        keys = self.rms_norm("k_norm", self.linear("wk", x), self.config.index_norm_eps)
        return self.rotate(keys[:, None], batch, first_lane=0)[:, 0].float()

    def _queries(self, x: Tensor, query_latent: Tensor, batch: PackedBatch) -> tuple[Tensor, Tensor]:
        heads, width = self.config.index_n_heads, self.config.index_head_dim
        queries = self.rotate(self.linear("wq_b", query_latent).view(-1, heads, width), batch, first_lane=0)
        gates = self.linear("weights_proj", x.float()) * (heads * width) ** -0.5
        return queries.float(), gates


def _index_scores(queries: Tensor, gates: Tensor, keys: Tensor) -> Tensor:
    """score(t, s) = sum over heads h of gate(t, h) * relu(query(t, h) . key(s))"""
    return (gates[:, None] @ (queries @ keys.T).relu_())[:, 0]


class Attention(Block):
    """Multi-head latent attention over the selected positions. All heads share one cached latent per token."""

    def __init__(self, weights: Weights, path: str, has_indexer: bool) -> None:
        super().__init__(weights, path)
        if has_indexer:
            self.indexer = Indexer(weights, f"{path}.indexer")

    def forward(
        self, x: Tensor, selection: Tensor | None = None, batch: PackedBatch | None = None
    ) -> tuple[Tensor, Tensor]:
        """The output, and the selection: the given one, or else the indexer's."""
        config, batch = self.config, batch or PackedBatch.whole(len(x))
        query_latent = self.query_latent(x)
        if selection is None:
            selection = self.indexer(x, query_latent, batch)
        queries = self.linear("q_b_proj", query_latent).view(len(x), config.num_attention_heads, -1) * config.q_scale
        queries = self.rotate(queries, batch, first_lane=config.qk_nope_head_dim)

        rank = config.kv_lora_rank
        entries = self.linear("kv_a_proj_with_mqa", x)  # [latent | rotary key], as the cache holds it
        entries[:, :rank] = self.rms_norm("kv_a_layernorm", entries[:, :rank]) * config.kv_scale
        entries = self.rotate(entries[:, None], batch, first_lane=rank)[:, 0]

        up = self.weights.get(f"{self.path}.kv_b_proj.weight").view(config.num_attention_heads, -1, rank)
        heads = []
        for segment in batch.segments:
            attend = self._attend_expanded if self._expanding_is_cheaper(segment) else self._attend_absorbed
            heads += attend(queries, segment.write_cache(self.path, entries), up, selection, segment)
        return self.linear("o_proj", torch.cat(heads).flatten(1)), selection

    def query_latent(self, x: Tensor) -> Tensor:
        return self.rms_norm("q_a_layernorm", self.linear("q_a_proj", x))

    def _attend_expanded(
        self, queries: Tensor, cache: Tensor, up: Tensor, selection: Tensor, segment: Segment
    ) -> list[Tensor]:
        """The definition: make each head's keys and values from the latents, and mask what is not selected."""
        config = self.config
        latents, rotary_keys = cache.split([config.kv_lora_rank, config.qk_rope_head_dim], dim=-1)
        expanded = linear(latents, up.flatten(0, 1)).view(len(cache), len(up), -1).transpose(0, 1)
        keys, values = expanded.split([config.qk_nope_head_dim, config.v_head_dim], dim=-1)
        keys = torch.cat([keys, rotary_keys.expand(len(up), -1, -1)], dim=-1)
        # torch's fused attention wants values as wide as keys.
        values = functional.pad(values, (0, max(keys.shape[-1] - config.v_head_dim, 0)))
        outputs = []
        for chunk in segment.chunks(min(_chunk_size(segment.stop), 256)):  # a short chunk skips more of the future
            selected = torch.zeros(chunk.stop - chunk.start, 1 + segment.stop, dtype=torch.bool)
            selected.scatter_(1, selection[chunk.rows].long() + 1, True)  # the padding lands in column 0
            output = functional.scaled_dot_product_attention(
                queries[None, chunk.rows].transpose(1, 2),
                keys[None, :, : chunk.stop],
                values[None, :, : chunk.stop],
                attn_mask=selected[:, 1 : 1 + chunk.stop],
                scale=config.softmax_scale,
            )
            outputs.append(output[0, :, :, : config.v_head_dim].transpose(0, 1))
        return outputs

    def _attend_absorbed(
        self, queries: Tensor, cache: Tensor, up: Tensor, selection: Tensor, segment: Segment
    ) -> list[Tensor]:
        """The same sums in another order: carry the query into latent space, and touch only the selected entries."""
        config = self.config
        key_up, value_up = up.split([config.qk_nope_head_dim, config.v_head_dim], dim=1)
        outputs = []
        for chunk in segment.chunks(_chunk_size(selection.shape[1] * cache.shape[1])):
            plain, rotary = queries[chunk.rows].split([config.qk_nope_head_dim, config.qk_rope_head_dim], dim=-1)
            query = torch.cat([torch.einsum("thn,hnr->thr", plain, key_up), rotary], dim=-1)
            entries = functional.embedding(selection[chunk.rows].clamp(min=0), cache)
            scores = (query @ entries.mT).float() * config.softmax_scale
            attention = scores.masked_fill_(selection[chunk.rows, None] < 0, -torch.inf).softmax(dim=-1)
            latents = attention.to(cache.dtype) @ entries[..., : config.kv_lora_rank]
            outputs.append(torch.einsum("thr,hvr->thv", latents, value_up))
        return outputs

    def _expanding_is_cheaper(self, segment: Segment) -> bool:
        """It is for a prompt, unless that is far longer than index_topk; it is not for decoding."""
        return segment.stop <= min(8 * (segment.stop - segment.start), 4 * self.config.index_topk)


def _chunk_size(elements_per_row: int) -> int:
    return max(CHUNK_ELEMENTS // elements_per_row, 1)


class Mlp(Block):
    def forward(self, x: Tensor) -> Tensor:
        return self.linear("down_proj", self.inner(x))

    def inner(self, x: Tensor) -> Tensor:
        return functional.silu(self.linear("gate_proj", x), inplace=True).mul_(self.linear("up_proj", x))


class ExpertChoice(NamedTuple):
    experts: Tensor  # [tokens, moe_topk]; from n_routed_experts up, an identity expert
    weights: Tensor  # float32 [tokens, moe_topk]


class Router(Block):
    """The bias steers the choice of experts but not their weights, which are not renormalised."""

    def forward(self, x: Tensor) -> ExpertChoice:
        probabilities = self.probabilities(x)
        experts = (probabilities + self.bias).topk(self.config.moe_topk).indices
        return ExpertChoice(experts, probabilities.gather(1, experts) * self.config.routed_scaling_factor)

    def probabilities(self, x: Tensor) -> Tensor:
        return self.linear("classifier", x.float()).softmax(dim=-1)

    @property
    def bias(self) -> Tensor:
        return self.weights.get(f"{self.path}.e_score_correction_bias", torch.float32)


class Moe(Block):
    """A weighted sum of experts, of which the last zero_expert_num return their input and cost nothing."""

    def __init__(self, weights: Weights, path: str) -> None:
        super().__init__(weights, path)
        self.router = Router(weights, f"{path}.router")
        self.experts = nn.ModuleList(Mlp(weights, f"{path}.experts.{e}") for e in range(self.config.n_routed_experts))

    def forward(self, x: Tensor, routing: tuple[Tensor, Tensor] | None = None) -> Tensor:
        experts, weights = routing or self.router(x)
        is_identity = experts >= len(self.experts)
        total = x * (weights * is_identity).sum(dim=-1, keepdim=True)
        if (scale := f"{self.path}.identity_scale") in self.weights.checkpoint.stored:
            total *= self.weights.get(scale)  # `quantize` has divided x by it
        for expert in experts[~is_identity].unique().tolist():
            rows, slots = torch.where(experts == expert)
            total.index_add_(0, rows, self.experts[expert](x[rows]) * weights[rows, slots, None])
        return total.to(x.dtype)


class Layer(Block):
    """Two attentions and two MLPs. The MoE is a shortcut: it leaves after the first attention and joins at the end."""

    def __init__(self, weights: Weights, path: str) -> None:
        super().__init__(weights, path)
        self.self_attn = nn.ModuleList(Attention(weights, f"{path}.self_attn.{i}", has_indexer=i == 0) for i in (0, 1))
        self.mlps = nn.ModuleList(Mlp(weights, f"{path}.mlps.{i}") for i in (0, 1))
        self.mlp = Moe(weights, f"{path}.mlp")

    def forward(self, hidden: Tensor, batch: PackedBatch | None = None) -> Tensor:
        attended, selection = self.self_attn[0](self.rms_norm("input_layernorm.0", hidden), None, batch)
        hidden = hidden + attended
        x = self.rms_norm("post_attention_layernorm.0", hidden)
        shortcut = self.mlp(x)
        hidden = hidden + self.mlps[0](x)

        attended, _ = self.self_attn[1](self.rms_norm("input_layernorm.1", hidden), selection, batch)
        hidden = hidden + attended
        return hidden + self.mlps[1](self.rms_norm("post_attention_layernorm.1", hidden)) + shortcut


class MtpLayer(Block):
    def __init__(self, weights: Weights, path: str) -> None:
        super().__init__(weights, path)
        self.self_attn = Attention(weights, f"{path}.self_attn", has_indexer=True)
        self.transformer_layer = nn.ModuleDict({"mlp": Mlp(weights, f"{path}.transformer_layer.mlp")})

    def forward(
        self, embedded: Tensor, previous: Tensor, selection: Tensor | None = None, batch: PackedBatch | None = None
    ) -> tuple[Tensor, Tensor]:
        both = torch.cat([self.rms_norm("enorm.m", embedded), self.rms_norm("hnorm.m", previous)], dim=-1)
        hidden = self.linear("eh_proj", both)
        attended, selection = self.self_attn(self.rms_norm("input_layernorm", hidden), selection, batch)
        hidden = hidden + attended
        return hidden + self.transformer_layer["mlp"](self.rms_norm("post_attention_layernorm", hidden)), selection


class Mtp(Block):
    """One draft step. Row r of step s takes token r + s + 1 and the previous step's row r, and predicts the next token.

    The steps share their weights and the first step's selection, but each has a cache of its own.
    """

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, "model.mtp")
        self.layers = nn.ModuleList([MtpLayer(weights, "model.mtp.layers.0")])

    def forward(
        self, token_ids: Tensor, previous: Tensor, selection: Tensor | None = None, batch: PackedBatch | None = None
    ) -> tuple[Tensor, Tensor]:
        """The normed output, and the selection. For the first step, `previous` is the main model's normed output."""
        hidden, selection = self.layers[0](self.embed(token_ids), previous, selection, batch)
        return self.rms_norm("norm", hidden), selection

    def embed(self, token_ids: Tensor) -> Tensor:
        return self.weights.rows("model.embed_tokens.weight", token_ids)  # the main table, with no n-grams


class Model(Block):
    """logits = lm_head(norm(layers(embedding(tokens)))). `runner.py` walks these parts."""

    def __init__(self, weights: Weights) -> None:
        super().__init__(weights, "model")
        self.embedding = Embedding(weights)
        self.layers = nn.ModuleList(Layer(weights, f"model.layers.{i}") for i in range(self.config.num_layers))
        self.mtp = Mtp(weights)

    def norm(self, hidden: Tensor) -> Tensor:
        return self.rms_norm("norm", hidden)

    def lm_head(self, normed: Tensor) -> Tensor:
        return linear(normed, self.weights.get("lm_head.weight"))
