"""With an API key set, every route needs it, bar two that only report. vLLM's own check guards a few prefixes."""

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Receive, Scope, Send
from vllm import envs
from vllm.entrypoints.serve.middleware.authenticate import AuthenticationMiddleware

OPEN_ROUTES = {("GET", "/health"), ("GET", "/metrics")}


def _needs_key(scope: Scope) -> bool:
    if scope["type"] == "lifespan":
        return False
    method, headers = scope.get("method"), Headers(scope=scope)
    # Browsers send no key with a preflight, and vLLM's CORS layer answers it before any route runs.
    is_preflight = method == "OPTIONS" and "origin" in headers and "access-control-request-method" in headers
    return not is_preflight and (method, scope["path"]) not in OPEN_ROUTES


class RequireKey:
    """Takes the same keys as vLLM (`--api-key`, or else `VLLM_API_KEY`), in OpenAI's header or in Anthropic's."""

    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        respond = self.app
        if _needs_key(scope) and not self._has_key(scope):
            respond = JSONResponse({"error": "Unauthorized"}, 401, {"WWW-Authenticate": "Bearer"})
        await respond(scope, receive, send)

    def _has_key(self, scope: Scope) -> bool:
        keys = [key for key in scope["app"].state.args.api_key or [envs.VLLM_API_KEY] if key]
        is_right, headers = AuthenticationMiddleware(self.app, keys).verify_token, MutableHeaders(scope=scope)
        if not keys or is_right(headers):
            return True
        headers["authorization"] = f"Bearer {headers.get('x-api-key', '')}"  # where vLLM's check, which is next, looks
        return is_right(headers)
