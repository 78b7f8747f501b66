"""The n-gram tables in host memory, once for the node. The device reads them in place, or else the CPU does."""

import ctypes
import platform
import weakref
from itertools import accumulate

import torch
import torch_npu
from torch import nn
from vllm.forward_context import get_forward_context
from vllm.logger import init_logger
from vllm_ascend.cpu_binding import register_pinned_host_memory
from vllm_ascend.device.device_op import DeviceOperator

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.errors import UserError
from longcat_ascend.files import file_version
from longcat_ascend.host.risky_step import RiskyStep
from longcat_ascend.host.shared_memory import shared_bytes, why_devices_cannot_map
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.ngram.tables import TableShard, reads_back, table_name
from longcat_ascend.spec.kernel_options import table_choices, variable

_MOST_PROGRAMS = 65_535  # in one Triton launch on Ascend; the kernel spends one on each row

logger = init_logger("vllm.longcat_ascend")


def host_tables(context: LoadContext, own: list[TableShard]) -> "MappedTables | StagedTables":
    tables = shared_tables(context.checkpoint, context.dtype)
    # Otherwise vllm-ascend's CPU binding has each worker drag the shared pages to its own NUMA node.
    register_pinned_host_memory()
    _, wish = table_choices()
    step = RiskyStep("reading them", repr((context.checkpoint.folder, platform.release())))
    obstacle = (why_devices_cannot_map() or step.earlier_failure()) if wish == "auto" else ""
    if wish != "off" and not obstacle:
        try:
            with step.watched():
                return MappedTables(context, own, tables)
        except Exception as error:  # CANN, Triton's compiler and the loader each have their own
            if wish == "on":
                raise UserError(f"{variable('mapped_gather')}=on does not work here ({error}). Unset it.") from error
            obstacle = str(error)
    if obstacle:
        logger.warning("LongCat self-test: the device cannot read the n-gram tables in host memory: %s.", obstacle)
    logger.info("The CPU gathers the n-gram rows, at the cost of one wait for the device in each step.")
    return StagedTables(context, own, tables)


def shared_tables(checkpoint: Checkpoint, model_dtype: torch.dtype) -> torch.Tensor:
    """All tables end to end. The layout is the same however ranks split them, so any engines can share it."""
    config = checkpoint.config
    stored = {name: checkpoint.stored[name] for name in map(table_name, range(config.ngram_tables))}
    dtype = model_dtype if any(tensor.spec.dtype == "F32" for tensor in stored.values()) else torch.bfloat16
    versions = [file_version(tensor.shard) for tensor in stored.values()]  # not paths, since mounts differ
    identity = repr((dtype, versions, [(tensor.spec, tensor.offset) for tensor in stored.values()]))

    def as_rows(memory: memoryview) -> torch.Tensor:
        return torch.frombuffer(memory, dtype=dtype).view(-1, config.ngram_width)

    def fill(memory: memoryview) -> None:
        logger.info("Reading %.1f GiB of n-gram tables into this node's shared memory.", len(memory) / 2**30)
        for number, target in enumerate(as_rows(memory).split(config.ngram_rows)):
            target.copy_(checkpoint.tensor(table_name(number)))
            logger.info("Read n-gram table %d of %d.", number + 1, config.ngram_tables)

    return as_rows(shared_bytes(identity, sum(config.ngram_rows) * config.ngram_width * dtype.itemsize, fill))


