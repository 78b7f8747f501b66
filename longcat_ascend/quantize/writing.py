"""Writes a W8A8 checkpoint in msModelSlim's layout, shard by shard and piece by piece."""

import hashlib
import shutil
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import torch
from tqdm import tqdm

from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE, INDEX_FILE, REPORT_FILE, write_json
from longcat_ascend.checkpoint.layout import TensorSpec
from longcat_ascend.checkpoint.modelslim import description_of
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.shards import ShardPlan, index_of, plan_shards
from longcat_ascend.errors import UserError
from longcat_ascend.files import write_whole
from longcat_ascend.quantize.destination import Journal, stamp_of
from longcat_ascend.quantize.recipe import Int8Recipe

PIECE_ELEMENTS = 1 << 22
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


def bytes_to_write(source: Checkpoint, recipe: Int8Recipe, destination: Path) -> int:
    """Less the shards that an earlier run has left there."""
    shards = sum(plan.size for plan in _plans(source, recipe).values() if not _is_there(plan, destination))
    return shards + sum(path.stat().st_size for path in _companions(source.folder))


def write_weights(source: Checkpoint, recipe: Int8Recipe, destination: Path, journal: Journal) -> None:
    plans, digest = _plans(source, recipe), recipe.digest()
    with tqdm(desc="write", total=sum(plan.size for plan in plans.values()), unit="B", unit_scale=True) as progress:
        for shard, plan in plans.items():
            stamp = stamp_of(shard, digest)
            if journal.has(plan.file, stamp) and _is_there(plan, destination):
                progress.update(plan.size)
                continue
            (destination / plan.file).unlink(missing_ok=True)  # so that its old stamp can never vouch for a new file
            journal.record(plan.file, stamp)
            _write_shard(source, recipe, plan, destination, progress)
    specs = recipe.specs({name: tensor.spec for name, tensor in source.stored.items()})
    write_json(destination / DESCRIPTION_FILE, description_of(specs))
    write_json(destination / INDEX_FILE, index_of(list(plans.values())))


def remove_earlier_companions(destination: Path, journal: Journal) -> None:
    """They may be another source's. A file that the user has added or edited is not in the journal, and stays."""
    for path in _companions(destination):
        if journal.has(*_copy_step(path, destination)):
            path.unlink()
            if path.parent != destination and not any(path.parent.iterdir()):
                path.parent.rmdir()


def copy_companions(source: Path, destination: Path, journal: Journal) -> None:
    companions = _companions(source)
    for path in companions:
        journal.record(*_copy_step(path, source))
    journal.sync()  # so that no copy outlives its record in a power cut
    for path in (*companions, source / CONFIG_FILE):  # the config last: nothing loads without it
        copy = destination / path.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        with path.open("rb") as original, write_whole(copy) as file:
            shutil.copyfileobj(original, file)


def finite_pieces(source: Checkpoint, name: str) -> Iterator[tuple[slice, torch.Tensor]]:
    """Some rows at a time. None is a view, so the pages read are let go at once."""
    spec, shard, _ = source.stored[name]
    count = max(PIECE_ELEMENTS // spec.shape[-1], 1) if len(spec.shape) == 2 else spec.shape[0]
    for rows in (slice(start, start + count) for start in range(0, spec.shape[0], count)):
        piece = source.tensor(name)[rows].clone()
        if not torch.stack(piece.aminmax()).isfinite().all():
            raise UserError(f"{name} in {shard} holds NaN or infinity. Download that shard again, and run this again.")
        yield rows, piece


def _plans(source: Checkpoint, recipe: Int8Recipe) -> dict[Path, ShardPlan]:
    """One shard for each of the source's."""
    groups: dict[Path, dict[str, TensorSpec]] = defaultdict(dict)
    for name, tensor in source.stored.items():
        groups[tensor.shard][name] = tensor.spec
    return dict(zip(groups, plan_shards(list(map(recipe.specs, groups.values()))), strict=True))


def _is_there(plan: ShardPlan, destination: Path) -> bool:
    path = destination / plan.file
    return path.exists() and path.stat().st_size == plan.size


def _companions(folder: Path) -> list[Path]:
    """The tokenizer, the chat templates, the licence and whatever else lies beside the weights."""
    return [
        path
        for path in (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
        if path.is_file()
        and path.name not in (CONFIG_FILE, DESCRIPTION_FILE, REPORT_FILE)
        and not path.name.startswith(".")
        and not _WEIGHT_SUFFIXES.intersection(path.suffixes)
    ]


def _copy_step(path: Path, folder: Path) -> tuple[str, str]:
    """The name is hashed too, since a step's name can hold no space."""
    with path.open("rb") as file:
        return stamp_of(str(path.relative_to(folder))), hashlib.file_digest(file, "sha256").hexdigest()


def _write_shard(source: Checkpoint, recipe: Int8Recipe, plan: ShardPlan, destination: Path, progress: tqdm) -> None:
    with write_whole(destination / plan.file) as file:
        progress.update(file.write(plan.header))
        offsets = dict(plan.offsets)
        for name in filter(source.stored.__contains__, plan.offsets):
            for rows, piece in finite_pieces(source, name):
                for part, converted in recipe.convert(name, piece, rows).items():
                    file.seek(offsets[part])
                    progress.update(file.write(converted.view(torch.uint8).numpy().data))
                    offsets[part] += converted.nbytes
