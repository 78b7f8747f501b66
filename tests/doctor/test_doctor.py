"""But for one test, the outputs and files here are made up, in the layout that real ones have."""

import argparse
import json
import os
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from longcat_ascend import versions
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.presets import PUBLISHED, preset_config
from longcat_ascend.checkpoint.synthetic import write_random, write_sparse
from longcat_ascend.doctor import devices, engine, host, npu_smi, software
from longcat_ascend.host.shared_memory import shared_bytes
from longcat_ascend.spec.chips import GIB
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.flags import add_engine_flags
from longcat_ascend.spec.memory import MemoryBudget, table_bytes

REAL = Path(__file__).parents[3] / "shared/real/host"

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
    assert all(bool(finding.fix) == (finding.status != "ok") for finding in findings)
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
    well, ill = (npu_smi.check_health(table.format(health=health)) for health in ("OK", "Alarm"))
    assert (well.status, ill.status) == ("ok", "warning")
    assert chips in well.detail
    assert ill.detail == f"card {card}: Alarm"


@pytest.mark.parametrize(
    ("output", "fix"), [("", "Mount"), ("dcmi module initialize failed. ret is -8020", "Another container")]
)
def test_unreadable_health_is_unknown(output, fix):
    finding = npu_smi.check_health(output)
    assert finding.status == "unknown"
    assert fix in finding.fix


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


@pytest.mark.parametrize(
    ("version", "status"),
    [("24.1.rc3.7", "warning"), ("25.5.rc1", "warning"), ("25.5.0", "warning"), ("25.5.1", "ok"), ("26.2.RC1", "ok")],
)
def test_a_driver_too_old_for_graphs(tmp_path, version, status):
    write(tmp_path, {"usr/local/Ascend/driver/version.info": f"Version={version}\n"})
    assert statuses(host.check_installation(tmp_path, devices_work=True))["driver"] == status


@pytest.mark.parametrize(
    ("names", "status"),
    [
        ("910B1 910B2C 910B4-1 Ascend910 Ascend910B3 Ascend910B4-1 Ascend910_9391", "ok"),
        ("310P3 Ascend310P3 Ascend310B1 910A 910B Ascend910B 910ProB Ascend910PremiumA", "failed"),
        ("Ascend950PR_9579", "warning"),
    ],
)
def test_chips_by_the_name_that_npu_smi_or_torch_gives(names, status):
    for name in names.split():
        listed = npu_smi.chip_names(A2.format(health="OK").replace("910B3", name))
        assert listed == [name, name]
        assert statuses(devices.check_chip(listed)) == {"chip": status}


@pytest.mark.skipif(not REAL.is_dir(), reason="needs the real outputs")
def test_real_outputs(tmp_path):
    tables = {file.name: file.read_text() for file in REAL.glob("npu-smi_*")}
    assert tables
    for name, table in tables.items():
        assert npu_smi.check_health(table).status == "ok"
        assert len(npu_smi.chip_names(table)) == table.count(" 0000:")
        expected = "ok" if name.startswith(("npu-smi_a2", "npu-smi_a3")) else "failed"
        assert statuses(devices.check_chip(npu_smi.chip_names(table))) == {"chip": expected}
    places = {"driver_*": "driver/version.info", "ascend_toolkit_*": "cann/x86_64-linux/ascend_toolkit_install.info"}
    write(tmp_path / "usr/local/Ascend", {to: next(REAL.glob(name)).read_text() for name, to in places.items()})
    found = by_subject(host.check_installation(tmp_path, devices_work=True))
    assert found["driver"].detail == "25.0.rc1.1, older than 25.5.1"
    assert found["CANN"].detail == f"8.3.RC2, not {versions.CANN}"


@pytest.fixture(scope="module")
def published(tmp_path_factory):
    return write_sparse(tmp_path_factory.mktemp("published"), PUBLISHED)


