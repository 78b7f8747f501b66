"""Paged caches, as vLLM's attention backend interface wants them described."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import nn
from vllm.config import VllmConfig, get_current_vllm_config
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention_layer_base import AttentionLayerBase
from vllm.v1.attention.backend import AttentionBackend, AttentionCGSupport, AttentionMetadataBuilder
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import KVCacheLayerConfig
from vllm_ascend.core.kv_cache_interface import AscendMLAAttentionSpec, AscendSFAIndexerCacheSpec
from vllm_ascend.device.device_op import DeviceOperator

from longcat_ascend.spec.limits import PAGE


class Size(NamedTuple):
    """What the host knows of one request in a step."""

    queries: int
    keys: int  # at most
    is_exact: bool = False  # a decoding request has fewer keys if its last drafts turn out to be rejected


@dataclass(frozen=True)
class PagedBatch:
    """The runner's own buffers. They keep their addresses, so a graph reads them with no copy."""

    query_ends: torch.Tensor  # [requests], the running total of new tokens
    key_lengths: torch.Tensor  # [requests], new tokens included
    block_table: torch.Tensor  # [requests, blocks]; a block is one page on each rank that shares the KV cache
    slots: torch.Tensor  # [tokens], -1 for padding and for tokens whose page is on another rank
    longest: int  # no request is longer, now or in any replay
    sizes: Sequence[Size] = ()  # unknown in a graph
    queries_each: int = 0  # in a decode graph, where every request has the same number or none

    def of_requests(self, which: slice) -> "PagedBatch":
        parts = {name: getattr(self, name)[which] for name in ("query_ends", "key_lengths", "block_table", "sizes")}
        return replace(self, **parts)

    def of_rows(self, rows: slice) -> "PagedBatch":
        """As a run of the rows sees it: a request ends where the run does, and has no keys if it lies outside."""
        query_ends = (self.query_ends - rows.start).clamp(0, rows.stop - rows.start)
        key_lengths = (self.key_lengths - (self.query_ends - rows.stop).clamp(min=0)).clamp(min=0)
        is_outside = query_ends == F.pad(query_ends, (1, 0))[:-1]
        sizes = []
        for size, end in zip(self.sizes, accumulate(size.queries for size in self.sizes), strict=True):
            queries = max(min(end, rows.stop) - max(end - size.queries, rows.start), 0)
            sizes.append(Size(queries, size.keys - max(end - rows.stop, 0) if queries else 0, size.is_exact))
        return replace(self, query_ends=query_ends, key_lengths=key_lengths.masked_fill(is_outside, 0), sizes=sizes)


class BatchBuilder(AttentionMetadataBuilder):
    _cudagraph_support = AttentionCGSupport.UNIFORM_BATCH

    def __init__(self, kv_cache_spec: Any, layer_names: list[str], vllm_config: VllmConfig, device: Any) -> None:
        super().__init__(kv_cache_spec, layer_names, vllm_config, device)
        graphs = vllm_config.compilation_config
        has_prefill_graphs = graphs.cudagraph_mode.has_piecewise_cudagraphs()
        self.largest_prefill_graph = graphs.max_prefill_cudagraph_capture_tokens if has_prefill_graphs else 0
        self.most_decoded = 1 + vllm_config.num_speculative_tokens

    def build(self, common_prefix_len: int, common_attn_metadata: Any, fast_build: bool = False) -> PagedBatch:
        if common_attn_metadata.num_actual_tokens <= self.largest_prefill_graph:  # vLLM captures prefills from here
            return self._in_a_graph(common_attn_metadata)
        count = common_attn_metadata.num_reqs
        starts = common_attn_metadata.query_start_loc_cpu[: count + 1].tolist()
        lengths = common_attn_metadata.seq_lens_cpu_upper_bound[:count].tolist()
        queries = [end - start for start, end in pairwise(starts)]
        sizes = [Size(new, keys, new > self.most_decoded) for new, keys in zip(queries, lengths, strict=True)]
        return self._batch(common_attn_metadata, max(lengths), sizes)

    def build_for_cudagraph_capture(self, common_attn_metadata: Any) -> PagedBatch:
        """vLLM calls this for decode graphs alone."""
        return replace(self._in_a_graph(common_attn_metadata), queries_each=common_attn_metadata.max_query_len)

    def _in_a_graph(self, common: Any) -> PagedBatch:
        return self._batch(common, self.vllm_config.model_config.max_model_len)

    @staticmethod
    def _batch(common: Any, longest: int, sizes: Sequence[Size] = ()) -> PagedBatch:
        query_ends = common.query_start_loc[1 : common.num_reqs + 1]
        return PagedBatch(query_ends, common.seq_lens, common.block_table_tensor, common.slot_mapping, longest, sizes)


