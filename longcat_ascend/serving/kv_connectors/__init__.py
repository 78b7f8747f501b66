"""KV connectors, which move cache pages out of an engine and back. We serve two, and refuse the rest."""

from collections.abc import Collection

from vllm.config import CUDAGraphMode, VllmConfig

from longcat_ascend.checkpoint.reader import Checkpoint
from longcat_ascend.errors import UserError
from longcat_ascend.serving.kv_connectors import handoff, host_cache
from longcat_ascend.spec.engine import PD_CONNECTOR, EngineSpec


def set_up_connector(vllm_config: VllmConfig, checkpoint: Checkpoint, engine: EngineSpec) -> None:
    transfer = vllm_config.kv_transfer_config
    name, options = (transfer.kv_connector, transfer.kv_connector_extra_config) if transfer else (None, {})
    if name not in (None, host_cache.CONNECTOR, PD_CONNECTOR):
        raise UserError(
            f"longcat-ascend does not serve KV transfer by {name}. Use --kv-offloading-size for a host cache, "
            f"or {PD_CONNECTOR} for prefill apart from decode."
        )
    if transfer and transfer.kv_connector_module_path not in (None, handoff.CONNECTOR_MODULE):
        raise UserError("longcat-ascend does not serve KV transfer by a module of your own: drop its module path.")
    if transfer and transfer.kv_load_failure_policy != "fail":
        raise UserError("longcat-ascend does not serve KV transfer that recomputes: drop kv_load_failure_policy.")
    if name == PD_CONNECTOR:
        _refuse_other_options(options, handoff.OPTIONS)
        handoff.set_up(transfer, engine)
    elif name or engine.kv_offloading_size is not None:
        _refuse_other_options(options.keys() - host_cache.OWN_OPTIONS, host_cache.OPTIONS)
        host_cache.set_up(vllm_config, checkpoint, engine)
    if vllm_config.kv_transfer_config:
        _keep_data_parallel_ranks_in_step(vllm_config)


def _keep_data_parallel_ranks_in_step(vllm_config: VllmConfig) -> None:
    """With a connector, no graphs and this flag, vllm-ascend may stop telling ranks each other's token counts.

    Our collectives need them, and our experts are placed the same without the flag.
    """
    graphs_off = vllm_config.compilation_config.cudagraph_mode == CUDAGraphMode.NONE
    if graphs_off or vllm_config.model_config.enforce_eager or vllm_config.optimization_level == 0:
        vllm_config.parallel_config.enable_expert_parallel = False


def _refuse_other_options(given: Collection[str], served: Collection[str]) -> None:
    if others := sorted(set(given) - set(served)):
        raise UserError(
            f"longcat-ascend does not serve {', '.join(others)} in kv_connector_extra_config. "
            f"It takes {', '.join(served)}."
        )
