"""On SIGTERM, finish the running requests and send new ones elsewhere.

vLLM's own drain keeps its port open, and answers a new request with 200 and an empty, aborted completion, which no
balancer retries.
"""

import asyncio
import signal

from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send

# Python misses a signal that comes just as a thread goes to sleep, which the engine core does after its last request.
_SETTLE_SECONDS = 1


class Drain:
    """For `vllm serve --middleware`, beside `--shutdown-timeout`, which bounds the wait."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._running = 0
        self._draining = False

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            timeout = scope["app"].state.args.shutdown_timeout
            asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, self._begin, timeout)
            await self.app(scope, receive, send)
        elif self._draining:
            await JSONResponse({"error": "This replica is shutting down."}, 503)(scope, receive, send)
        else:
            self._running += 1
            try:
                await self.app(scope, receive, send)
            finally:
                self._running -= 1
                if self._draining and not self._running:
                    asyncio.get_running_loop().call_later(_SETTLE_SECONDS, _stop_vllm)

    def _begin(self, timeout: float) -> None:
        self._draining = True
        asyncio.get_running_loop().call_later(timeout if self._running else _SETTLE_SECONDS, _stop_vllm)


def _stop_vllm() -> None:
    signal.raise_signal(signal.SIGINT)  # vLLM gives both signals one handler, and still has this one
