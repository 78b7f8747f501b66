"""What a test needs to start prefillers and decoders."""

import ctypes.util
import os
from pathlib import Path

import pytest

SECRET = "a-secret-for-tests-alone"
_CONDAS_VERBS = Path(__file__).parents[2] / ".tools/conda/lib/libibverbs.so.1"


def variables():
    """For each engine's environment. Mooncake links to libibverbs, even where it uses only TCP."""
    secret = {"LONGCAT_ASCEND_KV_SECRET": SECRET}
    if ctypes.util.find_library("ibverbs"):
        return secret
    if not _CONDAS_VERBS.exists():
        give_up = pytest.fail if os.environ.get("CI") == "true" else pytest.skip
        give_up("libibverbs is missing: run deploy/install-tools.sh")
    return secret | {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')}:{_CONDAS_VERBS}"}
