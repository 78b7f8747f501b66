"""Where another port's reading suits the weights better, `check` says so."""

import pytest
import torch

from longcat_ascend.accuracy import readings
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.comparison import quantiles
from longcat_ascend.reference import Reference, load
from longcat_ascend.reference.readings import DRAFT_READINGS, MAIN_READINGS


@pytest.fixture(scope="module")
def weights(tmp_path_factory):
    return load(write_random(tmp_path_factory.mktemp("readings"), "tiny")).weights


@pytest.mark.parametrize(("name", "reading"), [(None, Reference), *MAIN_READINGS.items()])
def test_the_reading_that_wrote_a_text_wins_on_it(weights, name, reading):
    texts = [[first, *reading(weights).generate([first], 30)] for first in (5, 6)]
    assert (f"wins: {name}" if name else "No other reading") in readings.compare_text(weights, texts)


@pytest.mark.parametrize("name", DRAFT_READINGS)
def test_a_drafter_that_foresees_the_main_model_wins(weights, monkeypatch, name):
    class Foreseeing(Reference):
        def draft_hidden_states(self, texts, main):
            return [rows[None, 1:-2] for rows in main]

    texts = [list(range(5, 45)), list(range(100, 120))]
    assert "No other reading" in readings.compare_drafts(weights, texts)
    monkeypatch.setitem(DRAFT_READINGS, name, Foreseeing)
    assert f"1 if {name}" in readings.compare_drafts(weights, texts)
    assert f"wins: {name}" in readings.compare_drafts(weights, texts)


@pytest.mark.parametrize("wrong", [slice(0, 12), slice(100, 130)], ids=["one short request", "a chunk's edge"])
def test_a_fault_in_under_half_of_the_positions_fails(wrong):
    noise = torch.rand(200, generator=torch.Generator().manual_seed(0)) / 10
    errors = noise.flip(0)
    assert quantiles.excess_of_requests(errors.split([12, 188]), noise) <= 1
    errors[wrong] = 1
    assert quantiles.excess_of_requests(errors.split([12, 188]), noise) > 1
