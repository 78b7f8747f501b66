"""Target: transformers' reading of the tokenizer's files, the chat template and generation_config.json.

Why: it reads them as plain UTF-8. A byte order mark, as Windows editors write one, then stops the server, enters every
prompt, or silently drops the sampling defaults. And it takes a large vocabulary with no `transformers_version` in
config.json for Mistral's, and warns of "incorrect tokenization". The fix that it offers would corrupt our tokens.
Goes when: it accepts a byte order mark, and tells Mistral by the model type.
"""

import functools
import json
from pathlib import Path
from typing import IO, Any

from huggingface_hub import try_to_load_from_cache
from transformers import tokenization_utils_base
from transformers.generation import configuration_utils
from transformers.models.auto import tokenization_auto
from transformers.tokenization_utils_tokenizers import TokenizersBackend

from longcat_ascend.checkpoint.files import CONFIG_FILE
from longcat_ascend.patches.config_file import names_our_model

TARGETS = (
    "transformers.generation.configuration_utils:GenerationConfig._dict_from_json_file",
    "transformers.models.auto.tokenization_auto:get_tokenizer_config",
    "transformers.tokenization_utils_base:PreTrainedTokenizerBase._from_pretrained",
    "transformers.tokenization_utils_tokenizers:TokenizersBackend._patch_mistral_regex",
)


@functools.cache
def apply() -> None:
    for module in (configuration_utils, tokenization_auto, tokenization_utils_base):
        vars(module)["open"] = _open
    upstream = TokenizersBackend._patch_mistral_regex.__func__

    def patch_regex(cls: type, tokenizer: Any, name: Any, *arguments: Any, **named: Any) -> Any:
        is_ours = name and names_our_model(_config_file(str(name), named))
        return tokenizer if is_ours else upstream(cls, tokenizer, name, *arguments, **named)

    TokenizersBackend._patch_mistral_regex = classmethod(patch_regex)


def _open(file: Any, mode: str = "r", **options: Any) -> IO[Any]:
    path = Path(file)
    if mode == "r" and names_our_model(path.with_name(CONFIG_FILE)):
        options["encoding"] = json.detect_encoding(path.read_bytes())
    return path.open(mode, **options)


def _config_file(name: str, options: dict[str, Any]) -> Path:
    if Path(name).exists() or name.count("/") > 1:
        return Path(name, CONFIG_FILE)
    return Path(str(try_to_load_from_cache(name, CONFIG_FILE, options.get("cache_dir"), options.get("revision"))))
