"""vllm-ascend's connector between a prefiller and a decoder, which here takes no client's word. vLLM imports it."""

from typing import Any

from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorRole, KVConnectorWorkerMetadata
from vllm.exceptions import VLLMValidationError
from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.connector import MooncakePullConnector
from vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.heartbeat import DEFAULT_KV_LEASE_DURATION

from longcat_ascend.patches import handoff_drafts, handoff_errors
from longcat_ascend.serving.kv_connectors.handoff import Handoffs, Params, secret
from longcat_ascend.serving.kv_connectors.page_settings import page_settings
from longcat_ascend.serving.startup import open_checkpoint
from longcat_ascend.spec.engine import EngineSpec


class _StepReport(KVConnectorWorkerMetadata):
    def aggregate(self, other: KVConnectorWorkerMetadata) -> KVConnectorWorkerMetadata:
        return self


class MooncakeConnectorV2(MooncakePullConnector):
    def __init__(self, vllm_config: VllmConfig, role: KVConnectorRole, kv_cache_config: Any) -> None:
        super().__init__(vllm_config, role, kv_cache_config)
        if role == KVConnectorRole.SCHEDULER:
            checkpoint = open_checkpoint(vllm_config.model_config, vllm_config.load_config.download_dir)
            settings = page_settings(checkpoint, EngineSpec.from_vllm_config(vllm_config))
            lease = self.kv_transfer_config.get_from_extra_config("kv_lease_duration", DEFAULT_KV_LEASE_DURATION)
            self.handoffs = Handoffs(secret(), settings, lease)
            handoff_drafts.apply(self.connector_scheduler)
            handoff_errors.apply(MooncakeConnectorV2)

    def admit(self, request: Any) -> None:
        """Before the scheduler sees a request, from whichever route. Raising refuses that request alone."""
        given = request.kv_transfer_params if isinstance(request.kv_transfer_params, dict) else {}
        if self.kv_transfer_config.is_kv_producer:
            if request.abort_immediately:  # it bears an id that a client chose, and a duplicate would end the engine
                raise VLLMValidationError("A prefiller pulls no pages, so it has none to give back.")
            request.kv_transfer_params = {"do_remote_decode": True} if given.get("do_remote_decode") else None
        else:
            request.kv_transfer_params = self.handoffs.claim(given, request) if given.get("do_remote_prefill") else None

    def request_finished_all_groups(self, request: Any, block_ids: Any) -> tuple[bool, Params | None]:
        holds_pages, params = super().request_finished_all_groups(request, block_ids)
        return holds_pages, params and self.handoffs.signed(params, request)

    def request_finished(self, request: Any, block_ids: list[int]) -> tuple[bool, Params | None]:
        return self.request_finished_all_groups(request, (block_ids,))

    def build_connector_worker_meta(self) -> KVConnectorWorkerMetadata | None:
        """Pages are freed only in a step with a report. With none, an idle prefiller would hold them for ever."""
        return _StepReport() if self.kv_transfer_config.is_kv_producer else None
