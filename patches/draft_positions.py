"""Target: how the multi-module MTP drafter prepares its inputs, for our MTP head alone.

Why: after a rejection, the drafter's unused rows keep some earlier step's positions. vllm-ascend's slot kernel reads
only 16 pages of a request's block table, from its lowest position on. So once a context passes 2,048 tokens, a stale
position can send the real rows to wrong slots.
Goes when: vLLM fills those rows, or the kernel leaves them out.
"""

import functools
from typing import Any

from vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator import MultiModuleMTPSpeculator

from longcat_ascend.patches import unsupported_upstream

TARGETS = ("vllm.v1.worker.gpu.spec_decode.multi_module_mtp.speculator:MultiModuleMTPSpeculator._prepare_inputs",)


@functools.cache
def apply(head: type) -> None:
    prepare = getattr(MultiModuleMTPSpeculator, "_prepare_inputs", None)
    if prepare is None:
        raise unsupported_upstream("MultiModuleMTPSpeculator._prepare_inputs")

    def with_fresh_positions(drafter: Any, hidden: Any, batch: Any, count: int, *others: Any) -> None:
        if isinstance(drafter.model, head):
            drafter.input_buffers.positions[:count].copy_(batch.positions[:count])
        prepare(drafter, hidden, batch, count, *others)

    MultiModuleMTPSpeculator._prepare_inputs = with_fresh_positions
