"""As a worker extension: on the second rank, the collective named in FAULTY_COLLECTIVE gives zeros in graphs."""

import os

import torch

from longcat_ascend.emulator.hccl import ProcessGroupHCCL
from tests.worker_probe import WorkerProbe

_launch = ProcessGroupHCCL._launch


def _faulty_launch(group, name, source, targets, result):
    is_hit = name == os.environ["FAULTY_COLLECTIVE"] and group.rank() == 1 and torch.npu.is_current_stream_capturing()
    return _launch(group, name, source, targets, (lambda x: 0 * result(x)) if is_hit else result)


ProcessGroupHCCL._launch = _faulty_launch


class FaultyCollectives(WorkerProbe):
    def kernel_option(self, name):
        return getattr(self.model_runner.model.kernels, name)

    def hccl_mode(self):
        return os.environ.get("HCCL_OP_EXPANSION_MODE")
