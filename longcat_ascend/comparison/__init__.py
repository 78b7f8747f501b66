"""Whether a block's result on the device differs from the reference's by more than rounding explains.

The self-test and `check` share this. It runs on the CPU alone.
"""

from longcat_ascend.comparison.judge import Judge
from longcat_ascend.comparison.measure import Measure
from longcat_ascend.comparison.rounding import Precision

__all__ = ["Judge", "Measure", "Precision"]
