"""Opens a checkpoint: every tensor is checked from the headers, and no weight is read until it is used."""

import math
import mmap
import weakref
from pathlib import Path

import torch

from longcat_ascend.checkpoint import layout
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import (
    CONFIG_FILE,
    DESCRIPTION_FILE,
    OTHER_SCHEME_FIX,
    REPORT_FILE,
    locate,
    read_json,
    refuse_unfinished,
)
from longcat_ascend.checkpoint.shards import StoredTensor, read_tensors
from longcat_ascend.checkpoint.weight_format import WeightFormat, group_of, stored_in_int8
from longcat_ascend.errors import UserError
from longcat_ascend.files import private_map

TORCH_DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "I8": torch.int8}
_ZERO_POINTS = ("_offset", "_zero_point")  # msModelSlim's name, and compressed-tensors'
_Expected = dict[str, tuple[layout.Shape, tuple[str, ...]]]  # each tensor's shape, and the dtypes that it may have


class BrokenCheckpoint(UserError):
    """`quantize` has measured that this W8A8 checkpoint is too far from its original."""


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
    def open(
        cls,
        source: str | Path,
        revision: str | None = None,
        config: LongcatConfig | None = None,
        *,
        allow_unfinished: bool = False,  # for `quantize`, which measures what it has just written
    ) -> "Checkpoint":
        """From a folder or a hub name. A given `config` stands in for the stored one."""
        config = config or LongcatConfig.read(source, revision)  # first: a wrong model is refused before its download
        folder = locate(source, revision)
        if not folder.is_dir():
            raise UserError(f"{folder} is a file. Give the checkpoint's folder.")
        if not allow_unfinished:
            refuse_unfinished(folder)
        if (folder / REPORT_FILE).exists() and read_json(folder / REPORT_FILE).get("broken"):
            raise BrokenCheckpoint(
                f"{folder / REPORT_FILE} says that quantisation broke this model. Serve the bfloat16 checkpoint, or "
                "run `longcat-ascend quantize` with other options. To use the model anyway, delete that file."
            )
        stored = read_tensors(folder)
        int8_modules = stored_in_int8(folder, config, stored)
        _check_tensors(folder, stored, config, int8_modules)
        checkpoint = cls(folder, config, stored, WeightFormat.serving(config, int8_modules))
        # One module of each group: every expert's offsets would be over a GiB of LongCat-2.0, in every process.
        for module in {group_of(module): module for module in sorted(int8_modules)}.values():
            checkpoint._refuse_offsets(f"{module}.weight")
        return checkpoint

    def tensor(self, name: str) -> torch.Tensor:
        """As `weight_format` has it: an int8 module's scales are float32, and no other module's weight is int8."""
        tensor = self._view(name)
        if name.endswith(".weight_scale"):
            self._refuse_offsets(name.removesuffix("_scale"))
            return tensor.float()
        if tensor.dtype == torch.int8 and not self.weight_format.is_int8(name.removesuffix(".weight")):
            return tensor * self.tensor(f"{name}_scale")
        return tensor

    def _refuse_offsets(self, weight: str) -> None:
        """msModelSlim can give asymmetric weights the same label, so only the values tell."""
        for name in (weight + suffix for suffix in _ZERO_POINTS):
            if name in self.stored and self._view(name).any():
                raise UserError(
                    f"{name} in {self.folder} is not zero: these weights are in asymmetric W8A8, which "
                    f"longcat-ascend does not serve. {OTHER_SCHEME_FIX}"
                )

    def _view(self, name: str) -> torch.Tensor:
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


def _check_tensors(
    folder: Path, stored: dict[str, StoredTensor], config: LongcatConfig, int8_modules: frozenset[str]
) -> None:
    required, optional = _expected_tensors(config, int8_modules)
    expected = required | optional
    fix = f"Download the weights and {CONFIG_FILE} again, from the same revision."
    fix += " Or run `longcat-ascend quantize` on the bfloat16 checkpoint." if int8_modules else ""
    for name, (found, shard, _) in stored.items():
        if name not in expected:
            continue
        shape, dtypes = expected[name]
        if found.shape != shape:
            raise UserError(
                f"{name} in {shard} has shape {list(found.shape)}, but {CONFIG_FILE} implies {list(shape)}. {fix}"
            )
        if found.dtype not in dtypes:
            raise UserError(
                f"{name} in {shard} is {found.dtype}, but must be {' or '.join(dtypes)}, by what the folder's "
                f"{DESCRIPTION_FILE} or quantization_config says of it. {fix}"
            )
    if missing := [name for name in required if name not in stored]:
        raise UserError(f"{folder} is missing {_some(missing)}. {fix}")
    if unknown := [f"{name} (in {tensor.shard.name})" for name, tensor in stored.items() if name not in expected]:
        raise UserError(f"{folder} holds {_some(unknown)}, unknown to the model in its {CONFIG_FILE}. {fix}")


def _expected_tensors(config: LongcatConfig, int8_modules: frozenset[str]) -> tuple[_Expected, _Expected]:
    """Those that must be there, and those that may."""
    floats = ("BF16", "F32")
    required: _Expected = {name: (shape, floats) for name, shape in layout.tensor_shapes(config).items()}
    optional: _Expected = {
        f"model.layers.{layer}.mlp.identity_scale": ((config.hidden_size,), floats)
        for layer in range(config.num_layers)
    }
    for weight in (f"{module}.weight" for module in sorted(int8_modules)):
        shape = required[weight][0]
        required |= {weight: (shape, ("I8",)), f"{weight}_scale": ((shape[0], 1), floats)}
        optional |= {weight + suffix: ((shape[0], 1), (*floats, "I8")) for suffix in _ZERO_POINTS}
    return required, optional


def _some(names: list[str]) -> str:
    shown = ", ".join(names[:3])
    return f"{shown} and {len(names) - 3:,} more tensors" if len(names) > 3 else shown