class CacheBackend(AttentionBackend):
    # These two make vllm-ascend allocate each cache as one contiguous [pages, PAGE, 1, width] tensor.
    supports_unified_kv_cache = True
    uses_contiguous_cache_components = True

    @staticmethod
    def get_name() -> str:
        return "LONGCAT_SPARSE"

    @staticmethod
    def get_impl_cls() -> type:
        return PagedCache  # vllm-ascend's draft graphs want one named; the model's blocks call the ops themselves

    @staticmethod
    def get_builder_cls() -> type:
        return BatchBuilder

    @staticmethod
    def get_supported_kernel_block_sizes(kv_cache_spec: Any = None) -> list[int]:
        return [PAGE]

    @staticmethod
    def get_runtime_shapes_and_dtypes(spec: Any, num_blocks: int, **_: Any) -> tuple[tuple, tuple]:
        pages = num_blocks * spec.block_size // PAGE * getattr(spec, "sfa_dcp_replicated_indexer_size", 1)
        return ((pages, PAGE, 1, spec.head_size),), (spec.dtype,)


class PagedCache(nn.Module, AttentionLayerBase):
    """One row of `width` values for each token. vLLM allocates it after loading; all caches share page numbers."""

    kv_cache: tuple[torch.Tensor, ...] = ()

    def __init__(self, name: str, width: int, dtype: torch.dtype) -> None:
        super().__init__()
        self.name, self.width, self.dtype = name, width, dtype
        get_current_vllm_config().compilation_config.static_forward_context[name] = self

    @property
    def pages(self) -> torch.Tensor:
        """One scratch page while vLLM measures memory."""
        return (
            self.kv_cache[0] if self.kv_cache else torch.zeros(1, PAGE, 1, self.width, dtype=self.dtype, device="npu")
        )

    def batch(self) -> PagedBatch | None:
        """The current step's; None while vLLM measures memory, before any cache exists."""
        batches = get_forward_context().attn_metadata
        return batches[self.name] if batches else None

    def write(self, slots: torch.Tensor, rows: torch.Tensor) -> None:
        DeviceOperator.scatter_cache(self.pages.view(-1, self.width), slots.view(-1, 1), rows.view(-1, self.width))

    def get_attn_backend(self) -> type[AttentionBackend]:
        return CacheBackend

    def get_kv_cache_config(self, vllm_config: VllmConfig) -> KVCacheLayerConfig:
        shape = {"block_size": vllm_config.cache_config.block_size, "num_kv_heads": 1, "head_size": self.width}
        return FullAttentionManager.layer_config(self._spec(vllm_config, **shape, dtype=self.dtype))

    def _spec(self, vllm_config: VllmConfig, **fields: Any) -> Any:
        return AscendMLAAttentionSpec(**fields)


class IndexerCache(PagedCache):
    """Whole on every rank. Where n ranks share the KV cache, block b is this cache's pages b x n to b x n + n - 1."""

    def _spec(self, vllm_config: VllmConfig, **fields: Any) -> Any:
        ranks = vllm_config.parallel_config.decode_context_parallel_size
        return AscendSFAIndexerCacheSpec(**fields, sfa_dcp_replicated_indexer_size=ranks)
