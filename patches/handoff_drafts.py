"""Target: how many of a prompt's tokens a Mooncake decoder takes from the prefiller, for our own connector alone.

Why: a row of MTP step s rests on the token s + 1 places after it. So the prefiller's last rows hold its own first token
and its guesses, which the decoder need not share, and drafts from them are wrong. The decoder computes them again.
Goes when: vllm-ascend holds back a token for each draft.
"""

from typing import Any

TARGETS = (
    "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.base_scheduler"
    ":MooncakeBaseConnectorScheduler._state_prefill_token_count",
    "vllm_ascend.distributed.kv_transfer.kv_p2p.mooncake.pull_scheduler"
    ":MooncakePullConnectorScheduler.build_connector_meta",
)


def apply(scheduler: Any) -> None:
    build = scheduler.build_connector_meta

    def tokens_to_pull(prompt_tokens: int) -> int:
        return max(prompt_tokens - scheduler.num_speculative_tokens, 0)

    def with_shorter_pulls(step: Any) -> Any:
        """With a sharded cache a worker pulls all but the last token, even where the decoder has no page yet."""
        metadata = build(step)
        for pull in metadata.requests.values():
            length = pull.local_num_prompt_tokens
            pull.local_num_prompt_tokens = min(length, tokens_to_pull(length) + 1)
        return metadata

    scheduler._state_prefill_token_count, scheduler.build_connector_meta = tokens_to_pull, with_shorter_pulls
