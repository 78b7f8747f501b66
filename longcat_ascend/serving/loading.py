"""From vLLM's settings to the `LoadContext` that a worker builds its blocks from."""

import dataclasses

import torch
import torch_npu
from vllm.config import CUDAGraphMode, VllmConfig
from vllm.logger import init_logger
from vllm_ascend.utils import enable_custom_op

from longcat_ascend import selftest
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import Shard
from longcat_ascend.patches import plain_drafter, prefetch
from longcat_ascend.serving.placement import with_affordable_kernels
from longcat_ascend.serving.startup import open_checkpoint
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.kernel_options import KernelOptions

logger = init_logger("vllm.longcat_ascend")


def load_context(vllm_config: VllmConfig) -> LoadContext:
    enable_custom_op()  # loads vllm-ascend's sparse attention op
    # The draft's own model config lacks the user's overrides and context length.
    speculative = vllm_config.speculative_config
    model_config = speculative.target_model_config if speculative else vllm_config.model_config
    checkpoint = open_checkpoint(model_config, vllm_config.load_config.download_dir)
    engine = EngineSpec.from_vllm_config(vllm_config, checkpoint.weight_format)
    context = LoadContext(
        checkpoint,
        device=torch.device("npu", torch_npu.npu.current_device()),
        dtype=model_config.dtype,
        kernels=KernelOptions.fastest(checkpoint.config, engine.tensor_parallel_size),
        tp_shard=Shard.tp_shard(),
        engine_shard=Shard.engine_shard(),
        engine=engine,
    )
    files = frozenset(str(tensor.shard) for tensor in checkpoint.stored.values())
    prefetch.start(files, vllm_config.load_config.safetensors_load_strategy)
    context = selftest.confirmed(with_affordable_kernels(context))
    _take_vllms_fallbacks(context, vllm_config)
    logger.info_once("LongCat kernels: %s", str(dataclasses.asdict(context.kernels)))
    return context


def _take_vllms_fallbacks(context: LoadContext, vllm_config: VllmConfig) -> None:
    """The kernel options that concern vLLM's code and not our blocks. The runner has yet to plan its graphs."""
    if context.engine.ranks > 1 and not context.kernels.graph_collectives:
        vllm_config.compilation_config.cudagraph_mode = CUDAGraphMode.NONE
    if not context.kernels.draft_kernels:
        plain_drafter.apply()
