import pytest

from longcat_ascend.cli import quantize


@pytest.fixture(autouse=True)
def leave_the_thread_count_alone(monkeypatch):
    monkeypatch.setattr(quantize, "use_all_cores", lambda: None)  # it would outlast the test
