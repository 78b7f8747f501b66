"""Writes a W8A8 checkpoint in msModelSlim's layout, shard by shard and piece by piece."""

import shutil
from collections import defaultdict
from pathlib import Path

import torch
from tqdm import tqdm

from longcat_ascend.checkpoint import layout
from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE, INDEX_FILE, json_bytes, read_json
from longcat_ascend.checkpoint.modelslim import description_of
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.checkpoint.shards import ShardPlan, index_of, plan_shards
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8
from longcat_ascend.errors import UserError
from longcat_ascend.files import write_whole
from longcat_ascend.maths.int8 import quantize_rows
from longcat_ascend.quantize.destination import check_destination, check_free_space, claim, stamp_of

PIECE_ELEMENTS = 1 << 22
_WEIGHT_SUFFIXES = {".safetensors", ".bin", ".pt", ".pth", ".gguf"}


def quantize(source: str | Path, destination: str | Path, revision: str | None = None) -> Checkpoint:
    """Run again after an interruption, it keeps the shards that were finished."""
    checkpoint, destination = Checkpoint.open(source, revision), Path(destination).expanduser()
    if checkpoint.weight_format != BFLOAT16:
        raise UserError(f"{source} is already quantised. Serve it as it is, or give the bfloat16 checkpoint.")
    check_destination(destination, checkpoint.folder)
    plans, companions = _plan(checkpoint), _companions(checkpoint.folder)
    remaining = [plan for plan in plans if not _is_finished(plan, destination)]
    remaining_bytes, total_bytes = sum(plan.size for plan in remaining), sum(plan.size for plan in plans)
    check_free_space(destination, remaining_bytes + sum(path.stat().st_size for path in companions))

    job = stamp_of(read_json(checkpoint.folder / CONFIG_FILE), index_of(plans))
    with claim(destination, job) as journal:
        with tqdm(desc="quantize", total=total_bytes, unit="B", unit_scale=True) as progress:
            for plan in plans:
                stamp = stamp_of(*{checkpoint.stored[name].shard for name in plan.offsets if name in checkpoint.stored})
                if journal.has(plan.file, stamp) and _is_finished(plan, destination):
                    progress.update(plan.size)
                else:
                    _write_shard(checkpoint, plan, destination, progress)
                    journal.record(plan.file, stamp)
        description = description_of(layout.tensor_specs(checkpoint.config, W8A8))
        for name, content in ((DESCRIPTION_FILE, description), (INDEX_FILE, index_of(plans))):
            with write_whole(destination / name) as file:
                file.write(json_bytes(content))
        for path in (*companions, checkpoint.folder / CONFIG_FILE):  # the config last: nothing loads without it
            copy = destination / path.relative_to(checkpoint.folder)
            copy.parent.mkdir(exist_ok=True)
            with path.open("rb") as original, write_whole(copy) as file:
                shutil.copyfileobj(original, file)
    return Checkpoint.open(destination)


def _plan(checkpoint: Checkpoint) -> list[ShardPlan]:
    """One shard for each of the source's."""
    groups: dict[Path, dict[str, layout.TensorSpec]] = defaultdict(dict)
    for name, tensor in checkpoint.stored.items():
        groups[tensor.shard][name] = tensor.spec
    return plan_shards([layout.with_int8(group, W8A8.is_int8) for group in groups.values()])


def _is_finished(plan: ShardPlan, destination: Path) -> bool:
    path = destination / plan.file
    return path.exists() and path.stat().st_size == plan.size


def _companions(folder: Path) -> list[Path]:
    """The tokenizer, the chat templates, the licence and whatever else lies beside the weights."""
    return [
        path
        for path in (*folder.iterdir(), *folder.glob("additional_chat_templates/*"))
        if path.is_file()
        and path.name != CONFIG_FILE
        and not path.name.startswith(".")
        and not _WEIGHT_SUFFIXES.intersection(path.suffixes)
    ]


def _write_shard(checkpoint: Checkpoint, plan: ShardPlan, destination: Path, progress: tqdm) -> None:
    with write_whole(destination / plan.file) as file:
        progress.update(file.write(plan.header))
        offsets = dict(plan.offsets)
        for name in filter(checkpoint.stored.__contains__, plan.offsets):
            shape = checkpoint.stored[name].spec.shape
            rows = max(PIECE_ELEMENTS // shape[-1], 1) if len(shape) == 2 else shape[0]
            for start in range(0, shape[0], rows):
                for part, piece in _convert(checkpoint, name, slice(start, start + rows)).items():
                    file.seek(offsets[part])
                    progress.update(file.write(piece.view(torch.uint8).numpy().data))
                    offsets[part] += piece.nbytes


def _convert(checkpoint: Checkpoint, name: str, rows: slice) -> dict[str, torch.Tensor]:
    """What some rows of a tensor become. Nothing returned is a view, so the pages read are let go at once."""
    piece = checkpoint.tensor(name)[rows]
    if not W8A8.is_int8(name.removesuffix(".weight")):
        return {name: piece.clone()}
    weight, scale = quantize_rows(piece)
    if not scale.isfinite().all():
        raise UserError(f"{name} in {checkpoint.stored[name].shard} holds NaN or infinity. Download that shard again.")
    return {name: weight, f"{name}_scale": scale, f"{name}_offset": torch.zeros_like(scale)}
