import pytest

from longcat_ascend.bench.reference import measure_full_size
from longcat_ascend.checkpoint.presets import preset_config


def test_measures_in_another_process():
    result = measure_full_size(tokens=40, config=preset_config("tiny"))
    assert (result.tokens, result.streamed) == (40, False)
    assert 0 < result.peak_memory_gib < 2


@pytest.mark.full
def test_a_full_size_checkpoint_needs_under_16_gib():
    result = measure_full_size()
    assert result.streamed
    assert result.peak_memory_gib < 16
