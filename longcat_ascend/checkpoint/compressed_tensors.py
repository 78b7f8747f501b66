"""The quantisation settings that the compressed-tensors library writes into config.json."""

import json
import re
from collections.abc import Mapping
from typing import Any

from longcat_ascend.checkpoint.files import OTHER_SCHEME_FIX
from longcat_ascend.errors import UserError

KEYS = ("quantization_config", "compression_config")  # the second is the library's earlier name
_INT8 = {"type": "int", "num_bits": 8, "symmetric": True}
_SERVED = {
    "weights": _INT8 | {"strategy": "channel"},
    "input_activations": _INT8 | {"dynamic": True, "strategy": "token"},
}


def settings_of(config: Mapping[str, Any]) -> Mapping[str, Any] | None:
    """None if config.json has none. Every scheme but dynamic W8A8 in int8 is refused, by name."""
    for key in KEYS:
        if settings := config.get(key):
            try:
                if settings.get("quant_method") == "ascend":  # quant_model_description.json has the details
                    continue
                scheme = _other_scheme(settings)
            except (AttributeError, LookupError, TypeError, re.error) as error:
                scheme = f"a scheme that cannot be read ({error!r})"
            if scheme:
                raise UserError(
                    f"its {key} describes {scheme}, which longcat-ascend does not serve. {OTHER_SCHEME_FIX}"
                )
            return settings
    return None


def is_target(settings: Mapping[str, Any], module: str) -> bool:
    """Whether the settings ask for this linear module to be quantised."""
    targets = [target for group in settings["config_groups"].values() for target in group["targets"]]
    return _names(targets, module) and not _names(settings.get("ignore") or [], module)


def _names(patterns: list[str], module: str) -> bool:
    expressions = (pattern.removeprefix("re:") for pattern in patterns if pattern.startswith("re:"))
    return any(re.match(expression, module) for expression in expressions) or module in patterns or "Linear" in patterns


def _other_scheme(settings: Mapping[str, Any]) -> str:
    if (method := settings.get("quant_method", "compressed-tensors")) != "compressed-tensors":
        return f"{method} quantisation"
    for name, group in settings["config_groups"].items():
        for part, served in _SERVED.items():
            given = {"symmetric": True, "type": "int"} | (group.get(part) or {"num_bits": 16})
            if others := [f"{key} {json.dumps(given.get(key))}" for key in served if given.get(key) != served[key]]:
                return f"{_short_name(group)} ({name} has {part} with {', '.join(others)})"
        if group.get("output_activations"):
            return f"quantised outputs ({name} has output_activations)"
        _names([*group["targets"], *(settings.get("ignore") or [])], "")  # raises if one is malformed
    for key in ("kv_cache_scheme", "transform_config"):
        if settings.get(key):
            return f"W8A8 with a {key}"
    if (sparsity := settings.get("sparsity_config")) and sparsity.get("format") != "dense":  # dense stores the zeros
        return f"W8A8 with a sparsity_config in the format {sparsity.get('format')}"
    if settings.get("format") not in ("int-quantized", "naive-quantized"):
        return f"W8A8 in the format {settings.get('format')}"
    return ""


def _short_name(group: Mapping[str, Any]) -> str:
    weights, inputs = (group.get(part) or {} for part in _SERVED)
    name = f"W{weights.get('num_bits', 16)}A{inputs.get('num_bits', 16)}"
    if weights.get("type") == "float":
        return f"FP{weights.get('num_bits')} {name}"
    return f"static {name}" if inputs and not inputs.get("dynamic") else name
