"""Decode context parallel (DCP): page p of a request's KV cache is on tensor-parallel rank p mod n."""

import torch
import vllm_ascend.ops.triton.dcp.dcp_a2a  # noqa: F401  # defines torch.ops.vllm.dcp_a2a_fused
from torch import Tensor
from vllm.distributed import get_tp_group
from vllm_ascend.ops.triton.sparse_index_remap import remap_sparse_indices_triton

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.model.attention.kv_cache import Part
from longcat_ascend.model.parallel import Shard, all_reduce
from longcat_ascend.spec.limits import PAGE
from longcat_ascend.spec.sharding import FETCHED_FOR_A_TOKEN, most_selected

_LEAST_WEIGHT = -1e38  # finite, so that padding, which has no key on any rank, gives zeros and not NaN


class CacheShard:
    """This rank's pages, and how answers from every rank's are merged: in plain ops."""

    def __init__(self, config: LongcatConfig, shard: Shard, chunk: int) -> None:
        self.rank, self.ranks, self.block = shard.rank, shard.count, shard.count * PAGE
        self.most_fetched, self.most_selected = FETCHED_FOR_A_TOKEN * chunk, most_selected(config, shard.count)

    def lengths(self, key_lengths: Tensor) -> Tensor:
        """How many of each request's keys are here."""
        return key_lengths // self.block * PAGE + (key_lengths % self.block - self.rank * PAGE).clamp(0, PAGE)

    def indexer_slots(self, slots: Tensor) -> Tensor:
        """Each token's place in the whole indexer cache, told by its page's rank, so padding stays as vLLM left it."""
        whole = slots // PAGE * self.block + slots % PAGE + (self.rank * PAGE + 1)
        return all_reduce(whole.int().masked_fill(slots < 0, 0)).long() - 1

    def held(self, positions: Tensor) -> Tensor:
        """Those that are here, as this rank numbers them, then -1. The attention op spends time on each -1 too."""
        return self._renumber(positions)[..., : self.most_selected].contiguous()

    def _renumber(self, positions: Tensor) -> Tensor:
        is_elsewhere = (positions < 0) | (positions // PAGE % self.ranks != self.rank)
        local = (positions // self.block * PAGE + positions % PAGE).masked_fill(is_elsewhere, -1)
        return local.gather(-1, is_elsewhere.float().argsort(dim=-1))

    def merge(self, part: Part) -> Tensor:
        """From every rank's [T, heads, width], this rank's share of the heads."""
        weights = get_tp_group().all_gather(part.log_sum_exp().clamp(min=_LEAST_WEIGHT)[None], dim=0).softmax(0)
        return get_tp_group().reduce_scatter(part.mixed * weights[self.rank, :, :, None], dim=1).to(part.mixed.dtype)


class FusedCacheShard(CacheShard):
    """With the Triton kernels of vllm-ascend's own DCP."""

    def _renumber(self, positions: Tensor) -> Tensor:
        return remap_sparse_indices_triton(positions, self.ranks, self.rank, PAGE)

    def merge(self, part: Part) -> Tensor:
        maximum, total = (statistic[0, :, :, None] for statistic in (part.maximum, part.total))
        group = get_tp_group().unique_name
        return torch.ops.vllm.dcp_a2a_fused(part.mixed, maximum, self.ranks, 1, group, softmax_sum=total)
