"""Tells transformers and vLLM about the model. Nothing here touches a device."""

import logging
from typing import Any, NoReturn

from transformers import AutoConfig

from longcat_ascend.errors import UserError
from longcat_ascend.patches import config_file, unsupported_upstream
from longcat_ascend.serving.hf_config import MODEL_TYPE, HfConfig


def register_model() -> None:
    try:
        config_file.apply(MODEL_TYPE)
        AutoConfig.register(MODEL_TYPE, HfConfig, exist_ok=True)
        _register_with_vllm()
    except Exception as error:  # on an upstream that we were not written for, other models must still start
        refusal = error if isinstance(error, UserError) else unsupported_upstream(f"something ({error})")
        logging.getLogger("vllm.longcat_ascend").warning("LongCat cannot be served. %s", refusal)

        def refuse(*_: Any, **__: Any) -> NoReturn:
            raise refusal

        HfConfig.from_dict = refuse  # type: ignore[method-assign]


def _register_with_vllm() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import register_model_loader

    from longcat_ascend.checkpoint.config import ARCHITECTURE
    from longcat_ascend.patches import prefill_graphs, vllm_tables
    from longcat_ascend.serving import startup
    from longcat_ascend.serving.chat import register_parsers
    from longcat_ascend.serving.models import LongcatCausalLM, LongcatMtp, SliceLoader

    # Classes, not import strings: vLLM would spend a second process and its imports on inspecting a string.
    ModelRegistry.register_model(ARCHITECTURE, LongcatCausalLM)
    ModelRegistry.register_model(LongcatMtp.__name__, LongcatMtp)
    register_model_loader(startup.LOAD_FORMAT)(SliceLoader)
    vllm_tables.apply(MODEL_TYPE, startup.StartupHook, startup.Sizes, "longcat_ascend.serving.drafts.MtpConfig")
    prefill_graphs.apply(MODEL_TYPE)
    register_parsers()
