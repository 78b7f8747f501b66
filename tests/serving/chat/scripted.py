"""vLLM's real API server, on the real config, tokenizer and template, with a script in place of the engine."""

import asyncio
import contextlib
import socket
import threading
import time
from types import SimpleNamespace

import uvicorn
from vllm.engine.arg_utils import AsyncEngineArgs
from vllm.entrypoints.common.cli_args import make_arg_parser
from vllm.entrypoints.launchers.api_server.app_state import init_app_state
from vllm.entrypoints.launchers.app import build_app
from vllm.outputs import CompletionOutput, RequestOutput
from vllm.renderers.registry import renderer_from_config
from vllm.sampling_params import RequestOutputKind
from vllm.tokenizers import cached_tokenizer_from_config
from vllm.utils.argparse_utils import FlexibleArgumentParser
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.input_processor import InputProcessor

from longcat_ascend.host.local_server import HOST

KEY = "a-key-for-tests"


class ScriptedEngine:
    """Checks a request as the engine's front end does, notes its prompt, and says `reply` one token at a time."""

    errored = False

    def __init__(self, vllm_config):
        self.vllm_config, self.model_config = vllm_config, vllm_config.model_config
        self.renderer = renderer_from_config(vllm_config)
        self.input_processor = InputProcessor(vllm_config, self.renderer)
        self.tokenizer = cached_tokenizer_from_config(self.model_config)
        self.reply, self.prompt, self.sampling = "Hello.", None, None

    def check_admission(self, *_):
        pass

    async def is_tracing_enabled(self):
        return False

    async def generate(self, prompt, sampling, request_id, **_):
        request = self.input_processor.process_inputs(request_id, prompt, sampling, ("generate",))
        self.prompt, self.sampling = self.tokenizer.decode(request.prompt_token_ids), sampling
        tokens = self.tokenizer.encode(self.reply, add_special_tokens=False)
        steps = [[token] for token in tokens] if sampling.output_kind is RequestOutputKind.DELTA else [tokens]
        detokenizer = IncrementalDetokenizer.from_new_request(self.tokenizer, request)
        for number, step in enumerate(steps, 1):
            last = number == len(steps)
            detokenizer.update(step, False)
            text = detokenizer.get_next_output_text(last, delta=True)
            output = CompletionOutput(0, text, step, None, None, finish_reason="stop" if last else None)
            yield RequestOutput(request_id, None, request.prompt_token_ids, None, [output], last, num_cached_tokens=0)


@contextlib.contextmanager
def scripted_server(checkpoint, *flags):
    options = [
        "--model",
        str(checkpoint),
        "--served-model-name",
        "longcat",
        "--api-key",
        KEY,
        "--max-model-len",
        "4096",
    ]
    args = make_arg_parser(FlexibleArgumentParser()).parse_args([*options, *flags])
    engine = ScriptedEngine(AsyncEngineArgs.from_cli_args(args).create_engine_config())
    app = build_app(args, ("generate",), engine.model_config)
    server = uvicorn.Server(uvicorn.Config(app, lifespan="off", log_level="warning"))

    async def serve(listener):
        await init_app_state(engine, app.state, args, ("generate",))
        await server.serve([listener])

    with socket.create_server((HOST, 0)) as listener:
        thread = threading.Thread(target=asyncio.run, args=[serve(listener)], daemon=True)
        thread.start()
        while thread.is_alive() and not server.started:
            time.sleep(0.05)
        assert server.started
        try:
            yield SimpleNamespace(url=f"http://{HOST}:{listener.getsockname()[1]}", engine=engine)
        finally:
            server.should_exit = True
            thread.join()
