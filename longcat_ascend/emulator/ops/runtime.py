"""Ops that do no model arithmetic: memory formats, and what vllm-ascend's worker needs in order to start."""

import torch
from torch import Tensor

from longcat_ascend.emulator.formats import FRACTAL_NZ, ND, get_format, set_format

from .contract import Written, expect, mode, op, require, unemulated

_OTHER_FORMATS = (-1, 0, 1, 3, 4, 16, 27, 30, 32, 33, 35, 47)


@op("torch_npu-npu_format_cast.md")
def npu_format_cast(
    input: Tensor, acl_format: int, *, customize_dtype: int | None = None, input_dtype: int | None = None
) -> Tensor:
    mode("acl_format", acl_format, (ND, FRACTAL_NZ), _OTHER_FORMATS)
    unemulated(customize_dtype=customize_dtype, input_dtype=input_dtype)
    require(acl_format == ND or input.dim() >= 2, "FRACTAL_NZ needs two dimensions to tile")
    cast = input.clone(memory_format=torch.contiguous_format)
    set_format(cast, acl_format)
    return cast


@op("torch_npu-npu_format_cast.md")
def get_npu_format(input: Tensor) -> int:
    return get_format(input)


@op("vllm-ascend's worker/worker.py")
def _npu_matmul_add_fp32(x: Tensor, weight: Tensor, C: Written) -> None:
    """C += x.T @ weight. The worker calls it once, to load the ATB library; torch_npu keeps it in torch.ops.atb."""
    expect("C", C, torch.float32, (x.shape[1], weight.shape[1]))
    C.addmm_(x.T.float(), weight.float())


@op("vllm-ascend's utils.py", "_C_ascend::device_print")
def device_print(msg: str) -> None:
    print(msg)


@op("vllm-ascend's utils.py", "_C_ascend::device_print_tensor")
def device_print_tensor(tensor: Tensor) -> None:
    print(tensor)
