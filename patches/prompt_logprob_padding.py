"""Target: how the worker of our model reports a prompt's logprobs.

Why: with drafts, vLLM's scheduler pads a request's lone token to a whole decode step. The worker reports the padding as
prompt, with the tokens that the slot's previous request left in the token table. So one user reads another's prompt.
Goes when: vLLM stops at the end of the prompt.
"""

import functools
from typing import Any

from vllm.v1.outputs import LogprobsTensors
from vllm.v1.worker.gpu.sample.prompt_logprob import PromptLogprobsWorker

TARGETS = ("vllm.v1.worker.gpu.sample.prompt_logprob:PromptLogprobsWorker.compute_prompt_logprobs",)


@functools.cache
def apply() -> None:
    upstream = PromptLogprobsWorker.compute_prompt_logprobs

    def without_padding(
        worker: Any, logits_fn: Any, hidden: Any, batch: Any, token_table: Any, computed: Any, prompt_lens: Any
    ) -> dict[str, LogprobsTensors]:
        reported = upstream(worker, logits_fn, hidden, batch, token_table, computed, prompt_lens)
        for request, rows in list(reported.items()):
            at = batch.req_ids.index(request)
            end = batch.num_computed_prefill_tokens_np[at] + batch.num_scheduled_tokens[at]
            kept = len(rows.logprobs) - int(end - prompt_lens[batch.idx_mapping_np[at]])
            if kept > 0:
                reported[request] = LogprobsTensors(*(part[:kept] for part in rows[:3]))
            else:
                del reported[request]
        return reported

    PromptLogprobsWorker.compute_prompt_logprobs = without_padding
