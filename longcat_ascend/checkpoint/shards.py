"""Safetensors headers and the index over them.

The safetensors library maps a whole file to list it, and holds a whole file in memory to write it. We check
checkpoints, and write tables, that are larger than memory, so we handle the header (a length, then JSON) ourselves.
"""

import json
from pathlib import Path
from typing import Any, NamedTuple

from longcat_ascend.checkpoint.files import INDEX_FILE, LARGEST_JSON, RESTORE, read_json, refuse_lfs_pointer
from longcat_ascend.checkpoint.layout import ITEM_BYTES, TensorSpec, is_unused
from longcat_ascend.errors import UserError

SHARD_BYTES = 5 << 30
_LENGTH_BYTES = 8


class StoredTensor(NamedTuple):
    spec: TensorSpec
    shard: Path
    offset: int  # from the start of the file


class ShardPlan(NamedTuple):
    """A file to write: its header, then each tensor at its offset."""

    file: str
    header: bytes
    offsets: dict[str, int]
    size: int


def find_index(folder: Path) -> Path | None:
    return _weights_file(folder, ".index.json")


def _weights_file(folder: Path, suffix: str = "") -> Path | None:
    """Under Hugging Face's name, or one of msModelSlim's."""
    found = (sorted(folder.glob(f"{stem}.safetensors{suffix}")) for stem in ("model", "quant_model_weight*[!0-9]"))
    return next((files[0] for files in found if files), None)


def read_index(index: Path) -> dict[str, str]:
    """The file of each tensor that we use."""
    listed = read_json(index).get("weight_map")
    if not isinstance(listed, dict) or not all(isinstance(f, str) and Path(f).name == f for f in listed.values()):
        raise UserError(f"{index} needs a weight_map from tensor names to files in its folder. {RESTORE}")
    return {name: file for name, file in listed.items() if not is_unused(name)}


def read_tensors(folder: Path) -> dict[str, StoredTensor]:
    """Where each tensor that we use is, from the headers alone. The index must agree with them."""
    index = find_index(folder)
    if not index and (only_shard := _weights_file(folder)):
        return read_header(only_shard)
    index = index or folder / INDEX_FILE
    listed = read_index(index)
    stored = {}
    for file in sorted(set(listed.values())):
        for name, tensor in read_header(folder / file).items():
            if listed.get(name) != file:
                raise UserError(
                    f"{folder / file} holds {name}, which {index.name} puts in {listed.get(name, 'no shard')}. "
                    "Download both again, from the same revision."
                )
            stored[name] = tensor
    for name, file in listed.items():
        if name not in stored:
            raise UserError(f"{name} is missing from {folder / file}, where {index.name} puts it. {RESTORE}")
    return stored


def read_header(shard: Path) -> dict[str, StoredTensor]:
    if not shard.is_file():
        raise UserError(f"The shard {shard} is missing. {RESTORE}")
    refuse_lfs_pointer(shard)
    size = shard.stat().st_size
    with shard.open("rb") as file:
        length = int.from_bytes(file.read(_LENGTH_BYTES), "little")
        end = start = _LENGTH_BYTES + length
        if length > LARGEST_JSON or start > size:
            raise UserError(f"The shard {shard} is truncated, or is not a safetensors file. {RESTORE}")
        header = file.read(length)
    stored = {}
    try:
        entries = json.loads(header)
        entries.pop("__metadata__", None)
        for name, entry in sorted(entries.items(), key=lambda item: item[1]["data_offsets"]):
            spec = TensorSpec(str(entry["dtype"]), tuple(entry["shape"]))
            first, last = entry["data_offsets"]
            if start + first != end or (spec.dtype in ITEM_BYTES and last - first != spec.nbytes):
                raise ValueError(f"wrong offsets for {name}")
            stored[name] = StoredTensor(spec, shard, end)
            end = start + last
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise UserError(f"The shard {shard} has a damaged header ({error}). {RESTORE}") from error
    if size != end:
        fault = "truncated" if size < end else "too long"
        raise UserError(f"The shard {shard} is {fault}: it has {size:,} bytes, and its header says {end:,}. {RESTORE}")
    return {name: tensor for name, tensor in stored.items() if not is_unused(name)}


def group_into_shards(specs: dict[str, TensorSpec], limit: int = SHARD_BYTES) -> list[dict[str, TensorSpec]]:
    """Keeps the order. A tensor over the limit gets a shard to itself."""
    groups: list[dict[str, TensorSpec]] = []
    room = -1
    for name, spec in specs.items():
        if spec.nbytes > room:
            groups.append({})
            room = limit
        groups[-1][name] = spec
        room -= spec.nbytes
    return groups


def plan_shards(groups: list[dict[str, TensorSpec]]) -> list[ShardPlan]:
    return [_plan(f"model-{n:05}-of-{len(groups):05}.safetensors", group) for n, group in enumerate(groups, 1)]


def index_of(plans: list[ShardPlan]) -> dict[str, Any]:
    total = sum(plan.size - len(plan.header) for plan in plans)
    weight_map = {name: plan.file for plan in plans for name in plan.offsets}
    return {"metadata": {"total_size": total}, "weight_map": weight_map}


def _plan(file: str, specs: dict[str, TensorSpec]) -> ShardPlan:
    entries, offsets, end = {}, {}, 0
    for name, spec in sorted(specs.items(), key=lambda item: -ITEM_BYTES[item[1].dtype]):  # keeps each one aligned
        entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (end, end + spec.nbytes)}
        offsets[name] = end
        end += spec.nbytes
    text = json.dumps({"__metadata__": {"format": "pt"}, **entries}, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(_LENGTH_BYTES, "little") + text
    return ShardPlan(file, header, {name: len(header) + at for name, at in offsets.items()}, len(header) + end)
