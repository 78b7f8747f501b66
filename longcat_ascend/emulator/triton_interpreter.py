"""Make the interpreter of PyPI's triton pass for triton-ascend: repair it, and add Ascend's dialect."""

import operator
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
import triton
import triton.backends
import triton.language as tl
import triton.language.extra.libdevice as libdevice
from triton.runtime import interpreter

from longcat_ascend.emulator import npu
from longcat_ascend.emulator.modules import invent, placeholders

Builder, Handle = interpreter.InterpreterBuilder, interpreter.TensorHandle
_cast = Builder.cast_impl


def install() -> None:
    _pose_as_ascend()
    _repair()


def _pose_as_ascend() -> None:
    cores = npu.get_device_properties()
    properties = {"num_aicore": cores.cube_core_num, "num_vectorcore": cores.vector_core_num}
    utils = types.SimpleNamespace(get_device_properties=lambda device: properties)
    driver = types.SimpleNamespace(is_active=lambda: True, utils=utils)
    triton.backends.backends.clear()  # vLLM turns triton off unless exactly one driver is active
    triton.backends.backends["ascend"] = types.SimpleNamespace(driver=driver, compiler=None)
    triton.runtime.driver.set_active(driver)
    extension = {"sort": _sort, "get_element": _get_element}
    invent("triton.language.extra.cann.extension", **extension, __getattr__=placeholders("triton-ascend"))
    tl.semantic.TritonSemantic.arange = _arange  # Ascend's block sizes need not be powers of two
    triton._utils.is_power_of_two = lambda size: True


def _arange(semantic: Any, start: int, end: int, *, ret_ty: Any = None) -> Any:
    return semantic.tensor(semantic.builder.create_make_range(None, start, end), tl.block_type(tl.int32, [end - start]))


def _sort(x: Any, dim: int = -1, descending: bool = False) -> Any:
    if dim not in (-1, len(x.shape) - 1):
        raise ValueError("triton-ascend sorts only the last dimension")
    data = np.sort(x.handle.data)
    return tl.tensor(Handle(data[..., ::-1].copy() if descending else data, x.handle.dtype), x.type)


def _get_element(x: Any, indices: tuple) -> Any:
    return tl.tensor(Handle(x.handle.data[tuple(map(operator.index, indices))].reshape(1), x.handle.dtype), x.dtype)


def _repair() -> None:
    """It types a comparison as its operands, computes on bfloat16's bits as if on integers, and has no libdevice."""
    Builder.binary_op, Builder.cast_impl = _binary_op, _cast_impl
    Builder.get_bf16 = lambda builder, value: _to_bfloat16(np.array([value]))
    libdevice.log1p, libdevice.isnan = _elementwise(np.log1p), lambda x: x != x


def _widen(x: Any) -> Any:
    if x.dtype.name != "bf16":
        return x
    return Handle((x.data.astype(np.uint32) << 16).view(np.float32), tl.float32)


def _to_bfloat16(data: np.ndarray) -> Any:
    return Handle(torch.from_numpy(data.astype(np.float32)).bfloat16().view(torch.uint16).numpy(), tl.bfloat16)


def _binary_op(builder: Any, left: Any, right: Any, op: Callable) -> Any:
    data, dtype = op(_widen(left).data, _widen(right).data), left.dtype.scalar
    if data.dtype == np.bool_:
        return Handle(data, tl.int1)
    if dtype.name == "bf16":
        return _to_bfloat16(data)
    return Handle(data.astype(interpreter._get_np_dtype(dtype), copy=False), dtype)


def _cast_impl(builder: Any, x: Any, to: Any) -> Any:
    return _to_bfloat16(_widen(x).data) if to.scalar == tl.bfloat16 else _cast(builder, _widen(x), to)


def _elementwise(function: Callable) -> Callable:
    return lambda x: tl.tensor(Handle(function(x.handle.data), x.handle.dtype), x.type)
