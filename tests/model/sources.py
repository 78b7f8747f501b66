"""A `Source` without an engine, for testing one block."""

import importlib

import torch


def load_vllm_ascend():
    """Its modules import one another in a circle, which resolves only from where its worker enters it."""
    importlib.import_module("vllm_ascend.ops")


def source_of(checkpoint, dtype=torch.bfloat16, **options):
    load_vllm_ascend()
    from longcat_ascend.model.parallel import Share
    from longcat_ascend.model.paths import Paths
    from longcat_ascend.model.source import Source

    device, paths = torch.device("npu", 0), Paths.fastest(checkpoint.config)
    return Source(checkpoint, device, dtype, paths, Share(), Share(), most_tokens=16, **options)
