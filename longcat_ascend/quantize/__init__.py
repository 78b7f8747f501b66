"""The W8A8 converter."""

from longcat_ascend.quantize.convert import quantize

__all__ = ["quantize"]
