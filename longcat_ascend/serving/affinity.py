"""Keeps a conversation on one data-parallel rank, since each rank has a prefix cache of its own.

deploy/helm/files/balancer.sh knows a conversation by the same signs, and chooses its replica.
"""

import hashlib
import json
from typing import Any

from starlette.datastructures import Headers, MutableHeaders
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

RANK_HEADER = "x-data-parallel-rank"  # vLLM's own
SESSION_HEADERS = ("x-session-id", "x-claude-code-session-id", "session-id")
SESSION_FIELDS = ("session_id", "prompt_cache_key")


def rank_for(headers: Headers, body: bytes, ranks: int) -> int | None:
    """None for a request that is part of no conversation. vLLM gives that to the least busy rank."""
    key = next(filter(None, map(headers.get, SESSION_HEADERS)), None) or _key_in(body)
    return int.from_bytes(hashlib.sha256(key.encode(errors="replace")).digest()) % ranks if key else None


def _key_in(body: bytes) -> str:
    try:
        request = json.loads(body)
        named = [value for value in map(request.get, SESSION_FIELDS) if value and isinstance(value, str)]
        return named[0] if named else _first_user_text(request.get("messages") or request["input"])
    except (ValueError, LookupError, TypeError, AttributeError, RecursionError):  # vLLM will say what is wrong
        return ""


def _first_user_text(turns: Any) -> str:
    """Every turn repeats it, though a string may become a list of parts, and parts gain and lose `cache_control`."""
    if isinstance(turns, str):
        return turns
    content = next((turn["content"] for turn in turns if turn.get("role") == "user"), "")
    return content if isinstance(content, str) else "".join(part.get("text") or "" for part in content)


class KeepRank:
    """For `vllm serve --middleware`. A rank that the client names is left as it is."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST" or RANK_HEADER in Headers(scope=scope):
            return await self.app(scope, receive, send)
        try:
            body = await Request(scope, receive).body()
        except ClientDisconnect:
            return None
        parallel = scope["app"].state.vllm_config.parallel_config
        ranks = 1 if parallel.local_engines_only else parallel.data_parallel_size  # else an outer balancer chooses
        if ranks > 1 and (rank := rank_for(Headers(scope=scope), body, ranks)) is not None:
            MutableHeaders(scope=scope)[RANK_HEADER] = str(rank)
        unread: list[Message] = [{"type": "http.request", "body": body}]

        async def receive_again() -> Message:
            return unread.pop() if unread else await receive()

        return await self.app(scope, receive_again, send)
