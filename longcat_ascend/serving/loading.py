"""From vLLM's settings to the `Source` that a worker builds its blocks from."""

import dataclasses

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.logger import init_logger
from vllm_ascend.utils import enable_custom_op

from longcat_ascend.model import probes
from longcat_ascend.model.parallel import Share
from longcat_ascend.model.paths import Paths
from longcat_ascend.model.source import Source
from longcat_ascend.serving.startup import int8_caches, open_checkpoint

logger = init_logger("vllm.longcat_ascend")


def source_for(vllm_config: VllmConfig) -> Source:
    enable_custom_op()  # loads vllm-ascend's sparse attention op
    # The draft's own model config lacks the user's overrides and context length.
    speculative = vllm_config.speculative_config
    model_config = speculative.target_model_config if speculative else vllm_config.model_config
    checkpoint = open_checkpoint(model_config, vllm_config.load_config.download_dir)
    parallel = vllm_config.parallel_config
    int8_latent_cache, int8_index_cache = int8_caches(vllm_config)
    source = Source(
        checkpoint,
        device=torch.device("npu", torch_npu.npu.current_device()),
        dtype=model_config.dtype,
        paths=Paths.fastest(checkpoint.config, parallel.tensor_parallel_size),
        in_replica=Share.in_replica(),
        in_engine=Share.in_engine(),
        most_tokens=vllm_config.scheduler_config.max_num_batched_tokens * parallel.data_parallel_size,
        expert_parallel=parallel.enable_expert_parallel,
        int8_latent_cache=int8_latent_cache,
        int8_index_cache=int8_index_cache,
    )
    source = probes.confirmed(source)
    logger.info_once("LongCat paths: %s", str(dataclasses.asdict(source.paths)))
    return source
