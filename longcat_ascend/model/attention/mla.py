"""Sparse multi-head latent attention, with kv_b_proj absorbed into the query and the output."""

from functools import partial
from typing import cast

import torch_npu
from torch import Tensor, nn

from longcat_ascend.model.attention.indexer import Indexer
from longcat_ascend.model.attention.kv_cache import FloatKVCache, Int8KVCache, KVCache, Query
from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.attention.rope import Rotation, rotate
from longcat_ascend.model.attention.spread import Selection
from longcat_ascend.model.attention.step import Step
from longcat_ascend.model.layers import Norm
from longcat_ascend.model.linear import Quantized, Rows, linear, quantize
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import Shard
from longcat_ascend.model.streams import MOST_QUERIES, on_side_stream

_INDEXER_SHARE = 1 / 6  # of the cores, for its keys and gates. Their small ops then take about as long as the prolog


class Heads(nn.Module):
    """The weights of some heads, or of all."""

    def __init__(self, context: LoadContext, at: str, shard: Shard, for_prolog: bool) -> None:
        super().__init__()
        config, self.for_prolog = context.config, for_prolog
        heads, nope, value = config.num_attention_heads, config.qk_nope_head_dim, config.v_head_dim
        self.widths = [nope, config.qk_rope_head_dim]
        self.q_b_proj = linear(context, f"{at}.q_b_proj", rows=shard.of(heads * sum(self.widths)), tiled=for_prolog)
        kv_b = context.read(f"{at}.kv_b_proj.weight", shard.of(heads * (nope + value))).unflatten(0, (-1, nope + value))
        self.key_up, self.value_up = kv_b[:, :nope].contiguous(), kv_b[:, nope:].mT.contiguous()
        self.o_proj = linear(context, f"{at}.o_proj", columns=shard.of(heads * value))

    def query(self, latent: Tensor, rope: Rotation) -> Query:
        plain, rotary = self.q_b_proj(latent).view(len(latent), len(self.key_up), -1).split(self.widths, dim=-1)
        return Query(_per_head(plain.contiguous(), self.key_up), rotate(rotary, rope))

    def output(self, mixed: Tensor) -> Tensor:
        return self.o_proj(_per_head(mixed, self.value_up).flatten(1))


class Attention(nn.Module):
    """`caches` is more than one where the same weights serve several MTP steps."""

    def __init__(self, context: LoadContext, at: str, has_indexer: bool, caches: int = 1) -> None:
        super().__init__()
        config, use_prolog = context.config, _takes_prolog(context, at)
        self.q_a_proj = linear(context, f"{at}.q_a_proj", tiled=use_prolog)
        self.kv_a_proj = linear(context, f"{at}.kv_a_proj_with_mqa", tiled=use_prolog)
        self.q_a_layernorm = Norm(context, f"{at}.q_a_layernorm", scale=config.q_scale)
        self.kv_a_layernorm = Norm(context, f"{at}.kv_a_layernorm", scale=config.kv_scale)
        self.own_heads = Heads(context, at, context.tp_shard, use_prolog)
        needs_all = context.kernels.split_tokens and context.tp_shard.count > 1
        self.all_heads = Heads(context, at, Shard(), for_prolog=False) if needs_all else self.own_heads
        self.indexer = Indexer(context, f"{at}.indexer") if has_indexer else None
        self.may_overlap = context.kernels.second_stream
        cache_class = Int8KVCache if context.engine.int8_kv_cache else FloatKVCache
        self.caches = nn.ModuleList(cache_class(context, f"{at}.cache_{number}") for number in range(caches))

    def batch(self) -> PagedBatch | None:
        return cast(KVCache, self.caches[0]).rows.batch()

    def forward(
        self, x: Tensor, step: Step, selection: Selection | None = None, cache: int = 0
    ) -> tuple[Tensor, Selection]:
        """The output for the rows that this rank holds, and the selection: the given one, else the indexer's."""
        spread, kv_cache = step.spread, cast(KVCache, self.caches[cache])
        heads = self.all_heads if spread.has_all_heads else self.own_heads
        project = self._prolog if heads.for_prolog else self._separate_ops
        x = spread.enter(x)
        if selection is None:
            assert self.indexer is not None
            overlaps = self.may_overlap and len(x) <= MOST_QUERIES and not spread.has_all_heads  # else keys cross ranks
            with on_side_stream(partial(self.indexer.write_cache, x, step), _INDEXER_SHARE * overlaps) as gates:
                query, latent = project(x, heads, kv_cache, step)
            selection = spread.select(self.indexer(latent, gates, step))
        else:
            query, _ = project(x, heads, kv_cache, step)
        return spread.leave(heads.output(spread.attend(kv_cache, query, selection))), selection

    def _prolog(self, x: Tensor, heads: Heads, kv_cache: KVCache, step: Step) -> tuple[Query, Rows]:
        """Both projections, both norms, rope, the absorption and the cache write, in one op."""
        options = kv_cache.prolog_arguments()
        if is_int8 := self.q_a_proj.scales is not None:
            x, scales = quantize(x)
            options |= {"weight_quant_mode": 2, "dequant_scale_x": scales[:, None]}
            for name, projection in (("dq", self.q_a_proj), ("uq_qr", heads.q_b_proj), ("dkv_kr", self.kv_a_proj)):
                assert projection.scales is not None
                options[f"dequant_scale_w_{name}"] = projection.scales[None]
        absorbed, rotary, _, latent, latent_scales = torch_npu.npu_mla_prolog_v3(
            token_x=x,
            weight_dq=self.q_a_proj.weight,
            weight_uq_qr=heads.q_b_proj.weight,
            weight_uk=heads.key_up,
            weight_dkv_kr=self.kv_a_proj.weight,
            rmsnorm_gamma_cq=self.q_a_layernorm.gain,
            rmsnorm_gamma_ckv=self.kv_a_layernorm.gain,
            rmsnorm_epsilon_cq=self.q_a_layernorm.epsilon,
            rmsnorm_epsilon_ckv=self.kv_a_layernorm.epsilon,
            rope_sin=step.key_rope.sin,
            rope_cos=step.key_rope.cos,
            cache_index=step.slots,
            cache_mode="PA_BSND",
            query_norm_flag=self.indexer is not None,
            **options,
        )
        return Query(absorbed, rotary), Quantized(latent, latent_scales.view(-1)) if is_int8 else latent

    def _separate_ops(self, x: Tensor, heads: Heads, kv_cache: KVCache, step: Step) -> tuple[Query, Rows]:
        """The query, and its latent for the indexer."""
        kv_cache.write(step.spread.gather(self.kv_a_proj(x)), self.kv_a_layernorm, step.key_rope, step.slots)
        latent = self.q_a_layernorm(self.q_a_proj(x))
        return heads.query(latent, step.query_rope), latent


def _takes_prolog(context: LoadContext, at: str) -> bool:
    """Its three projections must all be int8 or all float, and only int8 ones can write an int8 cache."""
    modules = ("q_a_proj", "q_b_proj", "kv_a_proj_with_mqa")
    kinds = {context.checkpoint.weight_format.is_int8(f"{at}.{module}") for module in modules}
    return context.kernels.prolog and (kinds == {True} or (kinds == {False} and not context.engine.int8_kv_cache))


def _per_head(x: Tensor, weights: Tensor) -> Tensor:
    """[T, heads, in] by [heads, in, out]."""
    return torch_npu.npu_transpose_batchmatmul(x, weights, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))
