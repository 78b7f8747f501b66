"""Target: vLLM's default for --max-num-batched-tokens, for our model.

Why: each chunk of a prompt reads all the experts again, so more ranks want longer chunks. By the time that a model's
config hook runs, vLLM's default cannot be told from a value that the user chose.
Goes when: a model can name its own default.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.engine.arg_utils import EngineArgs

TARGETS = ("vllm.engine.arg_utils:EngineArgs._set_default_max_num_seqs_and_batched_tokens_args",)


@functools.cache
def apply(model_type: str, chunk_for: Callable[[int], int]) -> None:
    upstream = EngineArgs._set_default_max_num_seqs_and_batched_tokens_args

    def set_defaults(arguments: Any, usage: Any, model_config: Any, parallel_config: Any) -> None:
        is_unset = arguments.max_num_batched_tokens is None and arguments.enable_chunked_prefill
        upstream(arguments, usage, model_config, parallel_config)
        if is_unset and model_config.hf_config.model_type == model_type:
            arguments.max_num_batched_tokens = max(chunk_for(arguments.tensor_parallel_size), arguments.max_num_seqs)

    EngineArgs._set_default_max_num_seqs_and_batched_tokens_args = set_defaults
