"""What is left undone when only shapes matter. Integer bookkeeping still runs, so that an engine keeps stepping."""

import torch
from torch._ops import OpOverload

from longcat_ascend.emulator.launch import Named
from longcat_ascend.emulator.native import SETTINGS

_LARGE = 1 << 14  # elements
_BOOKKEEPING = (torch.bool, torch.int32, torch.int64)


def skips_data(tensors: Named) -> bool:
    return SETTINGS.shapes_only and any(t.dtype not in _BOOKKEEPING and t.numel() >= _LARGE for _, t in tensors)


def skips_op(op: OpOverload, tensors: Named) -> bool:
    return SETTINGS.shapes_only and (op.namespace != "aten" or skips_data(tensors))
