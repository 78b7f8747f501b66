import pytest
import torch

from longcat_ascend.host import cores


@pytest.fixture(autouse=True)
def big_machine(monkeypatch):
    monkeypatch.setattr(cores.os, "sched_getaffinity", lambda _: range(96))
    monkeypatch.setattr(cores.psutil, "cpu_count", lambda logical: 192)


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, 96),
        ({"cpu.max": "max 100000\n"}, 96),
        ({"cpu.max": "750000 100000\n"}, 8),
        ({"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 96),
        ({"cpu/cpu.cfs_quota_us": "50000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 1),
    ],
)
def test_a_containers_quota_counts(tmp_path, files, expected):
    (tmp_path / "sys/fs/cgroup/cpu").mkdir(parents=True)
    for name, text in files.items():
        (tmp_path / "sys/fs/cgroup" / name).write_text(text)
    assert cores.usable_cores(tmp_path) == expected


@pytest.mark.parametrize(("setting", "is_raised"), [("1", True), ("", True), ("4", False)])
def test_the_images_single_thread_is_overridden_but_not_the_users_choice(monkeypatch, setting, is_raised):
    calls = []
    monkeypatch.setenv("OMP_NUM_THREADS", setting)
    monkeypatch.setattr(torch, "set_num_threads", calls.append)
    cores.use_all_cores()
    assert calls == [cores.usable_cores()] * is_raised
