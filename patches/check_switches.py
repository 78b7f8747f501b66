"""Target: the graph managers and the scheduler of the engine that `check` starts. A server never uses this.

Why: `check` compares an engine with and without graphs and drafts, and a second engine would load the weights again.
`check` counts replays and drafts, so a switch that stops working fails it.
Goes when: vLLM can switch them at run time.
"""

from typing import Any

TARGETS = (
    "vllm.v1.worker.gpu.cudagraph_utils:CudaGraphManager._graphs_captured",
    "vllm.v1.request:Request.spec_token_ids",
)


def use_graphs(runner: Any, is_on: bool) -> None:
    for owner in (runner, runner.speculator):
        if manager := getattr(owner, "cudagraph_manager", None):
            manager._graphs_captured = is_on and bool(manager.graphs)  # with none, it dispatches eagerly


def drop_drafts(scheduler: Any) -> None:
    """For the next step."""
    for request in scheduler.running:
        request.spec_token_ids = []
