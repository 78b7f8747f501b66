import itertools
import os
import re
import shutil
import signal
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
from safetensors.torch import load_file

from longcat_ascend.checkpoint.files import UNFINISHED_FILE
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.synthetic import write_random
from longcat_ascend.cli import main
from longcat_ascend.errors import UserError
from longcat_ascend.files import PARTIAL_FILES
from longcat_ascend.quantize import convert, quantize, writing
from longcat_ascend.quantize.calibration import Calibrator
from longcat_ascend.quantize.destination import claim
from longcat_ascend.reference import load
from tests.checkpoint.edits import put_tensor


@pytest.fixture
def source(tmp_path):
    folder = write_random(tmp_path / "source", "tiny", num_layers=1, n_routed_experts=4)
    (folder / "chat_template.jinja").write_text("template")
    (tmp_path / "blob").write_text("tokenizer")
    (folder / "tokenizer_config.json").symlink_to("../blob")  # as in the hub's cache
    return folder


@pytest.fixture
def out(tmp_path):
    return tmp_path / "new" / "w8a8"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def interrupt(source, out, at_sync):
    """Stops the converter just before its nth file would be safe on disk."""
    syncs = itertools.count()

    def fsync(_):
        if next(syncs) == at_sync:
            raise KeyboardInterrupt

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "fsync", fsync)
        assert main(["quantize", str(source), str(out)]) == 2


def test_converts_in_pieces_and_leaves_the_source_alone(source, out, monkeypatch, capsys):
    monkeypatch.setattr(writing, "PIECE_ELEMENTS", 1000)
    before = contents(source)
    assert main(["quantize", str(source), str(out), "--no-calibration"]) == 0
    assert f"vllm serve {out}" in capsys.readouterr().out
    assert contents(source) == before
    after = contents(out)
    assert set(after) == {*before, "quant_model_description.json", "quantize_report.json"}
    assert all(after[name] == before[name] for name in ("config.json", "tokenizer_config.json", "chat_template.jinja"))

    original = Checkpoint.open(source)
    written = {name: tensor for shard in out.glob("*.safetensors") for name, tensor in load_file(shard).items()}
    for name in original.stored:
        if (scale := written.get(f"{name}_scale")) is None:
            torch.testing.assert_close(written[name], original.tensor(name), rtol=0, atol=0)
        else:
            assert ((written[name] * scale - original.tensor(name)).abs() <= 0.501 * scale).all()
            assert not written[f"{name}_offset"].any()


def test_the_reference_runs_the_result(source, out):
    prompt = list(range(3, 30))
    error = (load(quantize(source, out).folder).logits(prompt) - load(source).logits(prompt)).abs()
    assert 0 < error.median() < 0.05


# The marker, 2 stages of calibration, 3 shards, the description, index, report and journal, 2 companions, the config.
@pytest.mark.parametrize("at_sync", range(13))
def test_an_interrupted_run_is_refused_and_then_resumed(source, out, tmp_path, monkeypatch, at_sync):
    uninterrupted = contents(quantize(source, tmp_path / "uninterrupted").folder)
    interrupt(source, out, at_sync)
    assert not (out / "config.json").exists()
    with pytest.raises(UserError, match="unfinished"):
        Checkpoint.open(out)
    finished = {path: path.stat().st_mtime_ns for path in out.glob("*.safetensors")}
    assert len(finished) == min(max(at_sync - 3, 0), 3)
    examined, examine = [], Calibrator.examine
    monkeypatch.setattr(Calibrator, "examine", lambda self, stage: examined.append(stage) or examine(self, stage))
    quantize(source, out)
    assert len(examined) == min(max(3 - at_sync, 0), 2)
    assert {path: path.stat().st_mtime_ns for path in finished} == finished
    assert contents(out) == uninterrupted


def test_what_a_killed_run_was_writing_is_removed(source, out, tmp_path):
    kill = "import os; os.replace = lambda *_: os.kill(os.getpid(), 9)"
    script = f"from longcat_ascend.quantize import quantize; {kill}; quantize({str(source)!r}, {str(out)!r})"
    assert subprocess.run([sys.executable, "-c", script], check=False).returncode == -signal.SIGKILL
    (partial,) = out.rglob(PARTIAL_FILES)
    shutil.copy(partial, out / ".model-00001-of-00003.safetensors.1.partial")  # as a later kill leaves it
    assert contents(quantize(source, out).folder) == contents(quantize(source, tmp_path / "uninterrupted").folder)


def test_the_command_takes_all_cores_before_it_starts(source, out, monkeypatch):
    had_started = []
    monkeypatch.setattr("longcat_ascend.cli.quantize.use_all_cores", lambda: had_started.append(out.exists()))
    assert main(["quantize", str(source), str(out)]) == 0
    assert had_started == [False]


def test_progress_goes_to_stderr_and_reaches_its_end_after_a_resume(source, out, capsys):
    interrupt(source, out, at_sync=4)
    capsys.readouterr()
    assert main(["quantize", str(source), str(out)]) == 0
    printed = capsys.readouterr()
    for step in ("calibrate", "write"):
        assert re.findall(rf"{step}: +(\d+)%", printed.err)[-1] == "100"
        assert f"{step}:" not in printed.out


