"""Sparse multi-head latent attention, with kv_b_proj absorbed into the query and the output."""

from typing import NamedTuple, cast

import torch
import torch_npu
from torch import nn

from longcat_ascend.model.attention.indexer import Indexer
from longcat_ascend.model.attention.kv_cache import FloatKVCache, Int8KVCache, KVCache, rotate
from longcat_ascend.model.attention.paged_cache import PagedBatch
from longcat_ascend.model.attention.step import Step
from longcat_ascend.model.layers import Linear, Norm, Quantized, quantize
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.streams import SideStream


class Queries(NamedTuple):
    absorbed: torch.Tensor  # [T, heads, kv_lora_rank]
    rotary: torch.Tensor  # [T, heads, qk_rope_head_dim]
    latent: torch.Tensor | Quantized  # [T, q_lora_rank], for the indexer


class Attention(nn.Module):
    """This rank's heads. `caches` is more than one where the same weights serve several MTP steps."""

    def __init__(self, context: LoadContext, at: str, has_indexer: bool, caches: int = 1) -> None:
        super().__init__()
        config, shard = context.config, context.tp_shard
        heads, nope, value = config.num_attention_heads, config.qk_nope_head_dim, config.v_head_dim
        self.head_split = [nope, config.qk_rope_head_dim]
        self.overlap = context.kernels.second_stream
        # The prolog writes an int8 cache only from int8 weights.
        self.use_prolog = context.kernels.prolog and (
            context.checkpoint.weight_format.is_int8(f"{at}.q_a_proj") or not context.engine.int8_kv_cache
        )

        self.q_a_proj = Linear(context, f"{at}.q_a_proj", tiled=self.use_prolog)
        query_rows = shard.of(heads * sum(self.head_split))
        self.q_b_proj = Linear(context, f"{at}.q_b_proj", rows=query_rows, tiled=self.use_prolog)
        self.kv_a_proj = Linear(context, f"{at}.kv_a_proj_with_mqa", tiled=self.use_prolog)
        self.q_a_layernorm = Norm(context, f"{at}.q_a_layernorm", scale=config.q_scale)
        self.kv_a_layernorm = Norm(context, f"{at}.kv_a_layernorm", scale=config.kv_scale)
        kv_b = context.read(f"{at}.kv_b_proj.weight", shard.of(heads * (nope + value))).unflatten(0, (-1, nope + value))
        self.key_up, self.value_up = kv_b[:, :nope].contiguous(), kv_b[:, nope:].mT.contiguous()
        self.o_proj = Linear(context, f"{at}.o_proj", columns=shard.of(heads * value))

        self.indexer = Indexer(context, f"{at}.indexer") if has_indexer else None
        latents = Int8KVCache if context.engine.int8_kv_cache else FloatKVCache
        self.caches = nn.ModuleList(latents(context, f"{at}.cache_{number}") for number in range(caches))

    def batch(self) -> PagedBatch | None:
        return self._latents(0).rows.batch()

    def _latents(self, cache: int) -> KVCache:
        return cast(KVCache, self.caches[cache])

    def forward(
        self, x: torch.Tensor, step: Step | None, selection: torch.Tensor | None = None, cache: int = 0
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """This rank's partial sum, and the selection: the given one, else the indexer's."""
        if step is None:  # vLLM is measuring memory; the experts set the peak
            return torch.zeros_like(x), None
        latents = self._latents(cache)
        project = self._prolog if self.use_prolog else self._separate_ops
        if selection is None:
            indexer = self.indexer
            assert indexer is not None
            gates = SideStream(lambda: indexer.write_cache(x, step), self.overlap)
            queries = project(x, latents, step)
            selection = indexer(queries.latent, gates.result(), step)
        else:
            queries = project(x, latents, step)
        absorbed, rotary = step.split.heads_to_tokens(queries.absorbed), step.split.heads_to_tokens(queries.rotary)
        mixed = step.split.tokens_to_heads(latents.attend(absorbed, rotary, step.split.own(selection), step))
        return self.o_proj(_per_head(mixed, self.value_up).flatten(1)), selection

    def _prolog(self, x: torch.Tensor, latents: KVCache, step: Step) -> Queries:
        """Both projections, both norms, rope, the absorption and the cache write, in one op."""
        options = latents.prolog_arguments()
        if is_int8 := self.q_a_proj.scales is not None:
            x, scales = quantize(x)
            options |= {"weight_quant_mode": 2, "dequant_scale_x": scales[:, None]}
            for name, linear in (("dq", self.q_a_proj), ("uq_qr", self.q_b_proj), ("dkv_kr", self.kv_a_proj)):
                assert linear.scales is not None
                options[f"dequant_scale_w_{name}"] = linear.scales[None]
        absorbed, rotary, _, latent, latent_scales = torch_npu.npu_mla_prolog_v3(
            token_x=x,
            weight_dq=self.q_a_proj.weight,
            weight_uq_qr=self.q_b_proj.weight,
            weight_uk=self.key_up,
            weight_dkv_kr=self.kv_a_proj.weight,
            rmsnorm_gamma_cq=self.q_a_layernorm.gain,
            rmsnorm_gamma_ckv=self.kv_a_layernorm.gain,
            rmsnorm_epsilon_cq=self.q_a_layernorm.epsilon,
            rmsnorm_epsilon_ckv=self.kv_a_layernorm.epsilon,
            rope_sin=step.rope.sin,
            rope_cos=step.rope.cos,
            cache_index=step.slots,
            cache_mode="PA_BSND",
            query_norm_flag=self.indexer is not None,
            **options,
        )
        return Queries(absorbed, rotary, Quantized(latent, latent_scales.view(-1)) if is_int8 else latent)

    def _separate_ops(self, x: torch.Tensor, latents: KVCache, step: Step) -> Queries:
        latents.write(self.kv_a_proj(x), self.kv_a_layernorm, step)
        latent = self.q_a_layernorm(self.q_a_proj(x))
        plain, rotary = self.q_b_proj(latent).view(len(x), len(self.key_up), -1).split(self.head_split, dim=-1)
        return Queries(_per_head(plain.contiguous(), self.key_up), rotate(rotary, step), latent)


def _per_head(x: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """[T, heads, in] by [heads, in, out]."""
    return torch_npu.npu_transpose_batchmatmul(x, weights, perm_x1=(1, 0, 2), perm_y=(1, 0, 2))
