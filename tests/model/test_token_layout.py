"""Which rows each rank holds. The collectives between them are tested on engines."""

import random

import pytest
import torch

from longcat_ascend.model.parallel import Shard, TokenLayout


@pytest.mark.parametrize("seed", range(20))
def test_the_ranks_of_an_engine_hold_every_row_once_and_pad_with_zeros(seed):
    draw = random.Random(seed)
    tp = draw.choice([2, 4, 8, 16])
    counts = [draw.randint(1, 70) for _ in range(draw.randint(1, 4))]  # of each data-parallel rank
    room = TokenLayout(max(counts), Shard(0, tp), is_split=True).padded
    found, expected = torch.zeros(2, len(counts), room)
    for dp_rank, count in enumerate(counts):
        rows = expected[dp_rank, :count] = torch.arange(1.0, count + 1)
        for rank in range(tp):
            tokens = TokenLayout(count, Shard(rank, tp), True, Shard(dp_rank, len(counts)), room)
            found.view(-1)[tokens.held_in_engine] += tokens.own(rows)
            assert tokens.in_all == found.numel()
    assert torch.equal(found, expected)
