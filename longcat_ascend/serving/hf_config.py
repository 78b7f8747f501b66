"""config.json as the transformers object that vLLM passes around."""

from transformers import PreTrainedConfig

MODEL_TYPE = "longcat_flash_sparse"


class HfConfig(PreTrainedConfig):
    """Holds the file's keys as they are. `LongcatConfig` is what our code reads."""

    model_type = MODEL_TYPE
    rope_parameters: dict | None = None  # declared, so that transformers folds rope_scaling into it without a warning

    def validate_rope(self) -> None:
        """transformers does not know deepseek_yarn; `LongcatConfig` has checked it."""
