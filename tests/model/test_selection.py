"""The selection planner and the indexer op together, against LongCat's rule written out."""

import random
from dataclasses import replace
from itertools import takewhile

import pytest
import torch

from tests.accuracy.device import SMALL
from tests.model.contexts import load_vllm_ascend


def by_the_rule(position, scores, config):
    if position < config.index_topk:
        return list(range(position + 1))
    sinks, window = range(config.index_init_tokens), range(position + 1 - config.index_local_tokens, position + 1)
    between = sorted(range(sinks.stop, window.start), key=lambda key: -scores[key])
    return sorted([*sinks, *window, *between[: config.index_topk - len(sinks) - len(window)]])


@pytest.mark.parametrize("seed", range(24))
def test_the_shared_keys_and_the_rest_are_the_selection_once_each(seed):
    load_vllm_ascend()
    from longcat_ascend.model.attention.selection import SelectionPlanner

    draw, group = random.Random(seed), (2, 4)[seed % 2]
    sinks, window, scored = draw.choice([3, 4, 16]), draw.choice([4, 5, 20]), draw.choice([0, 1, 9])
    topk = sinks + window + scored
    config = replace(SMALL, index_topk=topk, index_init_tokens=sinks, index_local_tokens=window)
    positions = [first + later for first in range(2 * topk) for later in range(group)]
    expected = [by_the_rule(t, [draw.random() for _ in range(t + 1)], config) for t in positions]
    # As the indexer gives them: the scored keys first.
    rows = [row[sinks:] + row[:sinks] if t >= topk else row for t, row in zip(positions, expected, strict=True)]
    selection = torch.tensor([row + [-1] * (topk - len(row)) for row in rows], dtype=torch.int32)[:, None]

    keys = SelectionPlanner(config, False, torch.device("cpu")).share(torch.tensor(positions), group)
    shared, rest = keys.shared.repeat_interleave(group, 0)[:, 0].tolist(), keys.rest(selection)[:, 0].tolist()
    for *parts, whole in zip(shared, rest, expected, strict=True):
        read = [key for part in parts for key in takewhile(lambda key: key >= 0, part)]  # the op stops at a -1
        assert sorted(read) == whole


@pytest.mark.parametrize("seed", range(24))
def test_any_sizes_and_any_batch(seed):
    load_vllm_ascend()
    import torch_npu

    from longcat_ascend.model.attention.paged_cache import PAGE, PagedBatch
    from longcat_ascend.model.attention.selection import SelectionPlanner

    draw, page_shift = random.Random(seed), seed % 2 == 0
    sinks = draw.choice([0, 16, 32, 144]) if page_shift else draw.randrange(20)
    window, scored = draw.choice([0, 1, 7, 64]), draw.choice([0, 1, 5, 48])
    topk = max(sinks + window + scored, 1)
    config = replace(SMALL, index_topk=topk, index_init_tokens=sinks, index_local_tokens=window)
    lengths = [draw.choice([1, topk, topk + 1, draw.randint(1, 3 * PAGE)]) for _ in range(4)]
    news = [draw.choice([1, min(4, length), length, draw.randint(1, length)]) for length in lengths]
    table = torch.tensor(draw.sample(range(12), 12), dtype=torch.int32).view(4, 3)
    # Each key scores a number of its own, held in two lanes because bfloat16 counts only to 256.
    scores = torch.tensor(draw.sample(range(1, 12 * PAGE + 1), 12 * PAGE)).view(12, PAGE)
    keys = torch.zeros(12, PAGE, 1, 128, dtype=torch.bfloat16)
    keys[..., 0, 0], keys[..., 0, 1] = scores // 64 * 64, scores % 64
    rows = [(request, t) for request, n in enumerate(lengths) for t in range(n - news[request], n)]

    def npu(values):
        return torch.as_tensor(values).int().npu()

    batch = PagedBatch(npu(torch.tensor(news).cumsum(0)), npu(lengths), table.npu(), npu([]), max(lengths))
    plan = SelectionPlanner(config, page_shift, torch.device("npu"))(batch, npu([t for _, t in rows]))
    selection = plan.fixed
    if ranking := plan.ranking:
        best, _ = torch_npu.npu_lightning_indexer(
            torch.ones(len(rows), 16, 128, dtype=torch.bfloat16, device="npu"),
            keys.npu().view(-1, ranking.page, 1, 128),
            torch.ones(len(rows), 16, dtype=torch.bfloat16, device="npu"),
            actual_seq_lengths_query=batch.query_ends,
            actual_seq_lengths_key=ranking.key_lengths,
            block_table=ranking.block_table,
            layout_query="TND",
            layout_key="PA_BSND",
            sparse_count=ranking.count,
        )
        selection = plan.complete(best)

    for (request, t), found in zip(rows, selection[:, 0].tolist(), strict=True):
        expected = by_the_rule(t, scores[table[request]].flatten().tolist(), config)
        assert sorted(found[: len(expected)]) == expected
        assert found[len(expected) :] == [-1] * (topk - len(expected))
