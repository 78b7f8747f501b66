import pytest
import torch

from tests.emulator.ops.calls import int32, limits, randn, refuses, run


@pytest.mark.parametrize("k", [None, int32(1, 5, 20, 40)])
def test_keeps_the_fewest_of_the_best_k_that_reach_p(k):
    logits, p = randn(4, 40), torch.tensor([0.9, 0.0, 0.5, 1.0])
    out = run("npu_top_k_top_p", logits, p, k)
    for row in range(4):
        best = logits[row].topk(40 if k is None else int(k[row]))
        mass = best.values.double().softmax(0)
        kept = best.indices[: next((n for n in range(1, len(mass)) if mass[:n].sum() >= p[row]), len(mass))]
        assert torch.equal(out[row], torch.full((40,), -torch.inf).index_put((kept,), logits[row, kept]))


def test_k_alone_keeps_ties():
    assert run("npu_top_k_top_p", torch.tensor([[2.0, 1, 2]]), k=int32(1)).tolist() == [[2, -torch.inf, 2]]


@limits(
    ({"k": torch.Tensor.long}, "k must be"),
    ({"k": int32(0)}, "k must lie in [1, 8]"),
    ({"p": torch.Tensor.half}, "p must be"),
    ({"p": lambda p: p + 1}, "p must lie in [0, 1]"),
    ({"p": None, "k": None}, "p or k is required"),
)
def test_limits(changes, message):
    refuses("npu_top_k_top_p", {"logits": randn(1, 8), "p": torch.tensor([0.5]), "k": int32(3)}, changes, message)
