"""How a worker divides its memory: where the n-gram tables go, and what the KV cache must leave free."""

from dataclasses import replace

import torch
import torch_npu
from vllm.config import VllmConfig
from vllm.distributed import get_dp_group, get_tp_group
from vllm.logger import init_logger

from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.patches import memory_reserve
from longcat_ascend.spec.chips import GIB
from longcat_ascend.spec.kernel_options import variable
from longcat_ascend.spec.memory import TABLES, MemoryBudget

logger = init_logger("vllm.longcat_ascend")


def with_affordable_kernels(context: LoadContext) -> LoadContext:
    if context.kernels.split_tokens and _on_any_rank(not _budget(context).placed().may_split_tokens):
        logger.warning_once(
            "--max-model-len leaves no room for the weights of the token split, so prefills are slower. To keep it, "
            "shorten the context or raise --gpu-memory-utilization. `longcat-ascend plan` finds a setting."
        )
        return replace(context, kernels=replace(context.kernels, split_tokens=False))
    return context


def with_table_placement(context: LoadContext, vllm_config: VllmConfig) -> LoadContext:
    engine, cache = context.engine, vllm_config.cache_config
    budget = _budget(context)
    memory_reserve.apply(budget.reserve())
    if engine.ngram_tables != "auto":
        return context
    fixed_cache = (cache.num_gpu_blocks_override or 0) * budget.block_bytes()
    on_host = _on_any_rank(budget.needs_host_tables(fixed_cache or cache.kv_cache_memory_bytes))
    if on_host:
        logger.info_once(
            "The n-gram tables go to host memory: on the devices they would take %.1f GiB of each, and leave room "
            "for a context of %d tokens. %s=device keeps them there.",
            budget.weights()[TABLES] / GIB,
            budget.longest_context(),
            variable("ngram_tables"),
        )
    return replace(context, engine=replace(engine, ngram_tables="host" if on_host else "device"))


def _budget(context: LoadContext) -> MemoryBudget:
    return MemoryBudget(context.config, context.engine, torch_npu.npu.mem_get_info()[1], context.kernels.split_tokens)


def _on_any_rank(is_so: bool) -> bool:
    """Devices differ a little in size, and ranks that disagreed would wait in different collectives."""
    vote = torch.tensor([int(is_so)], device="cpu")
    for group in (get_tp_group(), get_dp_group()):
        if group.world_size > 1:
            torch.distributed.all_reduce(vote, group=group.cpu_group)
    return bool(vote)
