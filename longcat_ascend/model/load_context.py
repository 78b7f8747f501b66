"""What every block is built from: the checkpoint, this rank's shard of it, and the chosen kernels."""

import logging
import time
from collections.abc import Sequence
from dataclasses import dataclass

import torch

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.model.parallel import Shard
from longcat_ascend.spec.chips import GIB
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions

ALL = slice(None)
_RUN_BYTES = 64 << 20
_SECONDS_BETWEEN_REPORTS = 10

logger = logging.getLogger("vllm.longcat_ascend")


class LoadProgress:
    """Loading takes minutes. Log lines, unlike a progress bar, also read well in a container's log."""

    def __init__(self, expected_bytes: int) -> None:
        self._expected, self._loaded, self._reported_at = expected_bytes, 0, time.monotonic()

    def add(self, size: int) -> None:
        self._loaded += size
        if time.monotonic() - self._reported_at >= _SECONDS_BETWEEN_REPORTS:
            self._reported_at = time.monotonic()
            logger.info(
                "Loaded %.1f of about %.1f GiB of this rank's weights.", self._loaded / GIB, self._expected / GIB
            )


@dataclass(frozen=True)
class LoadContext:
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    kernels: KernelOptions
    tp_shard: Shard
    engine_shard: Shard
    engine: EngineSpec  # with the tables placed
    progress: LoadProgress | None = None

    @property
    def config(self) -> LongcatConfig:
        return self.checkpoint.config

    def read(
        self, name: str, rows: slice = ALL, columns: slice = ALL, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """One slice of a tensor, on the device. Only that slice is read from disk."""
        return self.stack([name], rows, columns, dtype)[0]

    def stack(
        self, names: Sequence[str], rows: slice = ALL, columns: slice = ALL, dtype: torch.dtype | None = None
    ) -> torch.Tensor:
        """The same slice of each tensor, stacked on the device. int8 stays int8."""
        parts = [self.checkpoint.tensor(name)[rows][..., columns] for name in names]
        dtype = torch.int8 if parts[0].dtype == torch.int8 else dtype or self.dtype
        stacked = torch.empty(len(parts), *parts[0].shape, dtype=dtype, device=self.device)
        for target, part in zip(stacked, parts, strict=True):
            self.copy(target, part)
        return stacked

    def copy(self, target: torch.Tensor, stored: torch.Tensor) -> None:
        """From a view of the checkpoint to the device, in runs, so that the host needs little memory."""
        rows = max(_RUN_BYTES * len(target) // max(target.nbytes, 1), 1)
        for place, run in zip(target.split(rows), stored.split(rows), strict=True):
            place.copy_(_in_own_memory(run, target.dtype))
            if self.progress:
                self.progress.add(place.nbytes)

    def scales(self, modules: Sequence[str], rows: slice = ALL) -> torch.Tensor:
        """The W8A8 scale of each output of the modules, end to end."""
        return self.stack([f"{module}.weight_scale" for module in modules], rows, dtype=torch.float32).flatten()


def _in_own_memory(part: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
    """A copy to the device straight from a mapped file can hang while the driver waits for pages from the disk."""
    return part.to(dtype, memory_format=torch.contiguous_format, copy=True)
