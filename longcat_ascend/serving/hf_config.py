"""config.json as the transformers object that vLLM passes around, with the user's --hf-overrides."""

from dataclasses import fields
from typing import Any

from transformers import PreTrainedConfig

from longcat_ascend.checkpoint.config import LongcatConfig, Yarn
from longcat_ascend.errors import UserError

MODEL_TYPE = "longcat_flash_sparse"
_ROPE_KEYS = ("rope_scaling", "rope_parameters")
_READ_BY_VLLM = ("architectures", "model_type", "dtype", "torch_dtype", "bos_token_id")


class HfConfig(PreTrainedConfig):
    """Holds the file's keys as they are. `LongcatConfig` is what our code reads."""

    model_type = MODEL_TYPE
    rope_parameters: dict | None = None  # declared, so that transformers folds rope_scaling into it without a warning

    def __setattr__(self, key: str, value: Any) -> None:
        """transformers keeps rope_theta inside rope_parameters, but an override may set either alone."""
        rope = vars(self).get("rope_parameters") or {}
        if "rope_theta" in rope and key == "rope_theta":
            key, value = "rope_parameters", rope | {"rope_theta": value}
        elif "rope_theta" in rope and key in _ROPE_KEYS and isinstance(value, dict):
            value = {"rope_theta": rope["rope_theta"]} | value
        super().__setattr__(key, value)

    def validate_rope(self) -> None:
        """transformers does not know deepseek_yarn; `LongcatConfig` has checked it."""


def overridden_config(model_config: Any) -> LongcatConfig:
    """An override that would change nothing is refused."""
    config = LongcatConfig.from_dict(model_config.hf_config.to_dict())
    overrides = {} if callable(model_config.hf_overrides) else model_config.hf_overrides
    unread = set(overrides) - {field.name for field in fields(LongcatConfig)} - {*_ROPE_KEYS, *_READ_BY_VLLM}
    rope_keys = {"rope_type", "type", "rope_theta", *(field.name for field in fields(Yarn))}
    unread |= {f"{key}.{inner}" for key in _ROPE_KEYS for inner in overrides.get(key) or () if inner not in rope_keys}
    if unread:
        raise UserError(
            f"--hf-overrides sets {', '.join(sorted(unread))}, which this model does not read. "
            "Drop it, or use the key's name in config.json."
        )
    return config
