"""Target: the shared memory of vllm-ascend's tiered host cache, the only form that keeps one copy for all ranks.

Why: it is files in /dev/shm. They outlive an engine that is killed, and go on holding hundreds of GiB. That folder is
also small in a container, and its free space says nothing of the memory that the n-gram tables have left.
Goes when: vllm-ascend unlinks the files before it serves, and checks the host's memory.
"""

from concurrent.futures import ThreadPoolExecutor

import torch
from vllm.v1.kv_offload.cpu.shared_offload_region import SharedOffloadRegion
from vllm_ascend.distributed.kv_transfer.kv_pool.kv_offload.native.npu import NPUTieringOffloadingSpec

from longcat_ascend.errors import UserError
from longcat_ascend.host.shared_memory import shared_bytes

TARGETS = (
    "vllm_ascend.distributed.kv_transfer.kv_pool.kv_offload.native.npu:NPUTieringOffloadingSpec._create_shared_region",
    "vllm.v1.kv_offload.cpu.shared_offload_region:SharedOffloadRegion.__init__",
)
_FIX = "Or lower --kv-offloading-size: the n-gram tables, if they are in host memory, take their share first."
_THREADS = 16


class HostCacheSpec(NPUTieringOffloadingSpec):
    def _create_shared_region(self, rank: int | None) -> SharedOffloadRegion:
        if not self.num_chunks:
            raise UserError(
                f"The host cache is smaller than one block of {self.kv_bytes_per_chunk / 2**30:.2g} GiB. "
                "Raise --kv-offloading-size."
            )
        identity = f"host cache {self.config.engine_id} {self.config.parallel.data_parallel_index}"
        size = self.num_chunks * self.kv_bytes_per_chunk
        memory = shared_bytes(identity, size, _touch, "The pages of the host cache", _FIX)
        return _Region(memory, self.num_chunks, self.cpu_page_size_per_worker, rank)


class _Region(SharedOffloadRegion):
    """vLLM's views, over memory that has no file. `rank` is None in the scheduler."""

    def __init__(self, memory: memoryview, chunks: int, worker_bytes: int, rank: int | None) -> None:
        self._base = torch.frombuffer(memory, dtype=torch.int8)
        self.total_size_bytes, self.num_chunks, self._row_stride = len(memory), chunks, len(memory) // chunks
        self.rank, self.cpu_page_size, self.page_size = rank, worker_bytes, self.BLOCK_SIZE_ALIGNMENT
        self._worker_offset = (rank or 0) * worker_bytes
        self._worker_area_end = self._worker_offset + worker_bytes
        self._views: list[torch.Tensor] = []
        self._segments, self.mmap_obj, self.fd, self._creator, self.is_pinned = (), None, None, False, False


def _touch(memory: memoryview) -> None:
    """Linux gives a page at its first write. Take them now, so that a shortage cannot come while serving."""
    with ThreadPoolExecutor(_THREADS) as pool:
        list(pool.map(torch.Tensor.zero_, torch.frombuffer(memory, dtype=torch.int8).chunk(_THREADS)))
