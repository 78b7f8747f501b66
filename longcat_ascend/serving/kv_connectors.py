"""KV connectors, which move cache pages out of an engine and back."""

from vllm.config import VllmConfig

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec


def set_up_connector(vllm_config: VllmConfig, config: LongcatConfig, engine: EngineSpec) -> None:
    if vllm_config.kv_transfer_config:
        raise UserError("longcat-ascend does not serve KV transfer: drop --kv-transfer-config.")
    if engine.kv_offloading_size:
        raise UserError("longcat-ascend does not serve KV offloading: drop --kv-offloading-size.")
