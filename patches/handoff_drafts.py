"""Target: how many of a prompt's tokens a Mooncake decoder takes from the prefiller, for our own connector alone.

Why: a row of MTP step s rests on the token s + 1 places after it. So the prefiller's last rows hold its own first token
and its guesses, which the decoder need not share, and drafts from them are wrong. The decoder computes them again.
Goes when: vllm-ascend holds back a token for each draft.
"""

from typing import Any

TARGETS = (
    "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.base_scheduler"
    ":MooncakeBaseConnectorScheduler._state_prefill_token_count",
)


def apply(scheduler: Any) -> None:
    scheduler._state_prefill_token_count = lambda prompt_tokens: max(
        prompt_tokens - scheduler.num_speculative_tokens, 0
    )
