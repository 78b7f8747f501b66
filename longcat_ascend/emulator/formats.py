"""The layout tag of a tensor's memory. Only the tag is emulated: the bytes always stay in row-major order."""

import torch

ND, FRACTAL_NZ = 2, 29


def _memory(tensor: torch.Tensor) -> torch.UntypedStorage:
    """A device tensor and the host aliases that kernels receive share one storage, whose attributes torch keeps."""
    return (torch.ops.npu_emulator.host_alias(tensor) if tensor.device.type == "npu" else tensor).untyped_storage()


def get_format(tensor: torch.Tensor) -> int:
    return vars(_memory(tensor)).get("npu_format", ND)


def set_format(tensor: torch.Tensor, acl_format: int) -> None:
    vars(_memory(tensor))["npu_format"] = acl_format
