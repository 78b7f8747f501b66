"""One attention's KV cache: how rows get in, and how sparse attention reads them."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch_npu
from torch import Tensor, nn

from longcat_ascend.model.attention.paged_cache import PagedBatch, PagedCache
from longcat_ascend.model.attention.rope import Rotation, rotate
from longcat_ascend.model.layers import Norm
from longcat_ascend.model.linear import quantize
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.spec.limits import KV_TILE, int8_kv_row_bytes


class Query(NamedTuple):
    absorbed: Tensor  # [T, heads, kv_lora_rank]
    rotary: Tensor  # [T, heads, qk_rope_head_dim]

    def rows(self, which: slice) -> "Query":
        return Query(self.absorbed[which], self.rotary[which])


class Part(NamedTuple):
    """Attention to some of each query's keys, and the softmax's statistics, by which such parts are merged."""

    mixed: Tensor  # [T, heads, kv_lora_rank]
    maximum: Tensor  # float32 [1, T, heads]
    total: Tensor

    def log_sum_exp(self) -> Tensor:
        """[T, heads]; -inf or nearly so for a query with no key in this part."""
        return (self.maximum + self.total.log())[0]


def _requests(batch: PagedBatch, is_causal: bool = True) -> dict[str, Any]:
    return {
        "block_table": batch.block_table,
        "actual_seq_lengths_query": batch.query_ends,
        "actual_seq_lengths_kv": batch.key_lengths,
        "sparse_block_size": 1,
        "layout_query": "TND",
        "layout_kv": "PA_BSND",
        "sparse_mode": 3 if is_causal else 0,
        "attention_mode": 2,
    }


class FloatKVCache(nn.Module):
    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        self.softmax_scale = context.config.softmax_scale
        self.rows = PagedCache(f"{at}.rows", context.config.kv_lora_rank, context.dtype)
        self.rotary_keys = PagedCache(f"{at}.rotary_keys", context.config.qk_rope_head_dim, context.dtype)

    @property
    def pages(self) -> list[Tensor]:
        return [self.rows.pages, self.rotary_keys.pages]

    def prolog_arguments(self) -> dict[str, Any]:
        return {"kv_cache": self.rows.pages, "kr_cache": self.rotary_keys.pages}

    def write(self, projected: Tensor, norm: Norm, rope: Rotation, slots: Tensor) -> None:
        kv, cos, sin = (part[:, None, None] for part in (projected, *rope))
        caches = self.rotary_keys.pages, self.rows.pages
        torch_npu.npu_kv_rmsnorm_rope_cache(
            kv, norm.gain, cos, sin, slots, *caches, epsilon=norm.epsilon, cache_mode="PA"
        )

    def attend(self, query: Query, positions: Tensor, batch: PagedBatch, pages: Sequence[Tensor]) -> Tensor:
        """`pages` are this cache's, or copies of some."""
        return self._attend(query, positions, pages, **_requests(batch))[0]

    def attend_in_part(
        self, query: Query, positions: Tensor, batch: PagedBatch, pages: Sequence[Tensor], is_causal: bool = False
    ) -> Part:
        return Part(*self._attend(query, positions, pages, **_requests(batch, is_causal), return_softmax_lse=True))

    def _attend(self, query: Query, positions: Tensor, pages: Sequence[Tensor], **options: Any) -> Sequence[Tensor]:
        """vllm-ascend's build of the op, which is the one that its own models run."""
        rows, rotary_keys = pages
        return torch.ops._C_ascend.npu_sparse_flash_attention(
            *(query.absorbed, rows, rows, positions, self.softmax_scale),
            query_rope=query.rotary,
            key_rope=rotary_keys,
            **options,
        )


class Int8KVCache(nn.Module):
    """A row is the compressed KV's int8 codes, the rotary key in bfloat16, and a float32 scale for each tile."""

    def __init__(self, context: LoadContext, at: str) -> None:
        super().__init__()
        config = context.config
        self.softmax_scale, self.widths = config.softmax_scale, [config.kv_lora_rank, config.qk_rope_head_dim]
        self.rows = PagedCache(f"{at}.rows", int8_kv_row_bytes(config), torch.int8)
        self.no_rotary_keys = torch.empty(0, dtype=context.dtype, device=context.device)
        self.no_clipping = torch.ones(1, dtype=torch.float32, device=context.device)
        self.row_format = {
            "key_quant_mode": 2,
            "value_quant_mode": 2,
            "quant_scale_repo_mode": 1,
            "tile_size": KV_TILE,
            "rope_head_dim": config.qk_rope_head_dim,
        }

    @property
    def pages(self) -> list[Tensor]:
        return [self.rows.pages]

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

    def write(self, projected: Tensor, norm: Norm, rope: Rotation, slots: Tensor) -> None:
        compressed, rotary = projected.split(self.widths, dim=-1)
        codes, scales = quantize(norm(compressed.contiguous()).view(-1, KV_TILE))
        parts = (codes, rotate(rotary[:, None], rope).bfloat16(), scales)
        self.rows.write(slots, torch.cat([part.view(len(slots), -1).view(torch.int8) for part in parts], dim=-1))

    def attend(self, query: Query, positions: Tensor, batch: PagedBatch, pages: Sequence[Tensor]) -> Tensor:
        tensors = torch.cat(query, dim=-1), pages[0], pages[0], positions
        options = self.row_format | _requests(batch)
        return torch_npu.npu_kv_quant_sparse_flash_attention(*tensors, self.softmax_scale, **options)

    def attend_in_part(
        self, query: Query, positions: Tensor, batch: PagedBatch, pages: Sequence[Tensor], is_causal: bool = False
    ) -> Part:
        """Only vllm-ascend's build of the op returns the statistics."""
        tensors = torch.cat(query, dim=-1), pages[0], pages[0], positions
        options = self.row_format | _requests(batch, is_causal) | {"return_softmax_lse": True}
        op = torch.ops._C_ascend.npu_kv_quant_sparse_flash_attention_vllm
        return Part(*op(*tensors, self.softmax_scale, **options))


KVCache = FloatKVCache | Int8KVCache
