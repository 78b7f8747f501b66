"""What vLLM calls: registration, start-up checks, per-step inputs and the chat parsers."""

import functools


@functools.cache
def register() -> None:
    """The `vllm.general_plugins` entry point. It runs in every vLLM process, whatever the model."""
    from longcat_ascend.serving.registration import register_model

    register_model()
