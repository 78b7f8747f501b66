"""A strict CPU stand-in for torch_npu. docs/emulator.md says what it checks and where it is kinder than a card."""
