"""What every block is built from: the checkpoint, this card's share of it, and the chosen paths."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.model.parallel import Share
from longcat_ascend.model.paths import Paths

ALL = slice(None)


@dataclass(frozen=True)
class Source:
    checkpoint: Checkpoint
    device: torch.device
    dtype: torch.dtype
    paths: Paths
    in_replica: Share
    in_engine: Share
    most_tokens: int  # in a step, over all replicas
    expert_parallel: bool = False
    int8_latent_cache: bool = False
    int8_index_cache: bool = False
    host_tables: bool = False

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
