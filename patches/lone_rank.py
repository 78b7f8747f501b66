"""Target: vLLM's single-process executor, and its process groups. Only `bench`'s child process uses this.

Why: a trace has shapes but no data, so no rank needs another's, and an engine of any size can cost one process. The
last tensor-parallel rank runs, since it gets the tokens that see the most keys. Every other data-parallel rank is taken
to have the same load.
Goes when: vLLM can run one rank of an engine on a fake process group.
"""

from typing import Any
from unittest.mock import patch

import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore  # importing it registers the "fake" backend
from vllm.distributed import parallel_state
from vllm.distributed.device_communicators.shm_broadcast import MessageQueue
from vllm.v1.executor.uniproc_executor import UniProcExecutor
from vllm.v1.worker.worker_base import WorkerWrapperBase

TARGETS = (
    "torch.distributed:new_group",
    "torch.testing._internal.distributed.fake_pg:FakeStore",
    "vllm.distributed.device_communicators.shm_broadcast:MessageQueue.create_from_process_group",
    "vllm.distributed.parallel_state:in_the_same_node_as",
    "vllm.v1.executor.uniproc_executor:UniProcExecutor._distributed_args",
    "vllm.v1.executor.uniproc_executor:UniProcExecutor._init_executor",
    "vllm.v1.worker.worker_base:WorkerWrapperBase",
)


class LoneRank(UniProcExecutor):
    def load_model(self, worker: Any) -> None:
        """A subclass can act here: after the device is ready, and before any graph is captured."""
        worker.load_model()

    def _distributed_args(self) -> tuple[str, int, int]:
        method, _, device = super()._distributed_args()
        return method, self.parallel_config.world_size - 1, device

    def _init_executor(self) -> None:
        _pretend_other_ranks(self.parallel_config.world_size - 1, self.parallel_config.world_size_across_dp)
        with patch.object(
            WorkerWrapperBase, "load_model", lambda wrapper: self.load_model(wrapper.worker), create=True
        ):
            super()._init_executor()


def _pretend_other_ranks(rank: int, count: int) -> None:
    new_group = dist.new_group

    def without_peers(ranks: Any = None, *, backend: Any = None, **options: Any) -> Any:
        return new_group(ranks, backend="fake" if backend == "gloo" else backend, **options)

    dist.init_process_group("hccl", store=FakeStore(), rank=rank, world_size=count)
    dist.new_group = without_peers  # type: ignore[assignment]
    parallel_state.in_the_same_node_as = lambda group, source_rank=0: [True] * dist.get_world_size(group)
    MessageQueue.create_from_process_group = lambda *arguments, **options: None
