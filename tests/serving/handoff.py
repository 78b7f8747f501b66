"""What a test needs to start prefillers and decoders."""

import ctypes.util
import os
from pathlib import Path

import pytest

SECRET = "a-secret-for-tests-alone"
_RDMA = {name: Path(__file__).parents[2] / f".tools/conda/lib/lib{name}.so.1" for name in ("ibverbs", "mlx5")}


def variables():
    """For each engine's environment. Mooncake links to these libraries, even where it uses only TCP."""
    secret = {"LONGCAT_ASCEND_KV_SECRET": SECRET}
    if all(map(ctypes.util.find_library, _RDMA)):
        return secret
    if not all(path.exists() for path in _RDMA.values()):
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("libibverbs or libmlx5 is missing: run deploy/install-tools.sh")
    return secret | {"LD_PRELOAD": ":".join([os.environ.get("LD_PRELOAD", ""), *map(str, _RDMA.values())])}
