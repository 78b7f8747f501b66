"""Checks and defaults that apply while vLLM builds its config, before any worker starts."""

from pathlib import Path
from typing import Any

from huggingface_hub import snapshot_download
from vllm.config import CompilationMode, CUDAGraphMode, ModelConfig, VllmConfig
from vllm.logger import init_logger
from vllm.model_executor.model_loader.weight_utils import maybe_download_from_modelscope
from vllm.model_executor.models.config import VerifyAndUpdateConfig
from vllm.transformers_utils.model_arch_config_convertor import LongCatFlashModelArchConfigConvertor

from longcat_ascend import versions
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.model.limits import check_sizes
from longcat_ascend.model.paths import Paths, table_choices
from longcat_ascend.serving.refusals import allows_prefill_graphs, refuse_unserved

LOAD_FORMAT = "longcat_slices"
_LONGEST_THAT_FITS = -1
# Each graph costs start-up time and device streams, and a padded row costs little beside reading the weights.
_GRAPH_BATCH_SIZES = (1, 2, 4, 8, 16, 24, 32, 48, 64, 96, 128, 192, 256, 384, 512)
_GRAPH_PREFILL_SIZES = (64, 128, 256, 512, 768, 1024)  # a longer step keeps the device busier than the host
_UNSET = (None, None)  # a list of sizes, and its maximum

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
        config, parallel = _config(vllm_config.model_config), vllm_config.parallel_config
        refuse_unserved(vllm_config)
        Paths.fastest(config, parallel.tensor_parallel_size)
        table_choices()
        check_sizes(config, parallel.tensor_parallel_size, parallel.data_parallel_size, parallel.enable_expert_parallel)
        open_checkpoint(vllm_config.model_config, vllm_config.load_config.download_dir)
        vllm_config.load_config.load_format = LOAD_FORMAT
        _keep_the_index_dtype_from_upstream(vllm_config)
        _default_to_graphs(vllm_config)


def open_checkpoint(model_config: ModelConfig, download_dir: str | None) -> Checkpoint:
    """From where vLLM itself would take the weights."""
    name, revision = model_config.model, model_config.revision
    folder = maybe_download_from_modelscope(name, revision, download_dir) or name
    if not Path(folder).exists():
        folder = snapshot_download(name, revision=revision, cache_dir=download_dir, token=model_config.hf_token)
    return Checkpoint.open(folder, config=_config(model_config))


def int8_caches(vllm_config: VllmConfig) -> tuple[bool, bool]:
    """For the latents and for the index keys, under vllm-ascend's present and earlier option names."""
    additional: Any = vllm_config.additional_config or {}
    return (
        vllm_config.cache_config.cache_dtype == "int8" or bool(additional.get("enable_sparse_sfa_c8")),
        vllm_config.attention_config.indexer_kv_dtype == "int8" or bool(additional.get("enable_sparse_li_c8")),
    )


def _keep_the_index_dtype_from_upstream(vllm_config: VllmConfig) -> None:
    """With W8A8 on A3, it makes vllm-ascend parse layer names, and assert that none holds two numbers. Ours do."""
    if vllm_config.attention_config.indexer_kv_dtype == "int8":
        vllm_config.attention_config.indexer_kv_dtype = "auto"
        vllm_config.additional_config = {**(vllm_config.additional_config or {}), "enable_sparse_li_c8": True}


def _config(model_config: ModelConfig) -> LongcatConfig:
    """From vLLM's copy, so that --hf-overrides counts."""
    return LongcatConfig.from_dict(model_config.hf_config.to_dict())


def _default_to_graphs(vllm_config: VllmConfig) -> None:
    graphs, scheduler = vllm_config.compilation_config, vllm_config.scheduler_config
    graphs.mode = CompilationMode.NONE
    if graphs.cudagraph_mode is None and vllm_config.optimization_level > 0:
        with_prefills = allows_prefill_graphs(vllm_config)
        graphs.cudagraph_mode = CUDAGraphMode.FULL_AND_PIECEWISE if with_prefills else CUDAGraphMode.FULL_DECODE_ONLY
    if (graphs.cudagraph_capture_sizes, graphs.max_cudagraph_capture_size) != _UNSET:  # these set both kinds
        return
    if (graphs.decode_cudagraph_capture_request_sizes, graphs.max_decode_cudagraph_capture_requests) == _UNSET:
        graphs.decode_cudagraph_capture_request_sizes = _up_to(scheduler.max_num_seqs, _GRAPH_BATCH_SIZES)
    prefill_sizes = (graphs.prefill_cudagraph_capture_token_sizes, graphs.max_prefill_cudagraph_capture_tokens)
    if prefill_sizes == _UNSET and graphs.cudagraph_mode == CUDAGraphMode.FULL_AND_PIECEWISE:
        sizes = [size for size in _GRAPH_PREFILL_SIZES if size <= scheduler.max_num_batched_tokens]
        graphs.prefill_cudagraph_capture_token_sizes = sizes


def _up_to(most: int, sizes: tuple[int, ...]) -> list[int]:
    return sorted({min(size, most) for size in sizes})
