import ctypes
import multiprocessing
import os
import signal

import pytest

from longcat_ascend.host import risky_step
from longcat_ascend.host.risky_step import RiskyStep, notes_folder

ENDS = {
    "hangs": lambda: ctypes.PyDLL(None).sleep(600),  # holding the GIL, as a stuck device call may
    "is killed": lambda: os.kill(os.getpid(), signal.SIGKILL),
}


@pytest.fixture
def step(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    return RiskyStep("the step", "eight devices")


@pytest.mark.parametrize("end", ENDS)
def test_the_next_start_knows_of_a_step_that_ended_its_process(step, monkeypatch, end):
    monkeypatch.setattr(risky_step, "SECONDS_ALLOWED", 0.5 if end == "hangs" else 600)
    child = multiprocessing.get_context("fork").Process(target=step.watched()(ENDS[end]))
    child.start()
    child.join()
    assert child.exitcode == (1 if end == "hangs" else -signal.SIGKILL)
    assert "the step hung, crashed" in RiskyStep("the step", "eight devices").earlier_failure()
    assert not RiskyStep("the step", "four devices").earlier_failure()
    assert not RiskyStep("another", "eight devices").earlier_failure()


def test_a_step_under_way_or_interrupted_is_no_failure(step):
    with pytest.raises(KeyboardInterrupt), step.watched():
        assert len(list(notes_folder().iterdir())) == 1
        assert not step.earlier_failure()
        raise KeyboardInterrupt
    assert not list(notes_folder().iterdir())


def test_a_folder_that_cannot_be_written_does_not_stop_the_step(step, tmp_path):
    (tmp_path / "longcat-ascend").touch()
    with step.watched():
        assert not step.earlier_failure()
