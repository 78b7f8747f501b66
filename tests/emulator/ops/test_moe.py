import pytest
import torch

from tests.emulator.ops.calls import close, int32, limits, randn, refuses, restores, run


def best(values, count):
    return sorted(range(len(values)), key=lambda i: -values[i])[:count]


def test_softmax_gating_chooses_with_the_bias_and_weighs_without():
    x, bias = randn(5, 384), randn(384) / 100
    weights, ids, unused = run("npu_moe_gating_top_k", x, 12, bias=bias, routed_scaling_factor=6.0)
    probabilities = x.exp() / x.exp().sum(1, keepdim=True)
    assert ids.tolist() == [best(row, 12) for row in (probabilities + bias).tolist()]
    close(weights, 6 * probabilities.gather(1, ids.long()))
    assert unused.isnan().all()


@pytest.mark.parametrize("group_select_mode", [0, 1])
def test_sigmoid_gating_keeps_to_the_best_groups_and_renormalises(group_select_mode):
    x = randn(20, 32)
    options = {"k_group": 2, "group_count": 4, "group_select_mode": group_select_mode, "norm_type": 1, "out_flag": True}
    weights, ids, scores = run("npu_moe_gating_top_k", x, 5, **options)
    close(scores, 1 / (1 + (-x).exp()))
    for token, row in enumerate(scores.tolist()):
        groups = best([sum(sorted(row[i : i + 8])[-1 - group_select_mode :]) for i in range(0, 32, 8)], 2)
        chosen = best([score if i // 8 in groups else -1 for i, score in enumerate(row)], 5)
        assert ids[token].tolist() == chosen
        close(weights[token], scores[token, chosen] / scores[token, chosen].sum())


def test_ties_go_to_the_lower_expert():
    assert run("npu_moe_gating_top_k", torch.zeros(1, 384), 3)[1].tolist() == [[0, 1, 2]]


@limits(
    ({"x": randn(2, 2049)}, "x must have shape"),
    ({"bias": randn(384).bfloat16()}, "bias must be"),
    ({"k": 385}, "k must be"),
    ({"k_group": 2}, "k_group must be"),
    ({"group_count": 5}, "must divide"),
    ({"group_count": 96}, "padded to 32"),
    ({"norm_type": 2}, "norm_type must be"),
)
def test_gating_limits(changes, message):
    refuses("npu_moe_gating_top_k", {"x": randn(2, 384), "k": 12}, changes, message)


def routing_arguments():
    options = {"expert_num": 12, "active_expert_range": [2, 8], "expert_tokens_num_flag": True}
    return {"x": randn(9, 16), "expert_idx": torch.randint(0, 12, (9, 3), dtype=torch.int32)} | options


@pytest.mark.parametrize(("list_type", "quant_mode"), [(0, -1), (1, -1), (1, 1)])
def test_routing_sorts_the_active_choices_by_expert(list_type, quant_mode):
    call = routing_arguments()
    outputs = run("npu_moe_init_routing_v2", **call, expert_tokens_num_type=list_type, quant_mode=quant_mode)
    rows, row_of, groups, scales = outputs
    experts = call["expert_idx"].flatten().tolist()
    order = [choice for expert in range(2, 8) for choice in range(27) if experts[choice] == expert]
    assert row_of.tolist() == [order.index(choice) if choice in order else -1 for choice in range(27)]
    counts = [experts.count(expert) for expert in range(2, 8)]
    assert groups.tolist() == (counts if list_type else [sum(counts[: i + 1]) for i in range(6)])
    live, expected = len(order), call["x"][[choice // 3 for choice in order]]
    if quant_mode == 1:
        restores(rows[:live], scales[:live], expected)
    else:
        assert torch.equal(rows[:live], expected)
        assert rows[live:].isnan().all()
    assert scales[live:].isnan().all()


def test_routing_carries_scales_along_and_poisons_counts_that_were_not_asked_for():
    call = routing_arguments() | {"active_expert_range": [0, 12], "expert_tokens_num_flag": False}
    rows, _, counts, scales = run("npu_moe_init_routing_v2", **call, scale=call["x"][:, 0])
    assert torch.equal(scales, rows[:, 0])
    assert (counts > 2**60).all()


@limits(
    ({"expert_idx": torch.Tensor.long}, "expert_idx must be"),
    ({"expert_idx": lambda ids: ids + 12}, "must lie in [-1, 11]"),
    ({"active_expert_range": [0, 13]}, "active_expert_range must"),
    ({"expert_num": 10241}, "at most 10240"),
    ({"quant_mode": 2}, "quant_mode must be"),
    ({"active_num": 5}, "not emulated"),
)
def test_routing_limits(changes, message):
    refuses("npu_moe_init_routing_v2", routing_arguments(), changes, message)


def test_unpermute():
    rows, order, weights = randn(12, 16), torch.randperm(12).int(), randn(4, 3)
    expected = torch.einsum("tkh,tk->th", rows[order].view(4, 3, 16), weights)
    close(run("npu_moe_token_unpermute", rows, order, weights), expected)
    assert torch.equal(run("npu_moe_token_unpermute", rows, order), rows[order])


def test_unpermute_reads_an_undefined_row_unless_its_weight_is_zero():
    rows = torch.tensor([[2.0], [torch.nan], [torch.nan], [torch.nan]])
    out = run("npu_moe_token_unpermute", rows, int32(0, 1, 0, 1), torch.tensor([[3, 0], [3, 1e-9]]))
    assert out[0] == 6
    assert out[1].isnan()


@limits(
    ({"sorted_indices": torch.Tensor.long}, "sorted_indices must be"),
    ({"sorted_indices": int32(0, -1, 2, 3)}, "must lie in [0, 3]"),
    ({"probs": randn(2, 3)}, "one weight for each row"),
    ({"padded_mode": True}, "padded_mode must be"),
)
def test_unpermute_limits(changes, message):
    legal = {"permuted_tokens": randn(4, 8), "sorted_indices": int32(0, 1, 2, 3), "probs": randn(2, 2)}
    refuses("npu_moe_token_unpermute", legal, changes, message)
