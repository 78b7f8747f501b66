"""Tells transformers and vLLM about the model. Nothing here touches a device."""

import contextlib
import logging

from longcat_ascend import versions
from longcat_ascend.errors import UserError
from longcat_ascend.patches import unsupported_upstream


def register_model() -> None:
    """On an upstream that we were not written for, ours is refused by name, and other models still start."""
    try:
        versions.refuse_older()
        _register_with_transformers()
        _register_with_vllm()
    except Exception as error:
        refusal = error if isinstance(error, UserError) else unsupported_upstream(f"something ({error})")
        logging.getLogger("vllm.longcat_ascend").warning("LongCat cannot be served. %s", refusal)
        with contextlib.suppress(ImportError, AttributeError):
            from longcat_ascend.patches import config_file

            config_file.refuse(refusal)


def _register_with_transformers() -> None:
    from transformers import AutoConfig

    from longcat_ascend.patches import config_file, tokenizer_files
    from longcat_ascend.serving.hf_config import MODEL_TYPE, HfConfig

    config_file.apply(MODEL_TYPE)
    tokenizer_files.apply()
    AutoConfig.register(MODEL_TYPE, HfConfig, exist_ok=True)


def _register_with_vllm() -> None:
    from vllm import ModelRegistry
    from vllm.model_executor.model_loader import register_model_loader

    from longcat_ascend.checkpoint.config import ARCHITECTURE
    from longcat_ascend.patches import default_chunk, prefill_graphs, request_admission, vllm_tables
    from longcat_ascend.serving import startup
    from longcat_ascend.serving.admission import admit, check_sampling
    from longcat_ascend.serving.chat import register_parsers
    from longcat_ascend.serving.hf_config import MODEL_TYPE
    from longcat_ascend.serving.models import LongcatCausalLM, LongcatMtp, SliceLoader
    from longcat_ascend.spec import engine

    # Classes, not import strings: vLLM would spend a second process and its imports on inspecting a string.
    ModelRegistry.register_model(ARCHITECTURE, LongcatCausalLM)
    ModelRegistry.register_model(LongcatMtp.__name__, LongcatMtp)
    register_model_loader(startup.LOAD_FORMAT)(SliceLoader)
    vllm_tables.apply(MODEL_TYPE, startup.StartupHook, startup.Sizes, "longcat_ascend.serving.drafts.MtpConfig")
    default_chunk.apply(MODEL_TYPE, engine.default_chunk)
    prefill_graphs.apply(MODEL_TYPE)
    request_admission.apply(MODEL_TYPE, admit, check_sampling)
    register_parsers()
