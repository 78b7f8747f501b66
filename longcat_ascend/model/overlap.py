"""How a decode step divides the cores between the shortcut MoE and the dense blocks that run beside it.

A small step is bound by reading weights, so each side gets cores in proportion to the bytes that it reads. Overlap
then hides the MoE's fixed costs. In a larger step those are small, and an uneven division would lose more.
"""

import math

from torch import nn

from longcat_ascend.model.linear import GroupedLinear, Linear
from longcat_ascend.model.load_context import LoadContext
from longcat_ascend.model.parallel import TokenLayout

_MAX_TOKENS = 16
_ATTENTION_BYTES = 35e6  # what could be read while attention's ops and the collectives wait
_LEAST_SHARE, _GREATEST_SHARE = 1 / 6, 3 / 4


class Overlap:
    def __init__(self, context: LoadContext, experts: nn.Module, *beside: nn.Module) -> None:
        config, self.ranks = context.config, context.engine_shard.count
        self.is_on = context.kernels.second_stream and context.kernels.grouped_experts
        self.held = config.n_routed_experts // self.ranks
        self.chance = config.moe_topk / (config.n_routed_experts + config.zero_expert_num)
        self.expert_bytes = _weight_bytes(experts) / self.held
        self.dense_bytes = sum(map(_weight_bytes, beside)) + _ATTENTION_BYTES

    def share(self, tokens: TokenLayout) -> float:
        """The MoE's share of the cores, or 0 if it does better to take its turn."""
        if not self.is_on or tokens.in_all > _MAX_TOKENS:
            return 0
        mean = self.held * (1 - (1 - self.chance) ** tokens.in_all)
        busiest = min(mean + math.sqrt(mean * math.log(self.ranks)), self.held)  # all ranks wait for that one
        moe_bytes = busiest * self.expert_bytes
        return min(max(moe_bytes / (moe_bytes + self.dense_bytes), _LEAST_SHARE), _GREATEST_SHARE)


def _weight_bytes(block: nn.Module) -> int:
    return sum(module.weight.nbytes for module in block.modules() if isinstance(module, Linear | GroupedLinear))
