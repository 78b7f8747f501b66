"""Every op's function, by its qualified name, such as "npu::npu_rms_norm". Replace an entry to change the op."""

from . import (  # noqa: F401
    attention,
    cache,
    dense_attention,
    indexer,
    matmul,
    moe,
    norm,
    prolog,
    quantization,
    rope,
    runtime,
    sampling,
    swiglu,
)
from .contract import KERNELS

__all__ = ["KERNELS"]