@pytest.mark.parametrize(
    ("device_gib", "flags", "tables", "free_gib", "expected"),
    [
        ([61] * 8, "", "", 60, ("ok", "ok")),
        ([61] * 2, "", "", 60, ("ok", "failed")),  # the tables go to the host, and start-up needs 62.2 GiB
        ([61] * 2, "", "", 63, ("ok", "warning")),
        ([61] * 2, "", "", 70, ("ok", "ok")),
        ([61] * 2, "", "Device", 60, ("failed", "ok")),
        ([61] * 8, "", " HOST ", 60, ("ok", "failed")),
        ([61] * 8, "--ngram-tables device", "host", 60, ("ok", "ok")),
        ([61] * 4, "--ngram-tables device --max-model-len 900000", "", 60, ("warning", "ok")),
        ([61] * 8, "-tp 8 -dp 2 --kv-offloading-size 40", "", 60, ("ok", "ok")),  # one of two hosts
        ([61] * 16, "-tp 8 -dp 2 --kv-offloading-size 40", "", 60, ("ok", "warning")),
        ([61] * 8, "-tp 3", "", 60, ("failed", None)),
    ],
)
def test_the_engine_is_judged_as_start_up_would(published, monkeypatch, device_gib, flags, tables, free_gib, expected):
    monkeypatch.setattr(os, "environ", os.environ | {"LONGCAT_ASCEND_NGRAM_TABLES": tables})
    monkeypatch.setattr(engine, "available_bytes", lambda _: free_gib * GIB)
    add_engine_flags(parser := argparse.ArgumentParser())
    sizes = [size * GIB for size in device_gib]
    found = statuses(engine.check_engine(Path("/"), str(published), parser.parse_args(flags.split()), sizes))
    assert (found["engine"], found.get("host memory")) == expected


def test_tables_that_another_engine_holds_are_not_counted_again(tmp_path):
    config = LongcatConfig.from_dict(preset_config("tiny", oe_vocab_size_ratio=37))
    budget = MemoryBudget(config, EngineSpec(ngram_tables="host", max_num_seqs=1, max_model_len=8), GIB)
    write(tmp_path, {"sys/fs/cgroup/memory.max": f"{table_bytes(config)}\n"})
    assert engine.check_host_memory(tmp_path, budget).status == "failed"
    with shared_bytes("held", table_bytes(config), lambda _: None):
        assert engine.check_host_memory(tmp_path, budget).status == "ok"


def test_a_mistyped_variable(monkeypatch):
    monkeypatch.setenv("LONGCAT_ASCEND_PROLOG", "false")
    assert software.check_settings().status == "failed"


def test_a_device_that_hangs_is_named(tmp_path, monkeypatch):
    hanging = "from longcat_ascend.host import risky_step; from longcat_ascend.doctor import probe; import time"
    hanging += "\nrisky_step.SECONDS_ALLOWED = 0.1\nwith probe._stage('device 3'): time.sleep(600)"
    run = subprocess.run
    monkeypatch.setattr(subprocess, "run", lambda _, **options: run([sys.executable, "-c", hanging], **options))
    assert devices.run_probe(None) == {"error": "no answer from device 3 in 300 s"}


def test_dockers_default_shared_memory_is_too_small(tmp_path, monkeypatch):
    write(tmp_path, {"dev/shm/file": ""})
    monkeypatch.setattr("shutil.disk_usage", lambda _: SimpleNamespace(free=64 << 20))
    assert host.check_shared_memory(tmp_path).status == "failed"


def test_devices_and_ops():
    idle, busy = ({"name": "Ascend910B3", "free": free * GIB, "total": 64 * GIB} for free in (61, 5))
    good = {"devices": [idle, idle], "ops": {"npu_a": True}, "wrong_build": ""}
    assert set(statuses(devices.check_devices(good, 2, 0.92)).values()) == {"ok"}
    bad = {"devices": [idle, busy], "ops": {"npu_a": True, "npu_b": False}, "wrong_build": "A3 is not A2"}
    found = by_subject(devices.check_devices(bad, 4, 0.92))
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
    installed["transformers"] = "5.19.0"
    monkeypatch.setattr("importlib.metadata.version", installed.get)
    assert statuses(software.check_packages()) == {
        "vllm": "ok",
        "vllm-ascend": "warning",
        "packages": "failed",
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
    assert "/usr/local/Ascend/driver" in found["devices"]["fix"]
    assert shard.name in found["checkpoint"]["detail"]
    assert "<VLLM_API_KEY>, https://<credentials>@proxy.test" in found["devices"]["detail"]
    assert "s3cret" not in child.stdout + child.stderr
