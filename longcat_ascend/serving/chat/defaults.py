"""Switches on the renderer, the parsers and the key check, so that a plain `vllm serve` needs no flags for them."""

from argparse import Namespace
from typing import TYPE_CHECKING

from vllm.config import ReasoningConfig, VllmConfig

from longcat_ascend.patches import api_server
from longcat_ascend.serving.chat.names import KEY_CHECK, REASONING_PARSER, TOKENIZER_MODE, TOOL_PARSER
from longcat_ascend.serving.kv_connectors import handoff
from longcat_ascend.spec.engine import PD_CONNECTOR

if TYPE_CHECKING:
    from fastapi import FastAPI


def default_to_chat(vllm_config: VllmConfig) -> None:
    """A parser or a tokenizer mode that the user chose wins."""
    model_config, structured_outputs = vllm_config.model_config, vllm_config.structured_outputs_config
    api_server.apply(model_config.hf_config.model_type, _set_up_server)
    if model_config.skip_tokenizer_init:
        return
    if model_config.tokenizer_mode in ("auto", "hf"):
        model_config.tokenizer_mode = TOKENIZER_MODE
    if not structured_outputs.reasoning_parser:
        structured_outputs.reasoning_parser = REASONING_PARSER
        vllm_config.reasoning_config = vllm_config.reasoning_config or ReasoningConfig()
        vllm_config.reasoning_config.reasoning_parser = REASONING_PARSER


def _set_up_server(args: Namespace, app: "FastAPI") -> None:
    from fastapi import Depends  # only an API server needs these

    from longcat_ascend.serving.chat.bodies import prepare_body

    if args.kv_transfer_config and args.kv_transfer_config.kv_connector == PD_CONNECTOR:
        handoff.secret(args.api_key or ())  # the engine's config does not hold this flag
    if KEY_CHECK not in args.middleware:
        args.middleware = [*args.middleware, KEY_CHECK]
    if args.skip_tokenizer_init:
        return
    args.enable_auto_tool_choice = True
    args.tool_call_parser = args.tool_call_parser or TOOL_PARSER
    args.enable_prompt_tokens_details = True
    app.router.dependencies.append(Depends(prepare_body))
