"""A `LoadContext` without an engine, for testing one block."""

import importlib

import torch

from longcat_ascend.spec.engine import EngineSpec


def load_vllm_ascend():
    """Its modules import one another in a circle, which resolves only from where its worker enters it."""
    importlib.import_module("vllm_ascend.ops")


def context_of_checkpoint(checkpoint, dtype=torch.bfloat16, **options):
    load_vllm_ascend()
    from longcat_ascend.model.load_context import LoadContext
    from longcat_ascend.model.parallel import Shard
    from longcat_ascend.spec.kernel_options import KernelOptions

    device, kernels = torch.device("npu", 0), KernelOptions.fastest(checkpoint.config)
    return LoadContext(
        checkpoint, device, dtype, kernels, Shard(), Shard(), EngineSpec(max_num_batched_tokens=16, **options)
    )
