"""Which of a checkpoint's linear modules are stored in int8."""

import re
from dataclasses import dataclass
from pathlib import Path

from longcat_ascend.checkpoint.files import DESCRIPTION_FILE


@dataclass(frozen=True)
class WeightFormat:
    name: str
    int8_pattern: str = ""  # matches the end of a module's name

    @classmethod
    def of_folder(cls, folder: Path) -> "WeightFormat":
        return W8A8 if (folder / DESCRIPTION_FILE).exists() else BFLOAT16

    def is_int8(self, module: str) -> bool:
        """If so, `module`.weight is int8, with a scale for each output, and its input is quantised for each token."""
        return bool(self.int8_pattern) and re.search(self.int8_pattern, module) is not None


BFLOAT16 = WeightFormat("bfloat16")
W8A8 = WeightFormat("w8a8", r"\.((gate|up|down|q_a|q_b|o)_proj|kv_a_proj_with_mqa|indexer\.wq_b)$")
