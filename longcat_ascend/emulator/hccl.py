"""The "hccl" backend of torch.distributed, carried by gloo. Each collective is one launch on the current stream."""

# torch's stubs describe its C++ class, and not the calls that it makes to a Python subclass.
# mypy: disable-error-code="override, assignment, call-arg, arg-type, attr-defined"

import functools
from collections.abc import Callable
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _create_work_from_future

from longcat_ascend.emulator import shapes_only, streams
from longcat_ascend.emulator.launch import Launch, host_argument
from longcat_ascend.emulator.native import SETTINGS

Tensors = list[torch.Tensor]
_REDUCTIONS = ((dist.ReduceOp.SUM, torch.sum), (dist.ReduceOp.MAX, torch.amax), (dist.ReduceOp.MIN, torch.amin))


def _reduction(options: Any) -> Callable[..., torch.Tensor]:
    for op, function in _REDUCTIONS:
        if options.reduceOp == op:
            return function
    raise NotImplementedError(f"the reduction {options.reduceOp} is not emulated")


def _finished() -> dist.Work:
    future: torch.futures.Future = torch.futures.Future()
    future.set_result(None)
    return _create_work_from_future(future)


class ProcessGroupHCCL(dist.ProcessGroup):
    class Options:
        def __init__(self) -> None:
            self.hccl_config: dict[str, Any] = {}

    def __init__(self, store: dist.Store, rank: int, size: int, timeout: timedelta) -> None:
        super().__init__(rank, size)
        self._connect = functools.cache(lambda: dist.ProcessGroupGloo(store, rank, size, timeout))  # most stay unused

    @functools.cached_property
    def _span(self) -> int:
        ranks = dist.get_process_group_ranks(self)
        return max(ranks) - min(ranks) + 1

    def _exchange(self, parts: torch.Tensor) -> torch.Tensor:
        """Send parts[r] to rank r. One hop: on few cores, gloo's rings spend their time waiting to be scheduled."""
        if SETTINGS.shapes_only or self.size() == 1 or not parts.numel():
            return parts
        sent = parts.contiguous()
        received = torch.empty_like(sent)
        self._connect().alltoall_base(*(t.view(-1).view(torch.uint8) for t in (received, sent)), [], []).wait()
        return received

    def _gather(self, tensor: torch.Tensor) -> torch.Tensor:
        return self._exchange(tensor.expand(self.size(), *tensor.shape))

    def _launch(self, name: str, source: torch.Tensor, targets: Tensors, result: Callable) -> dist.Work:
        """Fill the targets, in order, with result(source)."""
        name = f"hccl::{name}"
        inputs = [("input", read := host_argument(name, "input", source))]
        outputs = [("output", host_argument(name, "output", target)) for target in targets]
        if not all(tensor.is_contiguous() for tensor in (source, *targets)):
            raise RuntimeError(f"{name}: tensors must be contiguous")

        def work() -> None:
            if not shapes_only.skips_data(outputs):
                for (_, target), part in zip(outputs, result(read).reshape(len(outputs), -1), strict=True):
                    target.copy_(part.view_as(target))

        scalars = {"group_size": self.size(), "bytes": max(source.nbytes, sum(target.nbytes for target in targets))}
        scalars["group_span"] = self._span
        Launch(name, work, inputs, outputs, scalars, "collective").submit()
        return _finished()

    def allreduce(self, tensors: Tensors, opts: Any) -> dist.Work:
        reduce = _reduction(opts)
        return self._launch("all_reduce", tensors[0], tensors, lambda x: reduce(self._gather(x), 0))

    def broadcast(self, tensors: Tensors, opts: Any) -> dist.Work:
        root = opts.rootRank
        return self._launch("broadcast", tensors[0], tensors, lambda x: self._gather(x)[root])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> dist.Work:
        return self._launch("all_gather", inputs[0], outputs[0], self._gather)

    def all_gather_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> dist.Work:
        return self._launch("all_gather", input, [output], self._gather)

    def reduce_scatter_single(self, output: torch.Tensor, input: torch.Tensor, opts: Any) -> dist.Work:
        reduce, size = _reduction(opts), self.size()
        return self._launch("reduce_scatter", input, [output], lambda x: reduce(self._exchange(x.view(size, -1)), 0))

    def alltoall_base(
        self, output: torch.Tensor, input: torch.Tensor, outputs: list, inputs: list, opts: Any
    ) -> dist.Work:
        if outputs or inputs:
            raise NotImplementedError("all-to-all with split sizes is not emulated")
        return self._launch("all_to_all", input, [output], lambda x: self._exchange(x.view(self.size(), -1)))

    all_to_all_single = alltoall_base
    _allgather_base, _reduce_scatter_base = all_gather_single, reduce_scatter_single

    def barrier(self, opts: Any = None) -> dist.Work:
        streams.synchronize_device()
        self._gather(torch.zeros(1, device="cpu"))
        return _finished()

    # torch keeps these in a C++ backend, which a Python process group lacks.

    def getBackendName(self) -> str:
        return "hccl"

    def _set_group_name(self, name: str) -> None:
        self._name = name

    @property
    def group_name(self) -> str:
        return self._name

    def _get_backend(self, device: torch.device) -> "ProcessGroupHCCL":
        return self

    def get_hccl_comm_name(self, rank: int, init_comm: bool = True) -> str:
        return self._name


dist.Backend.register_backend("hccl", ProcessGroupHCCL, devices=["npu"])
vars(dist)["is_hccl_available"] = lambda: True
