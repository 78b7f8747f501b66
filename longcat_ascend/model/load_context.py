"""What every block is built from: the checkpoint, this rank's shard of it, and the chosen kernels."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.model.parallel import Shard
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions

ALL = slice(None)


@dataclass(frozen=True)
class LoadContext:
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    kernels: KernelOptions
    tp_shard: Shard
    engine_shard: Shard
    engine: EngineSpec  # with the tables placed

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
            target.copy_(part)
        return stacked

    def scales(self, modules: Sequence[str], rows: slice = ALL) -> torch.Tensor:
        """The W8A8 scale of each output of the modules, end to end."""
        return self.stack([f"{module}.weight_scale" for module in modules], rows, dtype=torch.float32).flatten()
