"""How a worker divides its memory: where the n-gram tables go, and what the KV cache must leave free."""

from dataclasses import replace

import torch_npu
from vllm.config import VllmConfig
from vllm.logger import init_logger

from longcat_ascend.model.load_context import LoadContext, LoadProgress
from longcat_ascend.patches import memory_reserve
from longcat_ascend.selftest.vote import on_any_rank
from longcat_ascend.spec.chips import GIB
from longcat_ascend.spec.kernel_options import variable
from longcat_ascend.spec.memory import TABLES, MemoryBudget

logger = init_logger("vllm.longcat_ascend")


def with_affordable_kernels(context: LoadContext) -> LoadContext:
    if context.kernels.split_tokens and on_any_rank(not _budget(context).placed().may_split_tokens):
        logger.warning_once(
            "--max-model-len leaves no room for the weights of the token split, so prefills are slower. To keep it, "
            "shorten the context or raise --gpu-memory-utilization. `longcat-ascend plan` finds a setting."
        )
        return replace(context, kernels=replace(context.kernels, split_tokens=False))
    return context


def with_table_placement(context: LoadContext, vllm_config: VllmConfig) -> LoadContext:
    engine, budget = context.engine, _budget(context)
    memory_reserve.apply(budget.reserve())
    if engine.ngram_tables == "auto":
        budget = budget.changed(ngram_tables=_place_for_tables(budget, vllm_config))
    progress = LoadProgress(sum(budget.weights().values())) if context.tp_shard.rank == 0 else None
    return replace(context, engine=budget.engine, progress=progress)


def _place_for_tables(budget: MemoryBudget, vllm_config: VllmConfig) -> str:
    cache = vllm_config.cache_config
    fixed_cache = (cache.num_gpu_blocks_override or 0) * budget.block_bytes()
    # Devices differ a little in size.
    on_host = on_any_rank(budget.needs_host_tables(fixed_cache or cache.kv_cache_memory_bytes))
    if on_host:
        logger.info_once(
            "The n-gram tables go to host memory: on the devices they would take %.1f GiB of each, and leave room "
            "for a context of %d tokens. %s=device keeps them there.",
            budget.weights()[TABLES] / GIB,
            budget.longest_context(),
            variable("ngram_tables"),
        )
    return "host" if on_host else "device"


def _budget(context: LoadContext) -> MemoryBudget:
    return MemoryBudget(context.config, context.engine, torch_npu.npu.mem_get_info()[1], context.kernels.split_tokens)
