import pytest

from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.reference import load


@pytest.fixture(scope="session")
def small(tmp_path_factory):
    """Top-K 128, with 16 sinks and a window of 64."""
    return write_random(tmp_path_factory.mktemp("small"))


@pytest.fixture(scope="session")
def small_reference(small):
    return load(small)
