"""The model in plain torch on a CPU. Read `model.py` first."""

from longcat_ascend.reference.runner import Reference, load

__all__ = ["Reference", "load"]
