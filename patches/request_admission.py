"""Target: the step that turns every request, from any route or from offline `LLM`, into the engine's form.

Why: vLLM leaves some limits to its scheduler and workers, where an error ends the whole engine. Its hooks for checking
a request run before the request has its final stop tokens and length.
Goes when: vLLM checks those limits before it queues a request.
"""

import functools
from collections.abc import Callable
from typing import Any

from vllm.v1.engine.input_processor import InputProcessor

from longcat_ascend.patches import serves

TARGETS = ("vllm.v1.engine.input_processor:InputProcessor.process_inputs",)


@functools.cache
def apply(model_type: str, admit: Callable[[Any, Any], None]) -> None:
    upstream = InputProcessor.process_inputs

    @functools.wraps(upstream)
    def process_inputs(processor: Any, *arguments: Any, **named: Any) -> Any:
        request = upstream(processor, *arguments, **named)
        if serves(processor.vllm_config, model_type):
            admit(request, processor.vllm_config)
        return request

    InputProcessor.process_inputs = process_inputs
