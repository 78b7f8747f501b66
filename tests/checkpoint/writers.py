"""W8A8 checkpoints, written by msModelSlim's and by compressed-tensors' own code."""

import functools
import multiprocessing
import shutil
import sys
from concurrent.futures import ProcessPoolExecutor
from fnmatch import fnmatch
from unittest.mock import Mock

import torch
from safetensors.torch import save_file
from torch import nn

from longcat_ascend.checkpoint.layout import linear_modules
from longcat_ascend.checkpoint.reader import Checkpoint


def written_by(write, *arguments, **options):
    """In one other process, since msModelSlim patches torch and pydantic when it is imported."""
    return _process().submit(write, *arguments, **options).result()


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), _hide_torchvision)


def _hide_torchvision():
    sys.modules["torchvision"] = None  # transformers would import it, and PyPI's build does not fit torch for CPUs


def preset_scheme(name):
    from compressed_tensors.quantization import preset_name_to_scheme

    return preset_name_to_scheme(name, ["Linear"]).model_dump(mode="json")


def as_modules(source):
    """A tree of modules with the checkpoint's names. Both libraries find their work by class and name."""
    checkpoint, root = Checkpoint.open(source), nn.Module()
    linears = set(linear_modules(checkpoint.config))
    for name in checkpoint.stored:
        *parts, leaf = name.split(".")
        module, tensor = root, checkpoint.tensor(name).clone()
        for depth, part in enumerate(parts, 1):
            if not hasattr(module, part):
                is_linear = ".".join(parts[:depth]) in linears
                module.add_module(part, nn.Linear(*tensor.shape[::-1], False, "meta") if is_linear else nn.Module())
            module = getattr(module, part)
        module.register_parameter(leaf, nn.Parameter(tensor, requires_grad=False))
    return root


def write_modelslim(source, folder, exclude, part_file_size=4):
    """`exclude` holds shell patterns of the modules that stay in float."""
    from msmodelslim.core.base.protocol import BatchProcessRequest
    from msmodelslim.core.quant_service.modelslim_v1.save.ascendv1 import AscendV1Config, AscendV1Saver
    from msmodelslim.model import IModel
    from msmodelslim.processor.quant.linear import LinearProcessorConfig, LinearQuantProcessor

    int8 = {"dtype": "int8", "symmetric": True, "method": "minmax"}
    scheme = {"act": int8 | {"scope": "per_token"}, "weight": int8 | {"scope": "per_channel"}}
    model = as_modules(source)
    quantizer = LinearQuantProcessor(model, LinearProcessorConfig(qconfig=scheme, exclude=list(exclude)))
    request = BatchProcessRequest("model", model.model)
    quantizer.preprocess(request)
    quantizer.postprocess(request)
    folder.mkdir()
    saving = AscendV1Config(save_directory=str(folder), part_file_size=part_file_size)
    AscendV1Saver(model, saving, Mock(IModel, model_path=source)).post_run()
    return folder


def write_compressed_tensors(source, folder, exclude):
    from compressed_tensors.compressors import ModelCompressor
    from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
    from compressed_tensors.quantization.utils import calculate_qparams

    model = as_modules(source)
    ignored = [name for name, _ in model.named_modules() if any(fnmatch(name, pattern) for pattern in exclude)]
    apply_quantization_config(model, QuantizationConfig(config_groups={"W8A8": ["Linear"]}, ignore=ignored))
    for module in model.modules():
        if hasattr(module, "quantization_scheme"):
            bounds = torch.aminmax(module.weight, dim=1, keepdim=True)
            module.weight_scale.data.copy_(calculate_qparams(*bounds, module.quantization_scheme.weights)[0])
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    folder.mkdir()
    save_file(model.state_dict(), folder / "model.safetensors")
    shutil.copy(source / "config.json", folder)
    compressor.update_config(folder)
    return folder
