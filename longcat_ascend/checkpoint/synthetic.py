"""Checkpoints in the published layout without the published weights: small random ones, or huge empty ones."""

from pathlib import Path
from typing import Any

import numpy
import torch
from safetensors.torch import save_file

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE, INDEX_FILE, write_json
from longcat_ascend.checkpoint.layout import TensorSpec, tensor_specs
from longcat_ascend.checkpoint.modelslim import description_of
from longcat_ascend.checkpoint.presets import PRESETS, PUBLISHED, preset_config
from longcat_ascend.checkpoint.reader import TORCH_DTYPES
from longcat_ascend.checkpoint.shards import group_into_shards, index_of, plan_shards
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8, WeightFormat

__all__ = ["PRESETS", "PUBLISHED", "preset_config", "write_random", "write_sparse"]
_RANDOM_SHARDS = 3


def write_random(folder: str | Path, preset: str = "small", seed: int = 0, **config_overrides: Any) -> Path:
    raw = preset_config(preset, **config_overrides)
    specs = tensor_specs(LongcatConfig.from_dict(raw))
    generator = numpy.random.default_rng(seed)  # torch's normal numbers differ between CPUs, and goldens rest on these
    plans = plan_shards([dict(list(specs.items())[i::_RANDOM_SHARDS]) for i in range(_RANDOM_SHARDS)])
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for plan in plans:
        tensors = {name: random_tensor(name, specs[name], generator) for name in plan.offsets}
        save_file(tensors, folder / plan.file, metadata={"format": "pt"})
    write_json(folder / INDEX_FILE, index_of(plans))
    write_json(folder / CONFIG_FILE, raw)
    return folder


def write_sparse(folder: str | Path, config_dict: dict[str, Any], quantized: bool | WeightFormat = False) -> Path:
    """All zeros, as sparse files: any size takes a moment and almost no disk."""
    weight_format = quantized if isinstance(quantized, WeightFormat) else W8A8 if quantized else BFLOAT16
    specs = tensor_specs(LongcatConfig.from_dict(config_dict), weight_format)
    plans = plan_shards(group_into_shards(specs))
    folder = Path(folder)
    folder.mkdir(parents=True, exist_ok=True)
    for plan in plans:
        with (folder / plan.file).open("wb") as file:
            file.write(plan.header)
            file.truncate(plan.size)
    write_json(folder / INDEX_FILE, index_of(plans))
    if weight_format != BFLOAT16:
        write_json(folder / DESCRIPTION_FILE, description_of(specs))
    write_json(folder / CONFIG_FILE, config_dict)
    return folder


def random_tensor(name: str, spec: TensorSpec, generator: numpy.random.Generator) -> torch.Tensor:
    """Activations stay near 1 and gains differ from 1. With the usual 0.02, most mistakes would not show."""
    mean = 0.0
    if name.endswith("correction_bias"):
        spread = 0.02
    elif len(spec.shape) == 1:
        mean, spread = 1.0, 0.2
    elif "embed_tokens" in name:
        spread = 3.0
    elif "q_b_proj" in name:  # offsets the LoRA and YaRN scales, so that softmax is not one-hot
        spread = spec.shape[1] ** -0.5 / 3
    else:
        spread = spec.shape[1] ** -0.5
    noise = torch.from_numpy(generator.standard_normal(spec.shape, dtype=numpy.float32))
    return noise.mul_(spread).add_(mean).to(TORCH_DTYPES[spec.dtype])
