"""Checks and defaults that apply while vLLM builds its config, before any worker starts."""

import os
from pathlib import Path

from huggingface_hub import snapshot_download
from vllm.config import ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.transformers_utils.model_arch_config_convertor import LongCatFlashModelArchConfigConvertor

from longcat_ascend import versions
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.patches import exit_status, indexer_dtype
from longcat_ascend.serving.chat.defaults import default_to_chat
from longcat_ascend.serving.graphs import default_to_graphs
from longcat_ascend.serving.hf_config import overridden_config
from longcat_ascend.serving.kv_connectors import set_up_connector
from longcat_ascend.serving.refusals import refuse_unserved
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.hccl import default_expansion_mode
from longcat_ascend.spec.kernel_options import KernelOptions
from longcat_ascend.spec.limits import PAGE, check_sizes

LOAD_FORMAT = "longcat_slices"
_LONGEST_THAT_FITS = -1

logger = init_logger("vllm.longcat_ascend")


class Sizes(LongCatFlashModelArchConfigConvertor):
    def is_deepseek_mla(self) -> bool:
        return True


class StartupHook(VerifyAndUpdateConfig):
    @staticmethod
    def verify_and_update_model_config(model_config: ModelConfig) -> None:
        for release in versions.untested():
            logger.warning("longcat-ascend has not been tested with %s.", release)
        if model_config.original_max_model_len is None:
            model_config.original_max_model_len = _LONGEST_THAT_FITS  # vLLM logs the length that it settles on

    @staticmethod
    def verify_and_update_config(vllm_config: VllmConfig) -> None:
        config = overridden_config(vllm_config.model_config)
        refuse_unserved(vllm_config)
        engine = EngineSpec.from_vllm_config(vllm_config)
        KernelOptions.fastest(config, engine.tensor_parallel_size)
        check_sizes(config, engine)
        if engine.decode_context_parallel_size > 1:  # ranks take turns by whole pages
            vllm_config.parallel_config.cp_kv_cache_interleave_size = PAGE
        checkpoint = open_checkpoint(vllm_config.model_config, vllm_config.load_config.download_dir)
        set_up_connector(vllm_config, checkpoint, engine)
        vllm_config.load_config.load_format = LOAD_FORMAT
        indexer_dtype.apply(vllm_config)
        exit_status.apply()
        default_to_graphs(vllm_config)
        default_expansion_mode(engine, os.environ)
        default_to_chat(vllm_config)


def open_checkpoint(model_config: ModelConfig, download_dir: str | None) -> Checkpoint:
    """From where vLLM itself would take the weights."""
    name, revision = model_config.model, model_config.revision
    folder = maybe_download_from_modelscope(name, revision, download_dir) or name
    if not Path(folder).exists():
        folder = snapshot_download(name, revision=revision, cache_dir=download_dir, token=model_config.hf_token)
    return Checkpoint.open(folder, config=overridden_config(model_config))
