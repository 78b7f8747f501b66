"""How a decode step divides the cores between the shortcut MoE and the dense blocks that run beside it.

Decoding is bound by reading memory, so each side gets cores in proportion to the bytes that it reads. Each then works
through the other's fixed costs and collectives.
"""

import math

from torch import nn

from longcat_ascend.model.attention.mla import Attention
from longcat_ascend.model.linear import GroupedLinear, Linear
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import TokenLayout
from longcat_ascend.model.streams import MOST_QUERIES

_WAITING_BYTES = 35e6  # what could be read during the dense side's greater fixed costs
_LEAST_SHARE, _GREATEST_SHARE = 1 / 6, 3 / 4


class Overlap:
    def __init__(self, context: LoadContext, moe: nn.Module, mlps: nn.Module, attention: Attention) -> None:
        config, self.ranks = context.config, context.engine_shard.count
        self.is_on = context.kernels.second_stream and context.kernels.grouped_experts
        self.is_sharded = context.engine.decode_context_parallel_size > 1
        self.held = config.n_routed_experts // self.ranks
        self.chance = config.moe_topk / (config.n_routed_experts + config.zero_expert_num)
        self.expert_bytes = _weight_bytes(moe) / self.held
        self.key_bytes = config.index_topk * (config.kv_lora_rank + config.qk_rope_head_dim) * 2  # for one query
        self.dense_bytes = {
            is_split: _weight_bytes(mlps) + _weight_bytes(heads) + _WAITING_BYTES
            for is_split, heads in ((False, attention.own_heads), (True, attention.all_heads))
        }

    def share(self, tokens: TokenLayout) -> float:
        """The MoE's share of the cores, or 0 if it does better to take its turn."""
        queries = tokens.count if self.is_sharded else tokens.held.stop - tokens.held.start
        if not self.is_on or queries > MOST_QUERIES:
            return 0
        mean = self.held * (1 - (1 - self.chance) ** tokens.in_all)
        busiest = min(mean + math.sqrt(mean * math.log(self.ranks)), self.held)  # all ranks wait for that one
        moe, dense = busiest * self.expert_bytes, self.dense_bytes[tokens.is_split] + queries * self.key_bytes
        return min(max(moe / (moe + dense), _LEAST_SHARE), _GREATEST_SHARE)


def _weight_bytes(block: nn.Module) -> int:
    return sum(module.weight.nbytes for module in block.modules() if isinstance(module, Linear | GroupedLinear))
