"""The outputs and files here are made up, in the layout that real ones have."""

import json
import os
import subprocess
import sys
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend import versions
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.doctor import devices, host, software
from longcat_ascend.doctor.finding import GIB

A2 = """\
+------------------------------------------------------------------------------------------+
| npu-smi 25.5.1                   Version: 25.5.1                                         |
+---------------------+---------------+----------------------------------------------------+
| NPU   Name          | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip                | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
+=====================+===============+====================================================+
| 0     910B3         | OK            | 91.0        41                0    / 0             |
| 0                   | 0000:C1:00.0  | 0           0    / 0          3300 / 65536         |
+=====================+===============+====================================================+
| 5     910B3         | {health}      | 95.5        44                0    / 0             |
| 0                   | 0000:02:00.0  | 0           0    / 0          60100/ 65536         |
+=====================+===============+====================================================+
| NPU     Chip        | Process id    | Process name             | Process memory(MB)      |
| 5       0           | 4242          | python3                  | 56800                   |
"""
A3 = """\
| NPU   Name          | Health        | Power(W)    Temp(C)           Hugepages-Usage(page)|
| Chip  Phy-ID        | Bus-Id        | AICore(%)   Memory-Usage(MB)  HBM-Usage(MB)        |
| 3     Ascend910     | OK            | 170.1       38                0    / 0             |
| 0     6             | 0000:91:00.0  | 0           0    / 0          3100 / 65536         |
| 3     Ascend910     | {health}      | -           37                0    / 0             |
| 1     7             | 0000:93:00.0  | 0           0    / 0          2900 / 65536         |
"""


def by_subject(findings):
    findings = list(findings)
    assert all(bool(finding.cure) == (finding.status != "ok") for finding in findings)
    return {finding.subject: finding for finding in findings}


def statuses(findings):
    return {subject: finding.status for subject, finding in by_subject(findings).items()}


def write(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


@pytest.mark.parametrize(("table", "chips", "card"), [(A2, "2 x 910B3", 5), (A3, "2 x Ascend910", 3)], ids=["A2", "A3"])
@settings(derandomize=True, max_examples=10, database=None)
@given(width=st.integers(1, 4))
def test_health_at_any_column_width(table, chips, card, width):
    table = table.replace(" ", " " * width)
    well, ill = (host.check_health(table.format(health=health)) for health in ("OK", "Alarm"))
    assert (well.status, ill.status) == ("ok", "warning")
    assert chips in well.detail
    assert ill.detail == f"card {card}: Alarm"


@pytest.mark.parametrize(
    ("output", "cure"), [("", "Mount"), ("dcmi module initialize failed. ret is -8020", "Another container")]
)
def test_unreadable_health_is_unknown(output, cure):
    finding = host.check_health(output)
    assert finding.status == "unknown"
    assert cure in finding.cure


def test_installation(tmp_path):
    assert set(statuses(host.check_installation(tmp_path, devices_work=False)).values()) == {"failed"}
    assert set(statuses(host.check_installation(tmp_path, devices_work=True)).values()) == {"unknown"}
    toolkit = "usr/local/Ascend/ascend-toolkit/latest/aarch64-linux/ascend_toolkit_install.info"
    write(tmp_path, {f"dev/{name}": "" for name in ("davinci_manager", "devmm_svm", "hisi_hdc", "davinci4")})
    write(tmp_path, {"usr/local/Ascend/driver/version.info": "Version=25.5.1\nascendhal_version=7.35\n"})
    write(tmp_path, {toolkit: f"package_name=Ascend-cann-toolkit\nversion={versions.CANN}\ninnerversion=V1\n"})
    assert set(statuses(host.check_installation(tmp_path, devices_work=False)).values()) == {"ok"}
    write(tmp_path, {toolkit: "version=8.2.RC1\n"})
    (tmp_path / "dev/hisi_hdc").unlink()
    found = by_subject(host.check_installation(tmp_path, devices_work=False))
    assert found["driver"].detail == "25.5.1"
    assert (found["CANN"].status, found["device nodes"].detail) == ("warning", "/dev lacks hisi_hdc")


def test_memory_limits_of_the_container(tmp_path, monkeypatch):
    write(tmp_path, {"sys/fs/cgroup/memory.max": f"{GIB // 8}\n", "dev/shm/file": ""})
    assert host.check_host_memory(tmp_path, GIB // 16).status == "ok"
    assert host.check_host_memory(tmp_path, GIB // 4).status == "warning"
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert host.check_shared_memory(tmp_path).status == "failed"


def test_devices_and_ops():
    idle, busy = ({"name": "Ascend910B3", "free": free * GIB, "total": 64 * GIB} for free in (61, 5))
    good = {"devices": [idle, idle], "ops": {"npu_a": True}, "wrong_build": ""}
    assert set(statuses(devices.check_devices(good, 2)).values()) == {"ok"}
    bad = {"devices": [idle, busy], "ops": {"npu_a": True, "npu_b": False}, "wrong_build": "A3 is not A2"}
    found = by_subject(devices.check_devices(bad, 4))
    assert statuses(found.values()) == {
        "devices": "failed",
        "image": "failed",
        "device memory": "warning",
        "ops": "failed",
    }
    assert "device 1" in found["device memory"].detail
    assert found["ops"].detail == "missing: npu_b"


def test_versions(monkeypatch):
    installed = {"vllm": "0.35.0+empty", "vllm-ascend": "0.30.0", "torch": "2.13.0+cpu", "torch-npu": "2.13.0.post1"}
    monkeypatch.setattr("importlib.metadata.version", installed.get)
    assert statuses(software.check_packages()) == {
        "vllm": "ok",
        "vllm-ascend": "warning",
        "torch": "ok",
        "torch-npu": "ok",
    }
    assert versions.untested() == ["vllm-ascend 0.30.0 (tested: 0.35.0rc1)"]


def test_a_plugin_list_that_leaves_us_out(monkeypatch):
    monkeypatch.setenv("VLLM_PLUGINS", "ascend")
    finding = software.check_plugin()
    assert finding.status == "failed"
    assert "longcat_ascend" in finding.detail


def test_a_broken_machine_gets_every_finding_and_leaks_nothing(tmp_path):
    checkpoint = write_random(tmp_path / "model", preset="tiny")
    shard = next(checkpoint.glob("*.safetensors"))
    os.truncate(shard, shard.stat().st_size - 1)
    write(tmp_path, {"torch_npu.py": "raise ImportError('libascend_hal.so: s3cret-key, https://me:pw@proxy.test')"})
    child = subprocess.run(
        [sys.executable, "-c", "from longcat_ascend.cli import main; exit(main())", "doctor", checkpoint, "--json"],
        env=os.environ | {"PYTHONPATH": str(tmp_path), "VLLM_API_KEY": "s3cret-key"},
        capture_output=True,
        text=True,
    )
    report = json.loads(child.stdout)
    found = {finding["subject"]: finding for finding in report["findings"]}
    assert (child.returncode, report["ready"]) == (1, False)
    assert "/usr/local/Ascend/driver" in found["devices"]["cure"]
    assert shard.name in found["checkpoint"]["detail"]
    assert "<VLLM_API_KEY>, https://<credentials>@proxy.test" in found["devices"]["detail"]
    assert "s3cret" not in child.stdout + child.stderr