def test_a_run_resumed_with_other_options_follows_them(source, out, tmp_path):
    interrupt(source, out, at_sync=6)
    folders = [quantize(source, folder, attention="bfloat16").folder for folder in (out, tmp_path / "uninterrupted")]
    assert contents(folders[0]) == contents(folders[1])


def test_resumes_after_a_damaged_shard_is_downloaded_again(source, out, tmp_path):
    name, before = "model.layers.0.mlp.experts.2.up_proj.weight", contents(source)
    shard = Checkpoint.open(source).stored[name].shard
    put_tensor(source, name, torch.full((32, 96), torch.nan, dtype=torch.bfloat16))
    with pytest.raises(UserError, match="Download"):
        quantize(source, out)
    shard.write_bytes(before[shard.name])
    assert contents(quantize(source, out).folder) == contents(quantize(source, tmp_path / "uninterrupted").folder)


def test_work_on_a_shard_that_has_changed_is_done_again(source, out, tmp_path):
    interrupt(source, out, at_sync=6)
    put_tensor(source, "model.layers.0.mlps.0.up_proj.weight", torch.full((128, 96), 0.01, dtype=torch.bfloat16))
    assert contents(quantize(source, out).folder) == contents(quantize(source, tmp_path / "uninterrupted").folder)


def test_does_not_resume_from_another_model(source, out, tmp_path):
    interrupt(source, out, at_sync=2)
    with pytest.raises(UserError, match="another model"):
        quantize(write_random(tmp_path / "other", "tiny", num_layers=1, n_routed_experts=5), out)


@pytest.mark.parametrize("in_place", [False, True])
def test_other_weights_with_the_same_names_sizes_and_times_are_not_mixed_in(source, out, tmp_path, in_place):
    other = shutil.copytree(source, tmp_path / "other")
    write_random(other, "tiny", seed=1, num_layers=1, n_routed_experts=4)
    for shard in tmp_path.glob("*/*.safetensors"):
        os.utime(shard, (1, 1))
    interrupt(source, out, at_sync=5)
    resumed = quantize(shutil.copytree(other, source, dirs_exist_ok=True) if in_place else other, out)
    assert contents(resumed.folder) == contents(quantize(other, tmp_path / "uninterrupted").folder)


def test_another_sources_companions_are_removed_and_the_users_files_are_kept(source, out, tmp_path):
    other = shutil.copytree(source, tmp_path / "other")
    (other / "chat_template.jinja").unlink()
    (source / "additional_chat_templates").mkdir()
    for name in ("additional_chat_templates/tool use.jinja", "README.md"):
        (source / name).write_text("the first source's")
    interrupt(source, out, at_sync=14)  # the config's, which is the last
    assert (out / "additional_chat_templates/tool use.jinja").exists()
    users = {"notes.txt": b"template", "README.md": b"edited by the user"}
    for name, content in users.items():
        (out / name).write_bytes(content)
    quantize(other, out)
    assert not (out / "additional_chat_templates").exists()
    assert contents(out) == contents(quantize(other, tmp_path / "uninterrupted").folder) | users


def test_does_not_resume_another_releases_run(source, out, monkeypatch):
    interrupt(source, out, at_sync=2)
    monkeypatch.setattr(convert, "version", lambda _: "99.0")
    with pytest.raises(UserError, match="another release"):
        quantize(source, out)


def test_two_runs_cannot_share_a_folder(source, out):
    with claim(out, "first"), pytest.raises(UserError, match="Another"):
        quantize(source, out)


def test_too_little_disk_is_refused_before_writing(source, out, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
    with pytest.raises(UserError, match="disk space"):
        quantize(source, out)
    assert not out.parent.exists()


@pytest.mark.parametrize(
    ("destination", "cause"),
    [("source", "is the source"), ("link/w8a8", "inside it"), (".", "not an empty"), ("blob", "not an empty")],
)
def test_never_writes_among_other_files(source, tmp_path, destination, cause):
    (tmp_path / "link").symlink_to(source)
    before = sorted(tmp_path.rglob("*"))
    with pytest.raises(UserError, match=cause):
        quantize(source, tmp_path / destination)
    assert sorted(tmp_path.rglob("*")) == before


def test_a_quantised_source_is_refused(source, out, tmp_path):
    with pytest.raises(UserError, match="already quantised"):
        quantize(quantize(source, out).folder, tmp_path / "twice")


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_a_weight_that_is_not_finite_is_named(source, out, value):
    name = "model.layers.0.mlp.experts.2.up_proj.weight"
    put_tensor(source, name, torch.ones(32, 96).index_put_((torch.tensor(3), torch.tensor(5)), torch.tensor(value)))
    with pytest.raises(UserError, match=name):
        quantize(source, out)
    assert (out / UNFINISHED_FILE).exists()
