"""Stand-in replicas: real HTTP servers with the real rank middleware, which note each request and run no model."""

import contextlib
import json
import socket
import threading
from types import SimpleNamespace

import uvicorn
from starlette.applications import Starlette
from starlette.middleware import Middleware
from starlette.responses import JSONResponse
from starlette.routing import Route

from longcat_ascend.host.local_server import HOST
from longcat_ascend.serving.affinity import RANK_HEADER, KeepRank
from tests.deploy.containers import KEY

RANKS = 2
PAGES = {  # what a prefiller tells the decoder
    "do_remote_prefill": True,
    "do_remote_decode": False,
    "remote_block_ids": [[1]],
    "remote_num_prompt_tokens": 5,
    "remote_engine_id": "prefiller",
    "remote_request_id": "request",
    "remote_host": HOST,
    "remote_port": 1,
    "remote_kv_lease_duration": 120,
    "last_token_id": 5,
    "handoff": "signed terms",
    "signature": "abc",
}


class StandIn:
    def __init__(self, listener):
        self.url = "http://{}:{}".format(*listener.getsockname())
        self.status = 200
        self.posts = []
        self.handoffs = 0  # whatever it answered

    async def answer(self, request):
        keys = {request.headers.get("authorization", "").removeprefix("Bearer "), request.headers.get("x-api-key")}
        if KEY not in keys and request.url.path != "/health":
            return JSONResponse({}, 401)
        place = f"{self.url} rank {request.headers.get(RANK_HEADER)}"
        self.handoffs += b"signature" in await request.body()
        if request.method == "POST" and self.status == 200:
            self.posts.append(post := SimpleNamespace(place=place, body=await request.body()))
            if b"too long" in post.body:
                return JSONResponse({"error": {"message": "The prompt is too long."}}, 400)
        return JSONResponse({"place": place, "choices": [], "kv_transfer_params": PAGES}, self.status)

    def last_body(self):
        return json.loads(self.posts[-1].body)


@contextlib.contextmanager
def stand_in(host=HOST, port=0):
    with socket.create_server((host, port)) as listener:
        replica = StandIn(listener)
        routes = [Route("/{path:path}", replica.answer, methods=["GET", "POST"])]
        app = Starlette(routes=routes, middleware=[Middleware(KeepRank)])
        parallel = SimpleNamespace(data_parallel_size=RANKS, local_engines_only=False)
        app.state.vllm_config = SimpleNamespace(parallel_config=parallel)
        server = uvicorn.Server(uvicorn.Config(app, log_config=None, timeout_graceful_shutdown=1))
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield replica
        finally:
            server.should_exit = True
            thread.join()
