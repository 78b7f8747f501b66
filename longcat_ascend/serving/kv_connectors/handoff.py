"""A prefiller's word to a decoder on where a prompt's pages are. It travels in `kv_transfer_params`.

Clients can fill that field too, and vLLM would connect to the address in it and read the pages that it names. So the
prefiller signs a hand-off, and the decoder acts on nothing else.
"""

import hashlib
import hmac
import json
import math
import os
import time
import zlib
from array import array
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

from cachetools import TTLCache
from vllm import envs
from vllm.config import KVTransferConfig, VllmConfig
from vllm.exceptions import VLLMValidationError
from vllm.logger import init_logger

from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec

SECRET_VARIABLE = "LONGCAT_ASCEND_KV_SECRET"
CONNECTOR_MODULE = "longcat_ascend.serving.kv_connectors.mooncake"
# vllm-ascend's guides give "prefill" and "decode", which this connector does not need.
OPTIONS = ("kv_lease_duration", "transfer_max_workers", "prefill", "decode")
_SHORTEST_SECRET = 16

Params = dict[str, Any]
logger = init_logger("vllm.longcat_ascend")


def set_up(transfer: KVTransferConfig, engine: EngineSpec) -> None:
    if engine.kv_role not in ("kv_producer", "kv_consumer"):
        raise UserError(f"kv_role is {engine.kv_role}. Use kv_producer for a prefiller, or kv_consumer for a decoder.")
    if engine.kv_offloading_size is not None:
        raise UserError(
            "longcat-ascend does not serve a host cache on a prefiller or decoder: drop --kv-offloading-size."
        )
    secret()
    transfer.kv_connector_module_path = CONNECTOR_MODULE


def secret(api_keys: Iterable[str] = ()) -> bytes:
    text = os.environ.get(SECRET_VARIABLE, "").strip()
    if len(text) < _SHORTEST_SECRET or text in (key.strip() for key in (envs.VLLM_API_KEY or "", *api_keys)):
        raise UserError(
            f"Prefillers and decoders need the same {SECRET_VARIABLE}: {_SHORTEST_SECRET} characters or more, and not "
            "the API key, which clients know. `openssl rand -hex 32` makes one."
        )
    return os.fsencode(text)


def steer(request: Any, config: VllmConfig) -> None:
    """In the API server, before a request goes to one of the data-parallel ranks."""
    extras, transfer = request.sampling_params.extra_args or {}, config.kv_transfer_config
    if not isinstance(params := extras.get("kv_transfer_params"), dict):
        return
    parallel = config.parallel_config
    ranks = parallel.data_parallel_size_local if parallel.local_engines_only else parallel.data_parallel_size
    if not transfer or transfer.kv_role != "kv_consumer":  # vLLM would report this figure as the request's usage
        kept = {key: value for key, value in params.items() if key != "remote_prefill_cached_tokens"}
        request.sampling_params.extra_args = extras | {"kv_transfer_params": kept}
    elif ranks > 1 and request.data_parallel_rank is None:
        # Each rank knows only its own claims, so all completions that share a hand-off must meet on one.
        request.data_parallel_rank = zlib.crc32(ascii(params.get("signature")).encode()) % ranks


class Handoffs:
    """Signs them on a prefiller, and checks them on a decoder. `lease` is how many seconds unclaimed pages are held."""

    def __init__(self, key: bytes, settings: dict[str, str | int], lease: int) -> None:
        self.key, self.settings, self.lease = key, settings | {"kv_lease_duration": lease}, lease
        self.release = version("longcat-ascend")
        self.claimed: TTLCache[str, bool] = TTLCache(math.inf, lease)

    def signed(self, params: Params, request: Any) -> Params:
        facts = {"settings": self.settings, "release": self.release, "prompt": _digest(request), "time": time.time()}
        text = json.dumps(facts | {"params": params})
        return params | {"handoff": text, "signature": self._signature(text)}

    def claim(self, params: Params, request: Any) -> Params | None:
        """What the prefiller wrote, whatever else `params` holds. None if the decoder must prefill by itself."""
        handoff = self._opened(params)
        if not request.abort_immediately:  # else it stands for a refused request, and only frees that one's pages
            self._check_settings(handoff["settings"])
        if reason := self._why_unusable(handoff, request):
            logger.warning("The decoder prefills request %s itself: %s.", request.request_id, reason)
            return None
        self.claimed[handoff["params"]["remote_request_id"]] = True
        return handoff["params"]

    def _opened(self, params: Params) -> dict[str, Any]:
        match params:
            case {"handoff": str(text), "signature": str(signature)} if (text + signature).isascii():
                if hmac.compare_digest(signature, self._signature(text)):
                    return json.loads(text)
        raise VLLMValidationError(
            "kv_transfer_params does not come from a prefiller of this cluster. A client must leave it out. "
            f"If the router sent it, give every prefiller and decoder the same {SECRET_VARIABLE}."
        )

    def _check_settings(self, theirs: dict[str, str | int]) -> None:
        differences = [
            f"{name} is {theirs.get(name)} on the prefiller and {ours} on the decoder"
            for name, ours in self.settings.items()
            if theirs.get(name) != ours
        ]
        if differences:
            raise VLLMValidationError(f"These engines cannot work together: {'; '.join(differences)}. Make them equal.")

    def _why_unusable(self, handoff: dict[str, Any], request: Any) -> str | None:
        """Pages are freed once they are pulled or their lease ends, and then hold some other prompt."""
        if handoff["release"] != self.release:
            return f"the prefiller runs longcat-ascend {handoff['release']}"
        if abs(time.time() - handoff["time"]) > self.lease / 2:
            return "its hand-off is too old, or the hosts' clocks differ"
        if handoff["params"]["remote_request_id"] in self.claimed:
            return "its hand-off has been used"
        if handoff["prompt"] != _digest(request) and not request.abort_immediately:
            return "its hand-off is for another prompt"
        return None

    def _signature(self, text: str) -> str:
        return hmac.new(self.key, text.encode(), "sha256").hexdigest()


def _digest(request: Any) -> str:
    return hashlib.sha256(
        ascii(request.cache_salt).encode() + array("i", request.prompt_token_ids).tobytes()
    ).hexdigest()
