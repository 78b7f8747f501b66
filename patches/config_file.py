"""Target: transformers' reading of config.json.

Why: the published file has no model_type and no dtype, so nothing could name our config class, and vLLM would guess
the dtype. vLLM, the tokenizer and the generation config each read the file, all through this one method.
Goes when: the published config names a model type and a dtype.
"""

import functools
import json
import os
from pathlib import Path
from typing import Any

from transformers import PreTrainedConfig

from longcat_ascend.checkpoint.config import ARCHITECTURE, LongcatConfig
from longcat_ascend.checkpoint.files import read_json


@functools.cache
def apply(model_type: str) -> None:
    upstream = PreTrainedConfig._dict_from_json_file.__func__

    def read(cls: type, json_file: str | os.PathLike) -> dict[str, Any]:
        path = Path(json_file)
        # Zeros are dropped so that the name is found in any Unicode encoding.
        if json.dumps(ARCHITECTURE).encode() not in path.read_bytes().replace(b"\0", b""):
            return upstream(cls, json_file)
        raw = read_json(path)
        if raw.get("architectures") != [ARCHITECTURE]:
            return upstream(cls, json_file)
        LongcatConfig.from_dict(raw, str(path))  # refuses a sibling while its own model_type still shows
        raw.pop("auto_map", None)
        raw.pop("torch_dtype", None)
        return raw | {"model_type": model_type, "dtype": "bfloat16"}

    PreTrainedConfig._dict_from_json_file = classmethod(read)
