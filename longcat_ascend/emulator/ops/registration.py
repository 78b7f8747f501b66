"""Defines every op in torch.ops, for CPU and meta tensors."""

from typing import Any

import torch

from .kernels import KERNELS
from .schema import schema


def _define(name: str) -> None:
    def launch(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return KERNELS[name](*args, **kwargs)

    torch.library.define(name, schema(KERNELS[name]))
    torch.library.impl(name, ("cpu", "meta"), launch)


for _name in KERNELS:
    _define(_name)

TORCH_NPU_OPS = [name.removeprefix("npu::") for name in KERNELS if name.startswith("npu::")]

# A card has mm(out_dtype=), which vllm-ascend's router uses; torch on a CPU does not.
torch.library.impl("aten::mm.dtype", "cpu", lambda a, b, out_dtype: (a.float() @ b.float()).to(out_dtype))
