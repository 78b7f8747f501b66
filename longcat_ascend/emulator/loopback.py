"""Listeners that would take every interface by default take loopback. An address that the user names is obeyed."""

import contextlib
import socket
import sys
from typing import Any

import torch.distributed as dist

_LOOPBACK = "127.0.0.1"
_bind = socket.socket.bind


def _bind_to_loopback(self: socket.socket, address: Any) -> None:
    if self.family == socket.AF_INET and address[0] == "":
        address = (_LOOPBACK, address[1])
    _bind(self, address)


class _LoopbackStore(dist.TCPStore):
    """torch's own listens everywhere, whatever host it is given."""

    def __init__(
        self, host_name: str, port: int, world_size: Any = None, is_master: bool = False, *args: Any, **options: Any
    ) -> None:
        if is_master and options.get("master_listen_fd") is None:
            with contextlib.suppress(OSError):  # the port is taken: torch shares this process's store, or says so
                listener = socket.create_server((_LOOPBACK, port))
                port, options["master_listen_fd"] = listener.getsockname()[1], listener.detach()
        super().__init__(host_name, port, world_size, is_master, *args, **options)


def install() -> None:
    socket.socket.bind = _bind_to_loopback  # type: ignore[method-assign,assignment]
    for module in (dist, sys.modules["torch.distributed.rendezvous"]):
        vars(module)["TCPStore"] = _LoopbackStore
