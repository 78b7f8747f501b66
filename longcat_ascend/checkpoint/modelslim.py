"""quant_model_description.json, in which msModelSlim, and our own `quantize`, label each tensor with its scheme."""

from collections.abc import Mapping
from pathlib import Path

from longcat_ascend.checkpoint import layout
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import DESCRIPTION_FILE, OTHER_SCHEME_FIX, RESTORE, read_json
from longcat_ascend.errors import UserError

_INT8, _FLOAT = "W8A8_DYNAMIC", "FLOAT"
_VERSION_KEY = "longcat_ascend_format"  # `version` is msModelSlim's
_VERSIONS = ("1", "2")  # 2 lets any module stay in float, and adds identity_scale
# Keys that are absent or empty in the scheme that we serve.
_OTHER_FEATURES = {
    "group_size": "scales for groups of inputs",
    "kv_cache_type": "a quantised KV cache",
    "kv_quant_type": "a quantised KV cache",
    "fa_quant_type": "quantised attention scores",
    "indexer_quant_type": "a quantised indexer",
    "metadata": "rotated weights (QuaRot)",
    "optional": "rotated weights (QuaRot)",
}


def int8_modules(path: Path, config: LongcatConfig) -> frozenset[str]:
    """Every scheme but dynamic W8A8 and float is refused, by name."""
    description = read_json(path)
    if (version := description.get(_VERSION_KEY, _VERSIONS[0])) not in _VERSIONS:
        raise UserError(
            f"{path} has {_VERSION_KEY} {version!r}, and this release reads {' and '.join(_VERSIONS)}. "
            "Upgrade longcat-ascend, or run `longcat-ascend quantize` on the bfloat16 checkpoint again."
        )
    labels = {name: label for name, label in description.items() if "." in name and not layout.is_unused(name)}
    others = [f"unfused smoothing (by its {name})" for name in labels if name.endswith(".div.mul_scale")]
    others += [f"{name} as {label}" for name, label in labels.items() if label not in (_INT8, _FLOAT)]
    others += [f"{feature} (by its {key})" for key, feature in _OTHER_FEATURES.items() if description.get(key)]
    if others:
        raise UserError(f"{path} describes {others[0]}, which longcat-ascend does not serve. {OTHER_SCHEME_FIX}")
    weights = (name for name, label in labels.items() if label == _INT8 and name.endswith(".weight"))
    modules = frozenset(name.removesuffix(".weight") for name in weights)
    if unknown := modules.difference(layout.linear_modules(config)):
        raise UserError(f"{path} describes {min(unknown)}.weight as int8, but this model has no such matrix. {RESTORE}")
    return modules


def refuse_older_name(folder: Path, config: LongcatConfig) -> None:
    """msModelSlim's older writers add the scheme to the file's name, under which vllm-ascend does not find it."""
    for path in sorted(folder.glob("quant_model_description_*.json")):
        int8_modules(path, config)  # a new name would not help another scheme
        raise UserError(f"{path} has a name that vllm-ascend does not look for. Rename it to {DESCRIPTION_FILE}.")


def description_of(specs: Mapping[str, layout.TensorSpec]) -> dict[str, str]:
    """The whole file, for a checkpoint of these tensors."""
    weights = {name: specs[name.replace(".weight_scale", ".weight").removesuffix("_offset")] for name in specs}
    labels = {name: _INT8 if weight.dtype == "I8" else _FLOAT for name, weight in weights.items()}
    return {"version": "1.0.0", "model_quant_type": _INT8, _VERSION_KEY: _VERSIONS[-1]} | labels
