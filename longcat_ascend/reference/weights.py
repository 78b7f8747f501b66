"""Hands the reference its weights: kept in memory if they are small, read at each use if not."""

import math

import torch

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.reference.matmul import linear

RESIDENT_BYTES = 4 << 30


class Weights:
    def __init__(self, checkpoint: Checkpoint, dtype: torch.dtype, stream: bool | None = None) -> None:
        self.checkpoint = checkpoint
        self.config = checkpoint.config
        self.dtype = dtype
        sizes = (math.prod(tensor.spec.shape) for name, tensor in checkpoint.stored.items() if "_tokens" not in name)
        self.stream = sum(sizes) * dtype.itemsize > RESIDENT_BYTES if stream is None else stream
        self._resident: dict[str, torch.Tensor] = {}

    def get(self, name: str, dtype: torch.dtype | None = None) -> torch.Tensor:
        """A whole tensor, dequantised if it is int8."""
        if name in self._resident:
            return self._resident[name]
        tensor = self.checkpoint.tensor(name)
        if tensor.dtype == torch.int8:
            tensor = tensor * self.checkpoint.tensor(f"{name}_scale")
        tensor = tensor.to(dtype or self.dtype, copy=not self.stream)  # a view would keep its shard mapped
        if not self.stream:
            self._resident[name] = tensor
        return tensor

    def linear(self, module: str, x: torch.Tensor) -> torch.Tensor:
        return linear(x, self.get(f"{module}.weight", x.dtype))

    def rows(self, name: str, indices: torch.Tensor) -> torch.Tensor:
        """Some rows of an embedding table, which is never read whole."""
        return self.checkpoint.tensor(name)[indices].to(self.dtype)
