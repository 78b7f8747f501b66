"""Sizes of a sharded KV cache (decode context parallel) that both attention and the memory count need."""

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.spec.limits import PAGE

FETCHED_FOR_A_TOKEN = 96  # keys, for each token of the largest step: they then take about as much memory as the MoE


def most_selected(config: LongcatConfig, ranks: int) -> int:
    """The most of one query's keys that one rank can hold."""

    def of_a_run(length: int) -> int:
        blocks, rest = divmod(length, PAGE * ranks)
        return blocks * PAGE + min(rest, PAGE)

    sinks, window = config.index_init_tokens, config.index_local_tokens
    return max(config.index_topk - sinks - window + of_a_run(sinks) + of_a_run(window), of_a_run(config.index_topk))
