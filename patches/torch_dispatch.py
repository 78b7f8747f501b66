"""Target: torch's way to watch every op, which `check` borrows unchanged.

Why: its modules are private, though torch's own documents point to them.
Goes when: torch exports them.
"""

from typing import Any

from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

__all__ = ["TorchDispatchMode", "op_name", "tree_leaves", "tree_map_only"]
TARGETS = (
    "torch.utils._python_dispatch:TorchDispatchMode",
    "torch.utils._pytree:tree_leaves",
    "torch.utils._pytree:tree_map_only",
    "torch:ops.aten.add.Tensor._schema",
)


def op_name(op: Any) -> str:
    """With its namespace, and without its overload."""
    return op._schema.name
