"""Which of a checkpoint's linear modules are served in int8."""

import re
from collections.abc import Collection
from dataclasses import dataclass, replace
from pathlib import Path

from longcat_ascend.checkpoint import compressed_tensors, layout, modelslim
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE, read_json
from longcat_ascend.checkpoint.shards import find_index, read_index

_MLPS = r"\.(gate|up|down)_proj$"
_EXPERT_NUMBER = re.compile(r"(?<=\.experts)\.\d+")
_GATE_UP = re.compile(r"(gate|up)_proj$")
_QKV = re.compile(r"(q_a_proj|q_b_proj|kv_a_proj_with_mqa|indexer\.wq_b)$")


def group_of(module: str) -> str:
    """Modules that one fused op takes together, so that they must share a format, have the same group."""
    return _QKV.sub("qkv_proj", _GATE_UP.sub("gate_up_proj", _EXPERT_NUMBER.sub("", module)))


@dataclass(frozen=True)
class WeightFormat:
    name: str
    int8_pattern: str = ""  # matches the end of a module's name
    float_groups: frozenset[str] = frozenset()  # the exceptions to that pattern

    @classmethod
    def of_folder(cls, folder: Path) -> "WeightFormat":
        """From the folder's JSON files. The weights need not be there."""
        if not (folder / CONFIG_FILE).is_file():
            return BFLOAT16
        config, index = LongcatConfig.from_dict(read_json(folder / CONFIG_FILE)), find_index(folder)
        return cls.serving(config, stored_in_int8(folder, config, read_index(index) if index else None))

    @classmethod
    def serving(cls, config: LongcatConfig, stored_int8: Collection[str]) -> "WeightFormat":
        """A group is served in int8 only if all of it is stored so. The reader dequantises any other int8 module."""
        if not stored_int8:
            return BFLOAT16
        modules = (
            name.removesuffix(".weight") for name in layout.tensor_shapes(config) if layout.is_int8_in_w8a8(name)
        )
        return replace(W8A8, float_groups=frozenset(group_of(m) for m in modules if m not in stored_int8))

    def is_int8(self, module: str) -> bool:
        """If so, `module`.weight is int8, with a scale for each output, and its input is quantised for each token."""
        if not self.int8_pattern or not re.search(self.int8_pattern, module):
            return False
        return not self.float_groups or group_of(module) not in self.float_groups


BFLOAT16 = WeightFormat("bfloat16")
W8A8 = WeightFormat("w8a8", layout.INT8_MODULES)  # all that we can run in int8
W8A8_FLOAT_ATTENTION = WeightFormat("w8a8", _MLPS)  # as in Huawei's and Meituan's releases


def stored_in_int8(folder: Path, config: LongcatConfig, tensors: Collection[str] | None) -> frozenset[str]:
    """By the checkpoint's own description. `tensors` are the stored ones' names, if they are known."""
    if (folder / DESCRIPTION_FILE).exists():
        return modelslim.int8_modules(folder / DESCRIPTION_FILE, config)
    file = folder / CONFIG_FILE  # with vLLM's --hf-config-path, the folder may have none
    settings = compressed_tensors.settings_of(read_json(file)) if file.exists() else None
    if not settings:
        modelslim.refuse_older_name(folder, config)
        return frozenset()
    if tensors is None:
        return frozenset(m for m in layout.linear_modules(config) if compressed_tensors.is_target(settings, m))
    # Huawei's converter targets every Linear, yet leaves float ones out of `ignore`. The scales are the surer sign.
    return frozenset(module for module in layout.linear_modules(config) if f"{module}.weight_scale" in tensors)
