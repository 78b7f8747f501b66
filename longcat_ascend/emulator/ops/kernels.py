"""Every op's function, by its qualified name, such as "npu::npu_rms_norm". Replace an entry to change the op."""

from . import attention, cache, elementwise, indexer, matmul, moe, prolog, runtime, sampling  # noqa: F401
from .contract import KERNELS

__all__ = ["KERNELS"]
