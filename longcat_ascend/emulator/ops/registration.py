"""Defines every op in torch.ops, for CPU and meta tensors, with the schema that its annotations spell."""

import inspect
import types
from collections.abc import Callable, Sequence
from typing import Annotated, Any, get_args, get_origin

import torch

from .kernels import KERNELS


def _type(annotation: Any) -> str:
    origin, parts = get_origin(annotation), get_args(annotation)
    if annotation is None:
        return "()"
    if origin is Annotated:
        return parts[1]
    if origin is types.UnionType:
        return f"{_type(parts[0])}?"
    if origin in (list, Sequence):
        return f"{_type(parts[0])}[]"
    if origin is tuple:
        return f"({', '.join(map(_type, parts))})"
    return annotation.__name__


def _argument(parameter: inspect.Parameter) -> str:
    default = "" if parameter.default is parameter.empty else f"={parameter.default!r}".replace("()", "[]")
    return f"{_type(parameter.annotation)} {parameter.name}{default}"


def _schema(kernel: Callable[..., Any]) -> str:
    signature = inspect.signature(kernel)
    positional = [_argument(p) for p in signature.parameters.values() if p.kind != p.KEYWORD_ONLY]
    keywords = [_argument(p) for p in signature.parameters.values() if p.kind == p.KEYWORD_ONLY]
    arguments = [*positional, "*", *keywords] if keywords else positional
    return f"({', '.join(arguments)}) -> {_type(signature.return_annotation)}"


def _define(name: str) -> None:
    def launch(*args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            return KERNELS[name](*args, **kwargs)

    torch.library.define(name, _schema(KERNELS[name]))
    torch.library.impl(name, ("cpu", "meta"), launch)


for _name in KERNELS:
    _define(_name)

TORCH_NPU_OPS = [name.removeprefix("npu::") for name in KERNELS if name.startswith("npu::")]

# A card has mm(out_dtype=), which vllm-ascend's router uses; torch on a CPU does not.
torch.library.impl("aten::mm.dtype", "cpu", lambda a, b, out_dtype: (a.float() @ b.float()).to(out_dtype))
