"""Target: the step that turns every request, from any route or from offline `LLM`, into the engine's form.

Why: vLLM leaves some limits to its scheduler and workers, where an error ends the whole engine. Its hooks for checking
a request run before the request has its final stop tokens and length.
Goes when: vLLM checks those limits before it queues a request.
"""

import copy
import functools
from collections.abc import Callable
from typing import Any

from vllm import SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.input_processor import InputProcessor

from longcat_ascend.patches import serves

TARGETS = (
    "vllm.v1.engine.async_llm:AsyncLLM.generate",
    "vllm.v1.engine.input_processor:InputProcessor.generation_config_fields",
    "vllm.v1.engine.input_processor:InputProcessor.process_inputs",
    "vllm.v1.engine.input_processor:InputProcessor.tokenizer",
)


@functools.cache
def apply(model_type: str, admit: Callable[[Any, Any], None], check_sampling: Callable[[Any, Any], None]) -> None:
    upstream, lazy_generate = InputProcessor.process_inputs, AsyncLLM.generate

    @functools.wraps(upstream)
    def process_inputs(processor: Any, *arguments: Any, **named: Any) -> Any:
        request = upstream(processor, *arguments, **named)
        if serves(processor.vllm_config, model_type):
            admit(request, processor.vllm_config)
        return request

    @functools.wraps(lazy_generate)
    def generate(engine: Any, prompt: Any, sampling_params: Any, *arguments: Any, **named: Any) -> Any:
        """A stream would reach `process_inputs` only after its status 200 has gone out."""
        if serves(engine.vllm_config, model_type) and isinstance(sampling_params, SamplingParams):
            final, processor = copy.deepcopy(sampling_params), engine.input_processor
            final.update_from_generation_config(
                processor.generation_config_fields, processor.renderer.get_eos_token_id()
            )
            if processor.tokenizer is not None:
                final.update_from_tokenizer(processor.tokenizer)
            check_sampling(final, engine.vllm_config)
        return lazy_generate(engine, prompt, sampling_params, *arguments, **named)

    InputProcessor.process_inputs, AsyncLLM.generate = process_inputs, generate
