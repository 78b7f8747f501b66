"""Whether an engine keeps the n-gram tables on its devices or in host memory."""

from dataclasses import replace

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_tp_group
from vllm.logger import init_logger

from longcat_ascend.model.limits import PAGE
from longcat_ascend.model.paths import table_choices, variable
from longcat_ascend.model.source import Source
from longcat_ascend.performance import memory

logger = init_logger("vllm.longcat_ascend")


def with_table_placement(source: Source, vllm_config: VllmConfig) -> Source:
    wish, _ = table_choices()
    setup, cache = memory_setup(source, vllm_config), vllm_config.cache_config
    fixed_cache = (cache.num_gpu_blocks_override or 0) * PAGE * memory.cache_per_token(setup)
    on_host = wish == "host" or (
        wish == "auto" and memory.needs_host_tables(setup, fixed_cache or cache.kv_cache_memory_bytes)
    )
    on_host = _on_any_card(on_host)
    if on_host and wish != "host":
        logger.info_once(
            "The n-gram tables go to host memory: on the devices they would take %.1f GiB of each, and leave room "
            "for a context of %d tokens. %s=device keeps them there.",
            memory.weights(setup)[memory.TABLES] / 2**30,
            memory.longest_context(setup),
            variable("ngram_tables"),
        )
    return replace(source, host_tables=on_host)


def memory_setup(source: Source, vllm_config: VllmConfig) -> memory.Setup:
    model, scheduler, drafts = vllm_config.model_config, vllm_config.scheduler_config, vllm_config.speculative_config
    return memory.Setup(
        source.config,
        device_bytes=torch_npu.npu.mem_get_info()[1],
        cards=source.in_replica.count,
        replicas=source.in_engine.count // source.in_replica.count,
        expert_parallel=source.expert_parallel,
        quantized=source.checkpoint.quantized,
        draft_steps=drafts.num_speculative_tokens if drafts else 0,
        int8_latent_cache=source.int8_latent_cache,
        int8_index_cache=source.int8_index_cache,
        context=model.max_model_len if (model.original_max_model_len or 0) > 0 else None,
        utilization=vllm_config.cache_config.resolved_gpu_memory_utilization,
        most_requests=scheduler.max_num_seqs,
        most_tokens=scheduler.max_num_batched_tokens,
        float_bytes=source.dtype.itemsize,
    )


def _on_any_card(is_so: bool) -> bool:
    """Devices differ a little in size, and cards that disagreed would wait in different collectives."""
    vote = torch.tensor([int(is_so)], device="cpu")
    for group in (get_tp_group(), get_dp_group()):
        if group.world_size > 1:
            torch.distributed.all_reduce(vote, group=group.cpu_group)
    return bool(vote)
