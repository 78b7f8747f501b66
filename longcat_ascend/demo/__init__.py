"""Serves the toy with the real `vllm serve`, talks to it, and compares its answers with the CPU reference."""

import contextlib
import json
import os
import secrets
import tempfile
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import requests
import torch

from longcat_ascend import reference
from longcat_ascend.emulator import trace
from longcat_ascend.emulator.settings import Settings
from longcat_ascend.host import local_server
from longcat_ascend.spec.serve_flags import SERVE_FLAGS
from longcat_ascend.toy import Conversation

# The server computes in bfloat16, so it may stray from float32 this many times as far as the reference does in it.
NOISE_ALLOWANCE = 2
_LOGPROBS_PER_TOKEN = 5


@dataclass
class Answer:
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)  # of the likeliest tokens at each step


@dataclass(frozen=True)
class Agreement:
    tokens: int
    same_tokens: int
    error: float  # mean logprob distance of the server from the float32 reference
    noise: float  # the same, of the bfloat16 reference

    @property
    def holds(self) -> bool:
        return self.same_tokens == self.tokens and self.error <= NOISE_ALLOWANCE * self.noise


class OpCounter:
    """Mixed into vLLM's worker, to read the emulator's trace there."""

    def start_counting(self) -> None:
        self._counting = contextlib.ExitStack()
        self._counted = self._counting.enter_context(trace.record())

    def stop_counting(self) -> list[tuple[str, int, int]]:
        self._counting.close()
        fused = [event for event in self._counted if event.name.startswith(("npu::", "_C_ascend::"))]
        in_graphs = Counter(event.name for event in fused if event.in_graph)
        return [(name, count, in_graphs[name]) for name, count in Counter(event.name for event in fused).most_common()]


def is_emulated() -> bool:
    return Settings().variables().keys() <= os.environ.keys()


@dataclass(frozen=True)
class Client:
    url: str
    session: requests.Session

    def ask(self, conversation: Conversation, show: Callable[[str], object]) -> Answer:
        request = {
            "messages": conversation.messages,
            "stream": True,
            "temperature": 0,
            "max_tokens": 100,
            "logprobs": True,
            "top_logprobs": _LOGPROBS_PER_TOKEN,
            "return_token_ids": True,
            "return_tokens_as_token_ids": True,
        }
        answer = Answer()
        for line in self._post("/v1/chat/completions", request).iter_lines():
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise RuntimeError(f"The server failed: {chunk['error']}")
                [choice] = chunk["choices"]
                show(choice["delta"].get("content") or "")
                answer.prompt += chunk.get("prompt_token_ids") or []
                answer.tokens += choice.get("token_ids") or []
                answer.logprobs += [
                    {int(top["token"].removeprefix("token_id:")): top["logprob"] for top in step["top_logprobs"]}
                    for step in (choice.get("logprobs") or {}).get("content", [])
                ]
        return answer

    def start_counting(self) -> None:
        self._post("/collective_rpc", {"method": "start_counting"})

    def stop_counting(self) -> list[tuple[str, int, int]]:
        """Each fused op, its launches, and how many of those were replayed from a graph."""
        return self._post("/collective_rpc", {"method": "stop_counting"}).json()["results"][0]

    def _post(self, route: str, body: dict[str, Any]) -> requests.Response:
        response = self.session.post(self.url + route, json=body, stream=True, timeout=600)
        response.raise_for_status()
        return response


@contextlib.contextmanager
def serving(checkpoint: Path) -> Iterator[Client]:
    port, key = local_server.free_port(), secrets.token_hex()
    command = ["vllm", "serve", str(checkpoint), "--host", local_server.HOST, "--port", str(port), *SERVE_FLAGS]
    variables = {"VLLM_API_KEY": key}
    if is_emulated():  # only to count ops
        command += ["--worker-extension-cls", f"{__name__}.{OpCounter.__name__}"]
        variables["VLLM_SERVER_DEV_MODE"] = "1"
    with (
        tempfile.TemporaryDirectory() as folder,
        local_server.started(command, port, Path(folder, "server.log"), variables) as server,
    ):
        server.wait_until_healthy()
        yield Client(server.url, local_server.session(key))


def compare(checkpoint: Path, answers: list[Answer]) -> Agreement:
    """Feeds the reference the server's own tokens, so that every position is compared on the same history."""

    def logprobs(dtype: torch.dtype) -> torch.Tensor:
        logits = reference.load(checkpoint, dtype).batch_logits(answer.prompt + answer.tokens for answer in answers)
        rows = [all_rows[len(answer.prompt) - 1 : -1] for answer, all_rows in zip(answers, logits, strict=True)]
        return torch.cat(rows).float().log_softmax(-1)

    exact, rounded = logprobs(torch.float32), logprobs(torch.bfloat16)
    tokens = torch.tensor([token for answer in answers for token in answer.tokens])
    steps = [step for answer in answers for step in answer.logprobs]
    likeliest, served = torch.tensor([[*step] for step in steps]), torch.tensor([[*step.values()] for step in steps])
    return Agreement(
        tokens=len(tokens),
        same_tokens=int((exact.argmax(-1) == tokens).sum()),
        error=float((served - exact.gather(1, likeliest)).abs().mean()),
        noise=float((rounded - exact).gather(1, likeliest).abs().mean()),
    )
