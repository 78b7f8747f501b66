"""Target: how the worker of our model sizes the KV cache.

Why: vLLM's measuring run misses its token table, the graphs, and the logits of drafts and of prompts. They come out of
the share that --gpu-memory-utilization leaves free, which on a 32 GB device is too small, so a full batch runs out.
Goes when: vLLM measures them.
"""

from typing import Any

from vllm_ascend.worker.worker import NPUWorker

TARGETS = ("vllm_ascend.worker.worker:NPUWorker.determine_available_memory",)


def apply(reserved_bytes: int) -> None:
    upstream = getattr(NPUWorker.determine_available_memory, "upstream", NPUWorker.determine_available_memory)

    def available_memory(worker: Any) -> int:
        return upstream(worker) - (0 if worker.cache_config.kv_cache_memory_bytes else reserved_bytes)

    vars(available_memory)["upstream"] = upstream
    NPUWorker.determine_available_memory = available_memory
