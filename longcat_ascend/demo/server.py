"""Starts the demo's `vllm serve`, and tells how far it has come."""

import contextlib
import secrets
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from longcat_ascend.demo.client import DemoClient
from longcat_ascend.demo.op_counter import OpCounter
from longcat_ascend.emulator import settings
from longcat_ascend.host import local_server
from longcat_ascend.spec.engine import EngineSpec

_ONE_SHORT_CHAT = EngineSpec(max_model_len=1024, max_num_seqs=1, max_num_batched_tokens=256)
# What vLLM logs as each stage begins.
_STAGES = {
    "non-default args": "vLLM is reading the checkpoint's config",
    "Initializing a V1 LLM engine": "the engine is starting its worker",
    "Loading model from scratch": "the self-test is trying the fused ops",
    "Model loading took": "the weights are loaded; measuring memory and warming up",
    "Capturing CUDA graphs": "capturing graphs",
    "init engine": "starting the HTTP server",
}


@contextlib.contextmanager
def serving(checkpoint: Path, tell: Callable[[str], object]) -> Iterator[DemoClient]:
    port, key = local_server.free_port(), secrets.token_hex()
    command = ["vllm", "serve", str(checkpoint), "--host", local_server.HOST, "--port", str(port)]
    command += _ONE_SHORT_CHAT.vllm_flags()
    variables = {"VLLM_API_KEY": key}
    if settings.active():  # only to count ops
        command += ["--worker-extension-cls", f"{OpCounter.__module__}.{OpCounter.__name__}"]
        variables["VLLM_SERVER_DEV_MODE"] = "1"
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server.started(command, port, Path(folder, "server.log"), variables) as server,
    ):
        ahead = dict(_STAGES)

        def tell_new_stages() -> None:
            log = server.log.read_text(errors="replace")
            for line in [line for line in ahead if line in log]:
                tell(ahead.pop(line))

        server.wait_until_healthy(meanwhile=tell_new_stages)
        yield DemoClient(server.url, local_server.session(key))
