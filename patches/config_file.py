"""Target: transformers' reading of config.json.

Why: the published file has no model_type and no dtype, so nothing could name our config class, and vLLM would guess
the dtype. vLLM and the tokenizer each read the file through this one method.
Goes when: the published config names a model type and a dtype.
"""

import functools
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from transformers import PretrainedConfig  # the spelling that old releases have too, so that they can be refused

from longcat_ascend.checkpoint import compressed_tensors
from longcat_ascend.checkpoint.config import ARCHITECTURE, LongcatConfig
from longcat_ascend.checkpoint.files import read_json

TARGETS = ("transformers:PretrainedConfig._dict_from_json_file",)


@functools.cache
def apply(model_type: str) -> None:
    def read(path: Path) -> dict[str, Any]:
        raw = read_json(path)
        LongcatConfig.from_dict(raw, str(path))  # refuses a sibling while its own model_type still shows
        # Given a quantisation scheme, vLLM would build its own layers. Our reader takes it from the folder.
        for key in ("auto_map", "torch_dtype", *compressed_tensors.KEYS):
            raw.pop(key, None)
        return raw | {"model_type": model_type, "dtype": "bfloat16"}

    _read_ours_with(read)


def refuse(error: Exception) -> None:
    """From now on, loading our model raises `error`."""

    def read(path: Path) -> NoReturn:
        raise error

    _read_ours_with(read)


def names_our_model(path: Path) -> bool:
    # Zeros are dropped so that the name is found in any Unicode encoding.
    is_mentioned = path.is_file() and json.dumps(ARCHITECTURE).encode() in path.read_bytes().replace(b"\0", b"")
    return is_mentioned and read_json(path).get("architectures") == [ARCHITECTURE]


def _read_ours_with(read: Callable[[Path], dict[str, Any]]) -> None:
    upstream = PretrainedConfig._dict_from_json_file.__func__

    def choose(cls: type, json_file: str | os.PathLike) -> dict[str, Any]:
        return read(Path(json_file)) if names_our_model(Path(json_file)) else upstream(cls, json_file)

    PretrainedConfig._dict_from_json_file = classmethod(choose)
