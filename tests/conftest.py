import os

import pytest
import torch

from longcat_ascend.emulator import settings

# vLLM reaches for outside addresses unless told, on a real card too.
os.environ.update(VLLM_HOST_IP="127.0.0.1", GLOO_SOCKET_IFNAME="lo", VLLM_NO_USAGE_STATS="1")
THREADS = torch.get_num_threads()


def pytest_runtest_setup(item):
    if item.get_closest_marker("emulator") and not settings.active():
        pytest.skip("needs the emulator itself")


def pytest_runtest_call():
    """A command that ran in this process may have taken all cores, and a forked child hangs in OpenMP's pool."""
    torch.set_num_threads(THREADS)
