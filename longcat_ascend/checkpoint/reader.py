"""Opens a checkpoint: every tensor is checked from the headers, and none is read until it is used."""

import math
import mmap
import weakref
from pathlib import Path

import torch

from longcat_ascend.checkpoint import layout
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE, locate, read_json
from longcat_ascend.checkpoint.shards import StoredTensor, read_tensors
from longcat_ascend.checkpoint.weight_format import BFLOAT16, WeightFormat
from longcat_ascend.errors import UserError
from longcat_ascend.files import private_map

TORCH_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "I8": torch.int8}
_REQUANTIZE = "Run `longcat-ascend quantize` on the bfloat16 checkpoint again."


class Checkpoint:
    def __init__(
        self, folder: Path, config: LongcatConfig, stored: dict[str, StoredTensor], weight_format: WeightFormat
    ) -> None:
        self.folder = folder
        self.config = config
        self.stored = stored
        self.weight_format = weight_format
        self._maps: weakref.WeakValueDictionary[Path, mmap.mmap] = weakref.WeakValueDictionary()

    @classmethod
    def open(cls, source: str | Path, revision: str | None = None, config: LongcatConfig | None = None) -> "Checkpoint":
        """From a folder or a hub name. A given `config` stands in for the stored one."""
        config = config or LongcatConfig.read(source, revision)  # first: a wrong model is refused before its download
        folder = locate(source, revision)
        if not folder.is_dir():
            raise UserError(f"{folder} is a file. Give the checkpoint's folder.")
        stored = read_tensors(folder)
        weight_format = WeightFormat.of_folder(folder)
        quantized = weight_format != BFLOAT16
        if quantized:
            _check_description(folder / DESCRIPTION_FILE, config)
        _check_tensors(folder, stored, layout.tensor_specs(config, quantized), quantized)
        return cls(folder, config, stored, weight_format)

    def tensor(self, name: str) -> torch.Tensor:
        """A view of the file in the stored dtype: only what is touched gets read, and writes never reach the file.

        A shard stays mapped, and its touched pages count as resident, until its last view is dropped.
        """
        spec, shard, offset = self.stored[name]
        mapped = self._maps.get(shard)
        if mapped is None:
            with shard.open("rb") as file:
                mapped = self._maps[shard] = private_map(file=file)
        flat = torch.frombuffer(mapped, dtype=TORCH_DTYPES[spec.dtype], count=math.prod(spec.shape), offset=offset)
        return flat.view(spec.shape)


def _check_description(path: Path, config: LongcatConfig) -> None:
    description = read_json(path)
    version = description.get(layout.FORMAT_VERSION_KEY, layout.FORMAT_VERSION)
    if version != layout.FORMAT_VERSION:
        raise UserError(
            f"{path} has {layout.FORMAT_VERSION_KEY} {version!r}, and this release reads {layout.FORMAT_VERSION!r}. "
            f"Upgrade longcat-ascend. Or: {_REQUANTIZE}"
        )
    labels = layout.w8a8_labels(config)
    for name, label in labels.items():
        if description.get(name) != label:
            raise UserError(
                f"{path} describes {name} as {description.get(name, 'nothing')}, "
                f"but the only W8A8 layout that we serve has it as {label}. {_REQUANTIZE}"
            )
    cache_schemes = ("fa_quant_type", "indexer_quant_type", "kv_cache_type")
    for key, value in description.items():
        if key not in labels and ("." in key or (key in cache_schemes and value)):
            raise UserError(f"{path} describes {key}, which is not in the W8A8 layout that we serve. {_REQUANTIZE}")


def _check_tensors(
    folder: Path, stored: dict[str, StoredTensor], expected: dict[str, layout.TensorSpec], quantized: bool
) -> None:
    cure = _REQUANTIZE if quantized else f"Download the weights and {CONFIG_FILE} again, from the same revision."
    for name, (found, shard, _) in stored.items():
        if name not in expected:
            continue
        wanted = expected[name]
        if found.shape != wanted.shape:
            raise UserError(
                f"{name} in {shard} has shape {list(found.shape)}, "
                f"but {CONFIG_FILE} implies {list(wanted.shape)}. {cure}"
            )
        is_w8a8_part = wanted.dtype == "I8" or name.endswith(("_scale", "_offset"))
        dtypes = [wanted.dtype] if is_w8a8_part else ["BF16", "F32"]
        if found.dtype not in dtypes:
            reason = f"by {DESCRIPTION_FILE}" if quantized else f"in a folder with no {DESCRIPTION_FILE}"
            raise UserError(f"{name} in {shard} is {found.dtype}, but {reason} must be {' or '.join(dtypes)}. {cure}")
    if missing := [name for name in expected if name not in stored]:
        raise UserError(f"{folder} is missing {_some(missing)}. {cure}")
    if unknown := [f"{name} (in {tensor.shard.name})" for name, tensor in stored.items() if name not in expected]:
        raise UserError(f"{folder} holds {_some(unknown)}, unknown to the model in its {CONFIG_FILE}. {cure}")


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:3])
    return f"{shown} and {len(names) - 3:,} more tensors" if len(names) > 3 else shown