class _HostTables(nn.Module):
    """Sees the tables as rows of one shard's width, so that a rank's columns are whole rows."""

    def __init__(self, context: LoadContext, own: list[TableShard], tables: torch.Tensor) -> None:
        super().__init__()
        width = own[0].columns.stop - own[0].columns.start
        self.tensor, self.cuts, self.dtype = tables.view(-1, width), tables.shape[1] // width, context.dtype
        first_rows = list(accumulate(context.config.ngram_rows, initial=0))
        starts = [first_rows[shard.table] * self.cuts + shard.columns.start // width for shard in own]
        self.starts = torch.tensor(starts, dtype=torch.int64, device=context.device)
        self.columns = len(own) * width

    def _places(self, rows: torch.Tensor) -> torch.Tensor:
        return torch.add(self.starts, rows, alpha=self.cuts)


class MappedTables(_HostTables):
    """vllm-ascend's gather kernel reads host memory from inside the graph. It wants our `tensor` and `ptrs`."""

    def __init__(self, context: LoadContext, own: list[TableShard], tables: torch.Tensor) -> None:
        from longcat_ascend.patches.host_gather import cann, engram  # here, so that its loss is not fatal

        super().__init__(context, own, tables)
        if tables.dtype != torch.bfloat16:
            raise RuntimeError(f"the kernel reads bfloat16, and these are {tables.dtype}")
        self.kernel = engram.gather_dequantize_host_uva
        first = self._map(cann())
        chunks = range(first, first + tables.nbytes, engram.CHUNK_ROWS * self.tensor[0].nbytes)
        self.ptrs = torch.tensor(chunks, dtype=torch.int64, device=context.device)
        if not reads_back(self.gather, context, own):
            raise RuntimeError("the rows that it read differ from the checkpoint's")

    def _map(self, cann: ctypes.CDLL) -> int:
        """The tables' address as the device sees it."""
        host, device = ctypes.c_void_p(self.tensor.data_ptr()), ctypes.c_void_p()
        if code := cann.aclrtHostRegisterV2(host, self.tensor.nbytes, DeviceOperator.host_register_flags()):
            raise RuntimeError(f"aclrtHostRegisterV2 returned {code}")
        weakref.finalize(self, _unmap, cann, self.tensor).atexit = False
        if code := cann.aclrtHostGetDevicePointer(host, ctypes.byref(device), 0):
            raise RuntimeError(f"aclrtHostGetDevicePointer returned {code}")
        return device.value or 0

    def forward(self, rows: torch.Tensor) -> torch.Tensor:
        """int64 [T, table shards] -> [T, this rank's columns]."""
        if not get_forward_context().attn_metadata:  # vLLM is measuring memory
            return rows.new_zeros(len(rows), self.columns, dtype=self.dtype)
        return self.gather(rows)

    def gather(self, rows: torch.Tensor) -> torch.Tensor:
        found = rows.new_empty(len(rows), self.columns, dtype=torch.bfloat16)
        count, run = rows.shape[1], _MOST_PROGRAMS // rows.shape[1]
        for places, output in zip(self._places(rows).split(run), found.split(run), strict=True):
            self.kernel(self, None, places, local_heads=count, output=output)
        return found.to(self.dtype)


def _unmap(cann: ctypes.CDLL, tables: torch.Tensor) -> None:
    torch_npu.npu.synchronize()
    cann.aclrtHostUnregister(ctypes.c_void_p(tables.data_ptr()))


class StagedTables(_HostTables):
    """The CPU gathers before each step, outside the graph, into a buffer that the graph reads."""

    def __init__(self, context: LoadContext, own: list[TableShard], tables: torch.Tensor) -> None:
        super().__init__(context, own, tables)
        self.starts = self.starts.cpu()
        shape = (context.engine.max_tokens, self.columns)
        self.gathered = torch.empty(shape, dtype=tables.dtype, device="cpu", pin_memory=True)
        self.staged = torch.zeros(shape, dtype=tables.dtype, device=context.device)

    def stage(self, rows: torch.Tensor) -> None:
        places = self._places(rows.cpu())  # the one wait; it also ends the last step's copy out of `gathered`
        gathered = self.gathered[: len(rows)]
        torch.index_select(self.tensor, 0, places.view(-1), out=gathered.view(places.numel(), -1))
        self.staged[: len(rows)].copy_(gathered, non_blocking=True)

    def forward(self, count: int) -> torch.Tensor:
        """The staged rows. Padding gets old ones, which are harmless."""
        return self.staged[:count].to(self.dtype)
