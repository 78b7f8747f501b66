"""The arithmetic of the comparisons, on seeded inputs."""

import pytest
import torch

from longcat_ascend.accuracy.scores import TOP, Scores, difference
from longcat_ascend.comparison.measure import Measure, shortfall


def top(scores, count):
    return torch.zeros_like(scores, dtype=torch.bool).scatter_(1, scores.topk(count).indices, True)


@pytest.mark.parametrize("seed", range(10))
def test_a_choice_may_differ_by_near_ties_but_by_nothing_else(seed):
    exact, one, other = torch.randn(3, 200, 300, generator=torch.Generator().manual_seed(seed))
    twin, device, everything = exact + 0.01 * one, exact + 0.01 * other, torch.ones(200, 300, dtype=torch.bool)
    *rounded, overlap = shortfall(top(device, 100), everything, exact, twin)
    assert 0.95 < overlap < 1
    assert Measure("", "", *rounded).excess() < 1
    device[7, exact[7].argmax()] = -9  # one token loses its best key
    assert Measure("", "", *shortfall(top(device, 100), everything, exact, twin)[:2]).excess() > 1


@pytest.mark.parametrize("seed", range(10))
def test_kl_is_exact_when_every_token_is_reported_and_a_lower_bound_when_not(seed):
    generator = torch.Generator().manual_seed(seed)
    for vocabulary in (TOP, 200):
        exact, shift = torch.randn(2, 50, vocabulary, generator=generator)
        found, following = exact + 0.3 * shift, torch.randint(vocabulary, (50,), generator=generator)
        p, q = exact.log_softmax(-1), found.log_softmax(-1)
        kl = (p.exp() * (p - q)).sum(-1)
        ours = difference(*(Scores.computed(torch.clone, logits, following) for logits in (found, exact)))
        assert torch.equal(ours.same_top, exact.argmax(-1) == found.argmax(-1))
        assert (ours.kl <= kl + 1e-5).all()
        assert (vocabulary == TOP) == torch.allclose(ours.kl, kl, atol=1e-5)
        assert (vocabulary == TOP) == torch.allclose(ours.errors, (p - q).abs().mean(-1), atol=1e-5)
