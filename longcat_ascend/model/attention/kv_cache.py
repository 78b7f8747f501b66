"""One attention's cache of latents and rotary keys: how rows get in, and how attention reads them."""

from typing import Any

import torch
import torch_npu
from torch import nn

from longcat_ascend.model.attention.paged_cache import PagedCache
from longcat_ascend.model.attention.step import Step
from longcat_ascend.model.layers import Norm, quantize
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.spec.limits import KV_TILE, int8_kv_row_bytes


def rotate(heads: torch.Tensor, step: Step) -> torch.Tensor:
    """Rope on [T, heads, 64], in the lane order that the prolog uses too."""
    cos, sin = (part[:, None, None] for part in step.rope)
    return torch_npu.npu_interleave_rope(heads.contiguous()[:, :, None], cos, sin)[:, :, 0]


def _requests(step: Step) -> dict[str, Any]:
    return {
        "block_table": step.split.batch.block_table,
        "actual_seq_lengths_query": step.split.batch.query_ends,
        "actual_seq_lengths_kv": step.split.batch.key_lengths,
        "sparse_block_size": 1,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "sparse_mode": 3,
        "attention_mode": 2,
    }


class FloatKVCache(nn.Module):
    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        self.softmax_scale = context.config.softmax_scale
        self.rows = PagedCache(f"{at}.latents", context.config.kv_lora_rank, context.dtype)
        self.rotary_keys = PagedCache(f"{at}.rotary_keys", context.config.qk_rope_head_dim, context.dtype)

    def prolog_arguments(self) -> dict[str, Any]:
        return {"kv_cache": self.rows.pages, "kr_cache": self.rotary_keys.pages}

    def write(self, projected: torch.Tensor, norm: Norm, step: Step) -> None:
        kv, cos, sin = (part[:, None, None] for part in (projected, *step.rope))
        caches = self.rotary_keys.pages, self.rows.pages
        torch_npu.npu_kv_rmsnorm_rope_cache(
            kv, norm.gain, cos, sin, step.slots, *caches, epsilon=norm.epsilon, cache_mode="PA"
        )

    def attend(self, query: torch.Tensor, rotary: torch.Tensor, selection: torch.Tensor, step: Step) -> torch.Tensor:
        # vllm-ascend's build of the op, which is the one that its own models run.
        return torch.ops._C_ascend.npu_sparse_flash_attention(
            *(query, self.rows.pages, self.rows.pages, selection, self.softmax_scale),
            query_rope=rotary,
            key_rope=self.rotary_keys.pages,
            **_requests(step),
        )[0]


class Int8KVCache(nn.Module):
    """A row is the latent's int8 codes, the rotary key in bfloat16, and a float32 scale for each tile of codes."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        config = context.config
        self.softmax_scale, self.rank, self.lanes = config.softmax_scale, config.kv_lora_rank, config.qk_rope_head_dim
        self.rows = PagedCache(f"{at}.latents", int8_kv_row_bytes(config), torch.int8)
        self.no_rotary_keys = torch.empty(0, dtype=context.dtype, device=context.device)
        self.no_clipping = torch.ones(1, dtype=torch.float32, device=context.device)

    def prolog_arguments(self) -> dict[str, Any]:
        return {
            "kv_cache": self.rows.pages,
            "kr_cache": self.no_rotary_keys,
            "kv_cache_quant_mode": 3,
            "ckvkr_repo_mode": 1,
            "quant_scale_repo_mode": 1,
            "tile_size": KV_TILE,
            "k_nope_clip_alpha": self.no_clipping,
        }

    def write(self, projected: torch.Tensor, norm: Norm, step: Step) -> None:
        latent, rotary = projected.split([self.rank, self.lanes], dim=-1)
        codes, scales = quantize(norm(latent.contiguous()).view(-1, KV_TILE))
        parts = (codes, rotate(rotary[:, None], step).bfloat16(), scales)
        self.rows.write(step.slots, torch.cat([part.view(len(latent), -1).view(torch.int8) for part in parts], dim=-1))

    def attend(self, query: torch.Tensor, rotary: torch.Tensor, selection: torch.Tensor, step: Step) -> torch.Tensor:
        return torch_npu.npu_kv_quant_sparse_flash_attention(
            *(torch.cat([query, rotary], dim=-1), self.rows.pages, self.rows.pages, selection, self.softmax_scale),
            key_quant_mode=2,
            value_quant_mode=2,
            quant_scale_repo_mode=1,
            tile_size=KV_TILE,
            rope_head_dim=self.lanes,
            **_requests(step),
        )


KVCache = FloatKVCache | Int8KVCache
