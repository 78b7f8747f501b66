import importlib.util
import os

import pytest

# vLLM reaches for outside addresses unless told, on a real card too.
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")


def pytest_runtest_setup(item):
    found = importlib.util.find_spec("torch_npu")
    is_real_card = found is not None and "longcat_ascend" not in str(found.origin)
    if is_real_card and item.get_closest_marker("emulator"):
        pytest.skip("needs the emulator itself")
