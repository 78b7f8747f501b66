"""The emulator under torch_npu's name. `import torch` loads it, through the entry point in the folder beside it."""

# ruff: noqa: E402


def _autoload() -> None:
    """The entry point. It precedes `import torch`, which looks for it even while this module is being imported."""


import sys

import torch

from longcat_ascend.emulator import dispatch, formats, hccl, host, host_copies, modules, mooncake, npu, ops  # noqa: F401

__version__ = "2.13.0"

torch._register_device_module("npu", npu)
torch.utils.generate_methods_for_privateuse1_backend()
sys.modules["torch_npu.npu"] = npu

# torch.accelerator would ask a C++ caching allocator for these.
for _name in (
    *("get_memory_info", "memory_stats", "reset_peak_memory_stats", "empty_cache", "empty_host_cache"),
    *("memory_allocated", "max_memory_allocated", "memory_reserved", "max_memory_reserved"),
):
    setattr(torch.accelerator, _name, getattr(npu, _name))

globals().update({name: getattr(torch.ops.npu, name) for name in ops.TORCH_NPU_OPS})
get_npu_format = formats.get_format  # a look at the tag, not a launch
__getattr__ = modules.placeholders("torch_npu", ("npu_", "_npu_"))
hifloat8, float4_e2m1fn_x2, float8_e8m0fnu = object(), object(), object()  # dtype tags, only compared

modules.invent("torch_npu._C", _weak_ref_tensor=lambda tensor: tensor)
modules.invent("torch_npu._C._distributed_c10d", ProcessGroupHCCL=hccl.ProcessGroupHCCL)
modules.invent("torch_npu._inductor")
modules.invent("torch_npu.op_plugin.atb._atb_ops", _register_atb_extensions=lambda: None)
modules.invent("torch_npu.profiler", dynamic_profile=None)
