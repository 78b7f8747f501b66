"""What every op is written with: its declaration, the checks of its limits, and poison.

An op is one function. It checks its limits, and on meta tensors returns its outputs before it computes them. It
computes in float32 and rounds once. float32 is accepted wherever bfloat16 is, which no card does, for exact tests.
"""

import functools
from collections.abc import Callable, Container, Sequence
from typing import Annotated, Any, ParamSpec, TypeVar

import torch
from torch import Tensor

from longcat_ascend.emulator.formats import ND, get_format

BFLOAT16 = (torch.bfloat16, torch.float32)
FLOATS = (*BFLOAT16, torch.float16)
HEAD_COUNTS = (1, 2, 4, 8, 16, 32, 64, 128)
PAGE_SIZES = range(16, 1025, 16)
LATENT, ROPE = 512, 64
UNBOUNDED = 2**63 - 1

# Schemas are derived from the annotations; these two mark the tensors that an op writes in place.
Written = Annotated[Tensor, "Tensor(a!)"]
AlsoWritten = Annotated[Tensor, "Tensor(b!)"]

KERNELS: dict[str, Callable[..., Any]] = {}

_P = ParamSpec("_P")
_R = TypeVar("_R")
_SCALAR_TYPES = {
    1: torch.int8,
    3: torch.int32,
    5: torch.float16,
    6: torch.float32,
    15: torch.bfloat16,
    16: torch.quint4x2,
}


class LimitError(RuntimeError):
    """A call that the vendor's document forbids. On a card it fails, or is silently wrong."""


def op(document: str, name: str = "") -> Callable[[Callable[_P, _R]], Callable[_P, _R]]:
    """List a function as torch_npu's op of that name (or as `name`), and cite `document` when it refuses a call.

    A .md document is a page of op-plugin's docs/zh/custom_APIs/torch_npu. An ascendc folder is kernel source that
    ships in vllm_ascend/_cann_ops_custom.
    """

    def declare(function: Callable[_P, _R]) -> Callable[_P, _R]:
        qualified = name or f"npu::{function.__name__}"

        @functools.wraps(function)
        def kernel(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            try:
                return function(*args, **kwargs)
            except (LimitError, NotImplementedError) as error:
                error.args = (f"{qualified}: {error} (see {document})",)
                raise

        KERNELS[qualified] = kernel
        return kernel

    return declare


def require(condition: object, rule: str) -> None:
    if not condition:
        raise LimitError(rule)


def expect(
    name: str,
    tensor: Tensor | None,
    dtype: torch.dtype | Sequence[torch.dtype],
    shape: Sequence[int | Container[int] | None] | None = None,
    *,
    strided: bool = False,
    layout: int | None = ND,
) -> Tensor:
    """Check one tensor. Each size in `shape` is a number, the allowed numbers, or None for any."""
    if tensor is None:
        raise LimitError(f"{name} is required")
    if tensor.dtype not in (dtype if isinstance(dtype, Sequence) else (dtype,)):
        raise LimitError(f"{name} must be {dtype}, not {tensor.dtype}")
    if shape is not None and not (tensor.dim() == len(shape) and all(map(_fits, tensor.shape, shape))):
        wanted = ", ".join("any" if size is None else str(size) for size in shape)
        raise LimitError(f"{name} must have shape [{wanted}], not {list(tensor.shape)}")
    if not (strided or tensor.is_contiguous()):
        raise LimitError(f"{name} must be contiguous")
    if layout is not None and get_format(tensor) != layout:
        raise LimitError(f"{name} must be in format {'ND' if layout == ND else 'FRACTAL_NZ'}")
    return tensor


def _fits(size: int, allowed: int | Container[int] | None) -> bool:
    return allowed is None or (size in allowed if isinstance(allowed, Container) else size == allowed)


def within(name: str, values: Tensor, lowest: float, highest: float) -> None:
    """A card does not check values: it reads or writes the wrong memory."""
    if values.numel():
        low, high = (bound.item() for bound in values.aminmax())
        require(lowest <= low and high <= highest, f"{name} must lie in [{lowest}, {highest}], not [{low}, {high}]")


def mode(name: str, value: object, emulated: Sequence[object], also_legal: Sequence[object] = ()) -> None:
    if value in also_legal:
        raise NotImplementedError(f"{name}={value!r} is not emulated")
    if value not in emulated:
        raise LimitError(f"{name} must be one of {[*emulated, *also_legal]}, not {value!r}")


def unemulated(**arguments: object) -> None:
    """Arguments that a card takes and the emulator does not."""
    for name, value in arguments.items():
        if value is not None:
            raise NotImplementedError(f"{name} is not emulated")


def forbidden(**arguments: object) -> None:
    """Arguments that are reserved, belong to another mode, or need a chip other than A2 and A3."""
    for name, value in arguments.items():
        if value is not None:
            raise LimitError(f"{name} must be None")


def as_dtype(code: int | torch.dtype | None, default: torch.dtype) -> Any:
    """The dispatcher hands a dtype over as its number. An unknown number stays one, for `mode` to refuse."""
    if code is None:
        return default
    return code if isinstance(code, torch.dtype) else _SCALAR_TYPES.get(code, code)


def poison(like: Tensor, shape: Sequence[int], dtype: torch.dtype | None = None) -> Tensor:
    """An output on the device of `like`, in which whatever the op leaves undefined is NaN or the largest integer."""
    dtype = dtype or like.dtype
    if like.is_meta:
        return like.new_empty(shape, dtype=dtype)
    return like.new_full(shape, torch.nan if dtype.is_floating_point else torch.iinfo(dtype).max, dtype=dtype)
