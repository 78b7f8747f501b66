"""Target: the request state of the runner that serves our model.

Why: MTP step s needs the prompt token s + 1 places past a prefill chunk. vllm-ascend's request state has room for
one such token whatever the number of steps, so vLLM's drafter would read past the end of that buffer.
Goes when: AscendRequestState passes num_prefill_lookahead on to its base class.
"""

from typing import Any

from longcat_ascend.patches import unsupported_upstream

TARGETS = ("vllm.v1.worker.gpu.states:RequestState.next_prefill_tokens",)


def apply(request_state: Any, lookahead: int) -> None:
    tokens = getattr(request_state, "next_prefill_tokens", None)
    if tokens is None or tokens.dim() != 2:
        raise unsupported_upstream("a two-dimensional RequestState.next_prefill_tokens")
    if len(tokens) < lookahead:
        request_state.next_prefill_tokens = tokens.new_zeros(lookahead, tokens.shape[1])
