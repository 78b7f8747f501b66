"""What vLLM calls."""


def register() -> None:
    pass
