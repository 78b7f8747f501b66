"""Target: the shared memory of vllm-ascend's tiered host cache, the only form that keeps one copy for all ranks.

Why: it is files in /dev/shm. They outlive an engine that is killed, and go on holding hundreds of GiB. That folder is
also small in a container, and its free space says nothing of the memory that the n-gram tables have left. And with a
sharded KV cache, every rank would store its own copy of the indexer cache.
Goes when: vllm-ascend unlinks the files before it serves, checks the host's memory, and shares cache by cache.
"""

import mmap
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from vllm.utils.math_utils import round_up
from vllm.v1.kv_offload.cpu.common import CPUOffloadingInfo
from vllm_ascend.distributed.kv_transfer.kv_pool.kv_offload.native.npu import NPUTieringOffloadingSpec

from longcat_ascend.errors import UserError
from longcat_ascend.host.shared_memory import shared_bytes

TARGETS = (
    "vllm_ascend.distributed.kv_transfer.kv_pool.kv_offload.native.npu:NPUTieringOffloadingSpec._create_shared_region",
)
_FIX = "Or lower --kv-offloading-size: the n-gram tables, if they are in host memory, take their share first."
_THREADS = 16


class HostCacheSpec(NPUTieringOffloadingSpec):
    """A block is one row: first the caches that are the same on all ranks, then each rank's own."""

    def __init__(self, config: Any) -> None:
        super().__init__(config)
        self.is_sharded = config.parallel.dcp_size > 1
        block = config.worker_kv_bytes_per_block
        self.common_bytes = self.extra_config["indexer_block_bytes"] if self.is_sharded else block
        self.own_bytes = block - self.common_bytes
        row = round_up(self.common_bytes + self.own_bytes * config.parallel.world_size, mmap.PAGESIZE)
        self.kv_bytes_per_chunk, self.num_chunks = row, int(self.extra_config["cpu_bytes_to_use"]) // row
        if not self.num_chunks:
            raise UserError(f"The host cache is under one block of {row / 2**30:.2g} GiB. Raise --kv-offloading-size.")
        self.cpu_info = CPUOffloadingInfo.from_config(config, self.num_chunks, row)

    def _create_shared_region(self, rank: int | None) -> "_Region":
        """`rank` is None in the scheduler, which sees only whole rows."""
        identity = f"host cache {self.config.engine_id} {self.config.parallel.data_parallel_index}"
        size = self.num_chunks * self.kv_bytes_per_chunk
        memory = shared_bytes(identity, size, _touch, "The pages of the host cache", _FIX)
        rows = torch.frombuffer(memory, dtype=torch.int8).view(self.num_chunks, -1)
        own_start = self.common_bytes + (rank or 0) * self.own_bytes
        [group] = self.config.groups
        is_own = [self.is_sharded and ".indexer." not in name for name in group.layer_names]
        return _Region(rows, rows[:, : self.common_bytes], rows[:, own_start : own_start + self.own_bytes], is_own)


class _Region:
    """What vllm-ascend's worker and vLLM's scheduler ask of a SharedOffloadRegion."""

    rank = None  # so that a worker pins all of it

    def __init__(self, rows: torch.Tensor, common: torch.Tensor, own: torch.Tensor, is_own: Iterable[bool]) -> None:
        self.rows, self.base_tensor = rows, rows.view(-1)
        self.unused, self.is_own = {False: common, True: own}, iter(is_own)

    def create_next_worker_view(self, page_bytes: int) -> torch.Tensor:
        """Called for each cache in turn."""
        is_own = next(self.is_own)
        view, self.unused[is_own] = self.unused[is_own].narrow(1, 0, page_bytes), self.unused[is_own][:, page_bytes:]
        return view

    def create_kv_memoryview(self) -> memoryview:
        return self.rows.numpy().data

    def cleanup(self) -> None:
        """Linux frees the memory with its last user."""


def _touch(memory: memoryview) -> None:
    """Linux gives a page at its first write. Take them now, so that a shortage cannot come while serving."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(torch.Tensor.zero_, torch.frombuffer(memory, dtype=torch.int8).chunk(_THREADS)))
