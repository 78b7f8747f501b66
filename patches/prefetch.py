"""Target: vLLM's reading ahead of a checkpoint on a network file system.

Why: it is private to the iterator that streams every tensor, and our blocks read their own slices. Page by page, that
is slow over a network. The rule here is vLLM's, and --safetensors-load-strategy overrides it as it does there.
Goes when: vLLM offers the prefetch to other loaders.
"""

import functools

from vllm.model_executor.model_loader import weight_utils

from longcat_ascend.host.memory import available_bytes

TARGETS = (
    "vllm.model_executor.model_loader.weight_utils:_get_fs_type",
    "vllm.model_executor.model_loader.weight_utils:_get_checkpoints_size_bytes",
    "vllm.model_executor.model_loader.weight_utils:_prefetch_all_checkpoints",
)


@functools.cache  # the MTP head asks again
def start(files: frozenset[str], strategy: str | None) -> None:
    """In the background. A node's ranks share the files between them."""
    ordered = sorted(files)
    is_remote = weight_utils._get_fs_type(ordered) in ("nfs", "nfs4", "lustre")
    fits = weight_utils._get_checkpoints_size_bytes(ordered) <= 0.9 * available_bytes()
    if strategy == "prefetch" or (strategy is None and is_remote and fits):
        weight_utils._prefetch_all_checkpoints(ordered)
