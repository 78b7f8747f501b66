"""The compiled half of the device. Importing this module makes "npu" a torch device type."""

import torch

from longcat_ascend.emulator import settings
from longcat_ascend.emulator.build import device_library

torch.ops.load_library(str(device_library()))
torch.utils.rename_privateuse1_backend("npu")

SETTINGS = settings.current()
_ops = torch.ops.npu_emulator
_ops.configure(SETTINGS.visible_devices(), SETTINGS.memory_bytes, not SETTINGS.shapes_only)

host_alias = _ops.host_alias.default
adopt = _ops.adopt.default
zero_lazily = _ops.zero_lazily.default
current_stream = _ops.current_stream.default
allocated = _ops.allocated.default
peak = _ops.peak.default
reset_peak = _ops.reset_peak.default
reachable_until = _ops.reachable_until.default
set_capturing = _ops.set_capturing.default
outside_graph_pool = _ops.outside_graph_pool.default
