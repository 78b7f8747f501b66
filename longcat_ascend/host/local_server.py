"""Starts a server on loopback and makes sure that it stops. The demo and the tests share this."""

import contextlib
import os
import secrets
import signal
import socket
import subprocess
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import requests

from longcat_ascend.errors import UserError

HOST = "127.0.0.1"


def free_port() -> int:
    """Below the ports that Linux hands out, any of which another program could get before a slow server binds it."""
    while True:
        port = 10_000 + secrets.randbelow(10_000)
        with contextlib.suppress(OSError), socket.create_server((HOST, port)):
            return port


def session(key: str | None = None) -> requests.Session:
    client = requests.Session()
    client.trust_env = False  # a proxy cannot reach our loopback
    if key:
        client.headers["Authorization"] = f"Bearer {key}"
    return client


@dataclass(frozen=True)
class Server:
    process: subprocess.Popen[bytes]
    url: str
    log: Path

    def wait_until_healthy(self, seconds: float = 900, meanwhile: Callable[[], object] = lambda: None) -> None:
        deadline = time.monotonic() + seconds
        while self.process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(requests.RequestException):
                if session().get(f"{self.url}/health", timeout=10).ok:
                    return
            meanwhile()
            time.sleep(0.5)
        last_lines = "\n".join(self.log.read_text(errors="replace").splitlines()[-60:])
        raise UserError(f"The server did not come up. `longcat-ascend doctor` may say why. Its log ends:\n{last_lines}")

    def kill(self) -> None:
        """End the server and its workers at once."""
        with contextlib.suppress(ProcessLookupError):
            os.killpg(self.process.pid, signal.SIGKILL)
        self.process.wait()


@contextlib.contextmanager
def started(command: Sequence[str], port: int, log: Path, variables: Mapping[str, str]) -> Iterator[Server]:
    """Run a command that will listen on `port`, with `variables` added to its environment. Does not wait for it."""
    environment = {**os.environ, "VLLM_HOST_IP": HOST, "VLLM_NO_USAGE_STATS": "1", **variables}
    with log.open("wb") as output:
        process = subprocess.Popen(
            command, env=environment, stdin=subprocess.DEVNULL, stdout=output, stderr=output, start_new_session=True
        )
    server = Server(process, f"http://{HOST}:{port}", log)
    try:
        yield server
    finally:
        try:
            process.terminate()
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(30)
        finally:  # also on a second Ctrl-C
            server.kill()
