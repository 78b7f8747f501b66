"""Ranks that decided differently would wait for each other in different collectives."""

from typing import TypeVar

import torch
from vllm.distributed import get_dp_group, get_tp_group

Vote = TypeVar("Vote")


def on_any_rank(vote: Vote) -> Vote:
    """The vote of the engine's first rank for which it is true, such as a fault's text; else a false one."""
    for group in (get_tp_group(), get_dp_group()):
        if group.world_size > 1:
            votes = [vote] * group.world_size
            torch.distributed.all_gather_object(votes, vote, group=group.cpu_group)
            vote = next(filter(None, votes), vote)
    return vote
