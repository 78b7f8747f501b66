"""A strict CPU stand-in for torch_npu. docs/emulator.md says what it checks and where it is kinder than a card."""

from longcat_ascend.emulator import settings

if settings.active():
    import torch  # noqa: F401  # it imports most of this package, so it must not start from the middle of a module
