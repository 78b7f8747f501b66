"""Target: how `vllm serve` ends, once it has been asked to serve our model.

Why: when the engine dies, the server and each headless node stop with status 0, so supervisors see a clean exit.
Goes when: vLLM exits with another status.
"""

import functools
import sys
import threading
from collections.abc import Awaitable
from typing import Any

TARGETS = (
    "vllm.entrypoints.launchers.api_server.entry:serve_http",
    "vllm.v1.engine.utils:CoreEngineProcManager.monitor_engine_liveness",
    "vllm.v1.executor.multiproc_executor:MultiprocExecutor.start_worker_monitor",
)
_DIED = "The engine died. The first error in the log above is the cause."


@functools.cache
def apply() -> None:
    if server := sys.modules.get("vllm.entrypoints.launchers.api_server.entry"):  # offline `LLM` never imports it
        _watch_the_server(server)
        _watch_headless_nodes()


def _watch_the_server(server: Any) -> None:
    upstream = server.serve_http

    async def serve_http(app: Any, *arguments: Any, **named: Any) -> Awaitable[None]:
        engine, was_dead = app.state.engine_client, []
        shutdown = engine.shutdown

        def noting_shutdown(*arguments: Any, **named: Any) -> None:
            was_dead.append(engine.errored)  # after an orderly shutdown, it counts as dead too
            shutdown(*arguments, **named)

        async def finish(closing: Awaitable[None]) -> None:
            await closing
            if was_dead[0]:
                sys.exit(_DIED)

        engine.shutdown = noting_shutdown
        return finish(await upstream(app, *arguments, **named))

    server.serve_http = serve_http


def _watch_headless_nodes() -> None:
    from vllm.v1.engine.utils import CoreEngineProcManager
    from vllm.v1.executor.multiproc_executor import MultiprocExecutor

    wait_for_engines, wait_for_workers = (
        CoreEngineProcManager.monitor_engine_liveness,
        MultiprocExecutor.start_worker_monitor,
    )

    def monitor_engines(manager: Any) -> None:
        wait_for_engines(manager)
        if manager.failed_proc_name and threading.current_thread() is threading.main_thread():
            sys.exit(_DIED)

    def monitor_workers(executor: Any, inline: bool = False) -> None:
        wait_for_workers(executor, inline)
        if inline and executor.is_failed:
            sys.exit(_DIED)

    CoreEngineProcManager.monitor_engine_liveness = monitor_engines
    MultiprocExecutor.start_worker_monitor = monitor_workers
