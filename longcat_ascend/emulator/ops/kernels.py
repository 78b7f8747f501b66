"""Every op's function, by its qualified name, such as "npu::npu_rms_norm". Replace an entry to change the op."""

from . import attention, cache, indexer, matmul, moe, norm, prolog, quantization, rope, runtime, sampling, swiglu  # noqa: F401
from .contract import KERNELS

__all__ = ["KERNELS"]
