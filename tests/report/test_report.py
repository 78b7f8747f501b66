import json
import os
import subprocess
import zipfile

import pytest

from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.cli import main
from longcat_ascend.report import run
from longcat_ascend.report.summary import EMULATED, summary
from longcat_ascend.report.timing import is_faster
from tests.model.contexts import load_vllm_ascend

SECRET = 'a "quoted" s3cret'


def members(archive):
    with zipfile.ZipFile(archive) as opened:
        return {name: opened.read(name).decode() for name in opened.namelist()}


def assert_whole(done, archive, ranks):
    report, files = json.loads(done.stdout), members(archive)
    assert (done.returncode, report["failures"], report["check"]["passed"]) == (0, {}, True), report["failures"]
    assert files.keys() == {"summary.md", "report.json", "check.log", "timing.log"}
    assert json.loads(files["report.json"]) == report
    timing = report["timing"]
    assert (timing["devices"], len(timing["steps"])) == (ranks, 3)
    assert all(step["measured_ms"] > 0 and step["modelled_ms"] > 0 for step in timing["steps"])
    assert all(op["measured_us"] > 0 and op["modelled_us"] > 0 for op in timing["ops"])
    assert {"npu_mla_prolog_v3", "npu_lightning_indexer", "npu_grouped_matmul"} <= {op["op"] for op in timing["ops"]}
    (tried,) = timing["settings"]
    assert list(tried["ms"]) == [step["step"] for step in timing["steps"]]
    return tried, files


@pytest.mark.emulator
def test_a_whole_report_says_that_emulated_times_mean_nothing(tmp_path):
    checkpoint, archive = write_random(tmp_path / "s3cret-folder", num_layers=1), tmp_path / "report.zip"
    command = ["longcat-ascend", "report", checkpoint, "-tp", "1", "--no-mtp", "--try", "prolog", "--json"]
    variables = os.environ | {"VLLM_API_KEY": "s3cret-folder"}  # so that every log quotes it
    done = subprocess.run([*command, "--output", archive], env=variables, stdout=subprocess.PIPE, text=True)
    tried, files = assert_whole(done, archive, ranks=1)
    assert tried["setting"] == "LONGCAT_ASCEND_PROLOG=off"
    assert "'prolog': False" in files["timing.log"]
    assert EMULATED in files["summary.md"]
    assert "<VLLM_API_KEY>" in files["check.log"]
    assert not [name for name, text in files.items() if "s3cret" in text]


@pytest.mark.full
def test_two_ranks_with_mtp_and_no_checkpoint(tmp_path):
    command = ["longcat-ascend", "report", "-tp", "2", "--try", "hccl", "--json"]
    done = subprocess.run(command, cwd=tmp_path, stdout=subprocess.PIPE, text=True)
    (archive,) = tmp_path.iterdir()
    assert assert_whole(done, archive, ranks=2)[0]["setting"].startswith("HCCL_OP_EXPANSION_MODE=")


@pytest.mark.parametrize("error", [RuntimeError(f"507015 with {SECRET}"), KeyboardInterrupt()])
def test_a_failed_stage_still_leaves_an_archive(tmp_path, monkeypatch, capsys, error):
    def fail(_):
        raise error

    monkeypatch.setenv("HF_TOKEN", SECRET)
    monkeypatch.setattr(run.doctor, "examine", lambda *_: [])
    monkeypatch.setattr(run.MachineReport, "_check", fail)
    monkeypatch.setattr(run.MachineReport, "_time", fail)
    assert main(["report", "--output", str(tmp_path / "report.zip")]) == 1
    files = members(tmp_path / "report.zip")
    expected = {"check", "timing"} if isinstance(error, RuntimeError) else {"last"}
    assert json.loads(files["report.json"])["failures"].keys() == expected
    assert "stage failed" in files["summary.md"]
    assert "s3cret" not in "".join([*files.values(), *capsys.readouterr()])


@pytest.mark.parametrize("flags", ["--batch 0", "--batch 300", "--context 10000000", "--output .", "--output no/a.zip"])
def test_bad_arguments_are_refused_before_any_work(tmp_path, monkeypatch, capsys, flags):
    monkeypatch.chdir(tmp_path)
    assert main(["report", *flags.split()]) == 2
    assert flags.split()[0] in capsys.readouterr().err


def test_each_shape_of_a_fused_op_is_timed_once_and_described_for_the_cost_model():
    load_vllm_ascend()
    import torch
    import torch_npu

    from longcat_ascend.report.op_timer import _FirstCalls

    x = torch.ones(3, 64, dtype=torch.bfloat16, device="npu")
    with _FirstCalls() as timed:
        for rows in (x, x * 2, x[:1]):
            torch_npu.npu_rms_norm(rows, x[0], 0.5)
    (first, seconds), (second, _) = timed.calls.values()
    assert (first.name, first.scalars, seconds > 0) == ("npu::npu_rms_norm", {"epsilon": 0.5}, True)
    assert [event.inputs[0].shape for event in (first, second)] == [(3, 64), (1, 64)]


def test_a_setting_counts_as_faster_only_beyond_the_noise():
    assert is_faster([9.0, 9.1, 9.2], [10.0, 10.1, 10.3])
    assert not is_faster([9.0, 9.1, 10.0], [10.0, 10.1, 10.3])
    assert not is_faster([9.9, 9.9, 9.9], [10.0, 10.0, 10.0])


@pytest.mark.parametrize(
    ("emulated", "checkpoint", "is_named"), [(False, "weights", True), (True, "weights", False), (False, None, False)]
)
def test_a_faster_setting_is_named_only_for_real_weights_on_a_real_device(emulated, checkpoint, is_named):
    timing = {"emulated": emulated, "devices": 8, "device": "Ascend910B1", "modelled_as": "A2"}
    timing["steps"] = [{"step": name, "measured_ms": 9.0, "modelled_ms": 8.0} for name in ("decode", "prefill")]
    timing["settings"] = [
        {"setting": "A=off", "ms": {"decode": 7.0, "prefill": 12.0}, "faster_at": ["decode"], "slower_at": ["prefill"]},
        {"setting": "B=off", "error": "The engine failed"},
    ]
    text = summary({"timing": timing, "checkpoint": checkpoint, "failures": {}}, [])
    assert ("A=off is faster here at: decode, but slower at: prefill." in text) == is_named
    assert "failed" in next(line for line in text.splitlines() if "B=off" in line)
