"""torch ops that CANN hands to the AI CPU, the device's small general-purpose processor (ops-math's op_api folders).

They are far slower than kernels on the cores, and they queue with the collectives that HCCL schedules there.
"""

import torch

from longcat_ascend.emulator.launch import Named

_FLOATS = (torch.float32, torch.float16, torch.bfloat16)
# For each op, the dtypes of its first result that stay on the cores.
_ON_THE_CORES = {
    "aten::searchsorted": (),
    "aten::bucketize": (),
    "aten::sort": _FLOATS,
    "aten::cumsum": (*_FLOATS, torch.int32),
}


def refuse_in_a_graph(name: str, outputs: Named) -> None:
    if name in _ON_THE_CORES and (dtype := outputs[0][1].dtype) not in _ON_THE_CORES[name]:
        raise RuntimeError(f"{name} with a result in {dtype} runs on the AI CPU, and would stall every graph replay")
