"""Talks to the demo's server."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import requests

from longcat_ascend.toy import Conversation

_LOGPROBS_PER_TOKEN = 5


@dataclass
class ChatReply:
    prompt: list[int] = field(default_factory=list)
    tokens: list[int] = field(default_factory=list)
    logprobs: list[dict[int, float]] = field(default_factory=list)  # of the likeliest tokens at each step


@dataclass(frozen=True)
class DemoClient:
    url: str
    session: requests.Session

    def ask(self, conversation: Conversation, show: Callable[[str], object]) -> ChatReply:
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
        reply = ChatReply()
        for line in self._post("/v1/chat/completions", request).iter_lines():
            if line.startswith(b"data: {"):
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise RuntimeError(f"The server failed: {chunk['error']}")
                [choice] = chunk["choices"]
                show(choice["delta"].get("content") or "")
                reply.prompt += chunk.get("prompt_token_ids") or []
                reply.tokens += choice.get("token_ids") or []
                reply.logprobs += [
                    {int(top["token"].removeprefix("token_id:")): top["logprob"] for top in step["top_logprobs"]}
                    for step in (choice.get("logprobs") or {}).get("content", [])
                ]
        return reply

    def start_counting(self) -> None:
        self._post("/collective_rpc", {"method": "start_counting"})

    def stop_counting(self) -> list[tuple[str, int, int]]:
        """Each fused op, its launches, and how many of those were replayed from a graph."""
        return self._post("/collective_rpc", {"method": "stop_counting"}).json()["results"][0]

    def _post(self, route: str, body: dict[str, Any]) -> requests.Response:
        response = self.session.post(self.url + route, json=body, stream=True, timeout=600)
        response.raise_for_status()
        return response
