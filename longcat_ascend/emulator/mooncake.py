"""The real Mooncake transfer engine stands in for Ascend's build of it, over TCP on loopback."""

import ctypes
import os
from typing import Any

from longcat_ascend.emulator.modules import after_import


@after_import("mooncake")
def _use_tcp_on_loopback(package: Any) -> None:
    if not hasattr(ctypes.CDLL(None), "mooncake_stays_on_loopback"):
        raise RuntimeError("Mooncake would listen on every interface: keep the LD_PRELOAD that the emulator sets")
    os.environ.update(MC_FORCE_TCP="1", MC_TCP_BIND_ADDRESS="127.0.0.1")  # the second is only what it tells its peers
