"""The reference's one concession to speed."""

import torch
from torch import Tensor
from torch.nn import functional


def linear(x: Tensor, weight: Tensor) -> Tensor:
    """x @ weight.T. Large float32 products go to oneDNN: torch's default, MKL, runs at half its speed on AMD CPUs."""
    # oneDNN keeps a plan per shape. The experts' many row counts would fragment the heap by gigabytes.
    is_large = x.dim() == 2 and len(x) >= 1024 and weight.numel() >= 1 << 21
    if is_large and x.dtype == torch.float32 and torch.backends.mkl.is_available():
        return functional.linear(x.to_mkldnn(), weight).to_dense()
    return functional.linear(x, weight)
