"""Shortcuts through triton's interpreter, which vLLM's runner keeps busy for most of an emulated step."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import triton.language as tl
from triton.runtime import interpreter

_patch_language, _numpy_dtype, _block_type = interpreter._patch_lang, interpreter._get_np_dtype, tl.block_type.__init__
_SIGNED = ("int32", "int64")
_RESULTS = {
    np.dtype(t): dtype for t, dtype in ((bool, tl.int1), ("i4", tl.int32), ("i8", tl.int64), ("f4", tl.float32))
}
# Operand types, with "int" for a Python integer, on which numpy's arithmetic and promotion are triton's.
_INTEGERS = {(left, right) for left in _SIGNED for right in (*_SIGNED, "int")}
_NUMBERS = _INTEGERS | {("fp32", "fp32")}
_BITS = _INTEGERS | {("int1", "int1")}
OPERATORS = {
    "__add__": (np.add, _NUMBERS),
    "__sub__": (np.subtract, _NUMBERS),
    "__mul__": (np.multiply, _NUMBERS),
    "__lt__": (np.less, _NUMBERS),
    "__le__": (np.less_equal, _NUMBERS),
    "__gt__": (np.greater, _NUMBERS),
    "__ge__": (np.greater_equal, _NUMBERS),
    "__eq__": (np.equal, _NUMBERS),
    "__and__": (np.bitwise_and, _BITS),
    "__or__": (np.bitwise_or, _BITS),
}


def install() -> None:
    builder = interpreter.interpreter_builder
    builder.options = dataclasses.replace(builder.options, sanitize_overflow=False)  # its verdict is never read
    interpreter.TensorHandle.__post_init__ = lambda handle: None
    interpreter.GridExecutor._init_args_hst = lambda executor, args, kwargs: (args, kwargs)  # already on the host
    interpreter.GridExecutor._restore_args_dev = lambda executor, *copies: None
    by_name = {dtype.name: numpy_dtype for numpy_dtype, dtype in _RESULTS.items()}
    interpreter._get_np_dtype = lambda dtype: by_name[dtype.name] if dtype.name in by_name else _numpy_dtype(dtype)
    interpreter._patch_lang = _patch_language_for_good
    tl.tensor.__init__, tl.block_type.__init__ = _make_tensor, _make_block_type


@functools.cache
def _patch_language_for_good(function: Callable) -> Any:
    """Nothing is ever compiled here, so triton.language need not be restored and patched again for each call."""
    _patch_language(function)
    tl.tensor.__index__ = lambda scalar: int(scalar.handle.data.item())  # numpy deprecates the interpreter's way
    for name, (operation, types) in OPERATORS.items():
        if not hasattr(method := getattr(tl.tensor, name), "long_way"):
            setattr(tl.tensor, name, _with_shortcut(method, operation, types))
    return interpreter._LangPatchScope()


def _with_shortcut(long_way: Callable, operation: Callable, types: set[tuple[str, str]]) -> Callable:
    def operator(left: Any, right: Any, **options: Any) -> Any:
        value = right.value if type(right) is tl.constexpr else right
        if type(value) is tl.tensor:
            kind, is_block, value = value.dtype.name, left.type.is_block() or value.type.is_block(), value.handle.data
        elif type(value) is int and abs(value) < 2**31:
            kind, is_block = "int", left.type.is_block()
        else:
            return long_way(left, right, **options)
        if (left.dtype.name, kind) in types:
            data = operation(left.handle.data, value)
            dtype = _RESULTS[data.dtype]
        elif operation is np.add and left.dtype.is_ptr() and kind in (*_SIGNED, "int"):
            dtype, width = left.dtype, max(1, left.dtype.element_ty.primitive_bitwidth // 8)
            data = left.handle.data + (np.asarray(value, np.int64) * width).astype(np.uint64)
        else:
            return long_way(left, right, **options)
        return tl.tensor(interpreter.TensorHandle(data, dtype), tl.block_type(dtype, data.shape) if is_block else dtype)

    vars(operator)["long_way"] = long_way
    return operator


@functools.cache
def _shape_fields(sizes: tuple[int, ...]) -> tuple[Any, Any]:
    return tl.tuple([tl.constexpr(size) for size in sizes]), tl.constexpr(math.prod(sizes))


def _make_tensor(tensor: Any, handle: Any, type: Any) -> None:
    tensor.handle, tensor.type, tensor.dtype = handle, type, type.scalar
    tensor.shape, tensor.numel = _shape_fields(tuple(type.shape.values) if type.is_block() else ())


_block_types: dict[tuple, dict[str, Any]] = {}


def _make_block_type(block: Any, element_ty: Any, shape: Any) -> None:
    key = (element_ty.name, *map(int, shape))
    if key not in _block_types:
        _block_type(block, element_ty, list(key[1:]))
        _block_types[key] = vars(block)
    block.__dict__ = _block_types[key]
