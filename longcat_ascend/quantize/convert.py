"""`quantize`, step by step: calibrate, choose each module's format, write, and measure the damage."""

import contextlib
import json
import math
import shutil
from dataclasses import asdict
from importlib.metadata import version
from pathlib import Path
from typing import Any

from safetensors import safe_open
from safetensors.torch import save
from torch import Tensor
from tqdm import tqdm

from longcat_ascend.checkpoint.files import CONFIG_FILE, REPORT_FILE, read_json, write_json
from longcat_ascend.checkpoint.reader import BrokenCheckpoint, Checkpoint
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8, WeightFormat
from longcat_ascend.errors import UserError
from longcat_ascend.files import write_whole
from longcat_ascend.quantize.calibration import Calibration, Calibrator
from longcat_ascend.quantize.damage import Damage, measure_damage
from longcat_ascend.quantize.destination import Journal, check_destination, check_free_space, claim, stamp_of
from longcat_ascend.quantize.recipe import ATTENTION_CHOICES, Int8Recipe, choose_format, suffers
from longcat_ascend.quantize.samples import Sample, calibration_sample, held_out_sample
from longcat_ascend.quantize.smoothing import MTP, stages
from longcat_ascend.quantize.writing import (
    bytes_to_write,
    copy_companions,
    finite_pieces,
    remove_earlier_companions,
    write_weights,
)

_SAVED_STAGES = ".calibration"  # a folder in the destination, until the end


def quantize(
    source: str | Path,
    destination: str | Path,
    revision: str | None = None,
    *,
    attention: str = "auto",
    calibrate: bool = True,
    calibration_text: Path | None = None,
) -> Checkpoint:
    """Run again after an interruption, it keeps its finished work. A broken result raises BrokenCheckpoint."""
    if attention not in ATTENTION_CHOICES:
        raise UserError(f"attention is {attention!r}. Choose from {', '.join(ATTENTION_CHOICES)}.")
    original, destination = _open_original(source, revision), Path(destination).expanduser()
    config, held_out = original.config, held_out_sample(original)
    sample = calibration_sample(original, calibration_text) if calibrate else Sample("none", [])
    check_destination(destination, original.folder)
    if not any(destination.glob("*.safetensors")):  # before hours of calibration; the exact size is known after it
        saved_bytes = len(stages(config)) * sample.size * config.hidden_size * 4
        check_free_space(destination, bytes_to_write(original, Int8Recipe(config, W8A8, {}), destination) + saved_bytes)

    shards = {name: tensor.shard.name for name, tensor in original.stored.items()}
    job = stamp_of(version("longcat-ascend"), read_json(original.folder / CONFIG_FILE), shards)
    with claim(destination, job) as journal:
        remove_earlier_companions(destination, journal)
        found = _calibrate(original, sample, destination / _SAVED_STAGES, journal) if calibrate else Calibration()
        recipe = Int8Recipe(config, choose_format(config, found.errors, attention), found.scales)
        check_free_space(destination, bytes_to_write(original, recipe, destination))
        (destination / REPORT_FILE).unlink(missing_ok=True)
        write_weights(original, recipe, destination, journal)
        written = Checkpoint.open(destination, config=config, allow_unfinished=True)
        damage = measure_damage(original, written, held_out.prompts)
        write_json(destination / REPORT_FILE, _report(sample, found, recipe.weight_format, held_out, damage))
        copy_companions(original.folder, destination, journal)
        shutil.rmtree(destination / _SAVED_STAGES, ignore_errors=True)
    return Checkpoint.open(destination)


def _open_original(source: str | Path, revision: str | None) -> Checkpoint:
    with contextlib.suppress(BrokenCheckpoint):
        original = Checkpoint.open(source, revision)
        if original.weight_format == BFLOAT16:
            return original
    raise UserError(f"{source} is already quantised. Serve it as it is, or give the bfloat16 checkpoint.")


def _calibrate(original: Checkpoint, sample: Sample, folder: Path, journal: Journal) -> Calibration:
    """Each stage is saved with its output, and is kept while no shard that led to it has changed."""
    folder.mkdir(exist_ok=True)
    calibrator, found = Calibrator(original, sample.prompts), Calibration()
    embedding = _tensors_of(original, "model.embed_tokens", "model.oe_embed_")
    stamp, hidden = stamp_of(sample.prompts, _shards_of(original, embedding)), calibrator.embed()
    _require_finite(hidden, original, embedding)
    for stage in tqdm(stages(original.config), desc="calibrate", unit="layer"):
        tensors = _tensors_of(original, *(("model.mtp.", "model.norm.") if stage == MTP else (f"{stage}.",)))
        stamp, path = stamp_of(stamp, _shards_of(original, tensors)), folder / stage
        if not (journal.has(stage, stamp) and path.exists()):
            path.unlink(missing_ok=True)
            journal.record(stage, stamp)
            hidden = calibrator.advance(stage, hidden)
            _require_finite(hidden, original, tensors)
            _save_stage(path, hidden, calibrator.examine(stage))
        hidden, of_stage = _load_stage(path)
        found.update(of_stage)
    return found


def _tensors_of(checkpoint: Checkpoint, *prefixes: str) -> list[str]:
    return [name for name in checkpoint.stored if name.startswith(prefixes)]


def _shards_of(checkpoint: Checkpoint, tensors: list[str]) -> list[Path]:
    return sorted({checkpoint.stored[name].shard for name in tensors})


def _require_finite(hidden: Tensor, checkpoint: Checkpoint, tensors: list[str]) -> None:
    if hidden.isfinite().all():
        return
    for name in tensors:
        for _ in finite_pieces(checkpoint, name):  # names the tensor at fault
            pass
    raise UserError(f"The model's activations overflow near {tensors[0]}. Download the checkpoint again.")


def _save_stage(path: Path, hidden: Tensor, found: Calibration) -> None:
    with write_whole(path) as file:
        file.write(save({"hidden": hidden, **found.scales}, {"errors": json.dumps(found.errors)}))


def _load_stage(path: Path) -> tuple[Tensor, Calibration]:
    with safe_open(path, "pt") as file:
        tensors = {name: file.get_tensor(name).clone() for name in file.offset_keys()}
        return tensors.pop("hidden"), Calibration(tensors, json.loads(file.metadata()["errors"]))


def _report(
    sample: Sample, found: Calibration, weight_format: WeightFormat, held_out: Sample, damage: Damage
) -> dict[str, Any]:
    def number(value: float) -> float | None:
        return float(f"{value:.4g}") if math.isfinite(value) else None  # JSON has no NaN

    floats = weight_format.float_groups
    figures = {name: number(value) for name, value in asdict(damage).items()}
    return {
        "broken": damage.is_broken,
        "damage": {"text": held_out.origin, "tokens": held_out.size, **figures},
        "calibration": {"text": sample.origin, "tokens": sample.size, "smoothed_activations": len(found.scales)},
        "bfloat16": sorted(floats),
        "int8_above_tolerance": [g for g, error in found.errors.items() if suffers(g, error) and g not in floats],
        "int8_errors": {group: number(error) for group, error in found.errors.items()},
    }
