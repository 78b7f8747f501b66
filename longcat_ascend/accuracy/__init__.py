"""`longcat-ascend check`: the NPU's results against the CPU reference. `run.py` tells the story."""
