"""Target: how vLLM's engine core admits a request, and how it fails one whose pages did not come, for our connector.

Why: a connector first sees a request inside the scheduler, where an exception ends the engine, so it cannot refuse one.
And a failed transfer reaches the client as "Internal server error", though a second try would succeed.
Goes when: connectors can refuse a request, and a failed transfer carries an error of its own.
"""

import functools
from typing import Any

from vllm.outputs import RequestError
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.engine.core import EngineCore

TARGETS = (
    "vllm.v1.engine.core:EngineCore.preprocess_add_request",
    "vllm.v1.core.sched.scheduler:Scheduler._handle_failed_recving",
    "vllm.v1.core.sched.scheduler:Scheduler._handle_invalid_blocks",
)
_PAGES_LOST = RequestError(
    "kv_transfer_failed",
    "The decoder could not pull this prompt's KV cache from the prefiller, which may have stopped. Send it again.",
    retryable=True,
)


@functools.cache
def apply(ours: Any) -> None:
    preprocess = EngineCore.preprocess_add_request

    def admitted(core: Any, message: Any) -> tuple[Any, int]:
        request, wave = preprocess(core, message)
        if isinstance(connector := core.scheduler.get_kv_connector(), ours):
            connector.admit(request)
        return request, wave

    def with_their_cause(scheduler: Any, find_failed: Any, *arguments: Any) -> set[str]:
        failed = find_failed(scheduler, *arguments)
        if isinstance(scheduler.connector, ours):
            scheduler.grammar_compile_error_reqs |= dict.fromkeys(failed, _PAGES_LOST)  # errors by request, of any kind
        return failed

    EngineCore.preprocess_add_request = admitted
    # One rank's lost pages fail a request at once; the request itself is reported only when all ranks are done.
    Scheduler._handle_invalid_blocks = functools.partialmethod(with_their_cause, Scheduler._handle_invalid_blocks)
    Scheduler._handle_failed_recving = functools.partialmethod(with_their_cause, Scheduler._handle_failed_recving)
