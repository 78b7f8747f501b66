"""The command-line flags that describe an engine, under vLLM's spellings. Every tool parses them here."""

import argparse
import json
import math
import re
from collections.abc import Callable, Collection
from dataclasses import fields, replace
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8_FLOAT_ATTENTION, WeightFormat
from longcat_ascend.errors import UserError
from longcat_ascend.spec.engine import EngineSpec
from longcat_ascend.spec.limits import fill_devices

_MAX_RANKS = 1024
_UNITS = {"k": 10**3, "m": 10**6, "K": 2**10, "M": 2**20}
_LIMITS = {
    "tensor_parallel_size": 64,
    "data_parallel_size": _MAX_RANKS,
    "decode_context_parallel_size": 64,
    "kv_offloading_size": 65_536,
    "max_num_seqs": 8192,
    "max_num_batched_tokens": 1_048_576,
    "gpu_memory_utilization": 1,
}


def _drafts(text: str) -> int:
    try:
        config = json.loads(text)
        count = config.pop("num_speculative_tokens")
        if config == {"method": "mtp"} and type(count) is int and 1 <= count <= LongcatConfig.mtp_steps:
            return count
    except (ValueError, LookupError, TypeError, AttributeError):
        pass
    raise argparse.ArgumentTypeError('give {"method": "mtp", "num_speculative_tokens": N}, with N from 1 to 3')


def tokens(text: str) -> int:
    """As vLLM reads a count: 1k is 1,000, and 1K is 1,024."""
    if match := re.fullmatch(r"(\d+)([KM])|(\d+(?:\.\d+)?)([km])", text.strip()):
        number, unit = filter(None, match.groups())
        return int(float(number) * _UNITS[unit])
    return int(text)


def _number(help: str, kind: Callable[[str], float] = int, metavar: str = "N") -> dict[str, Any]:
    return {"type": kind, "metavar": metavar, "help": help}


def _constant(value: Any, help: str) -> dict[str, Any]:
    return {"action": "store_const", "const": value, "help": help}


def _one_of(*choices: str, help: str) -> dict[str, Any]:
    return {"choices": choices, "help": help}


# The spellings of each flag, the attribute that it sets, and how it is read.
_FLAGS: tuple[tuple[str, str, dict[str, Any]], ...] = (
    ("--tensor-parallel-size -tp", "tensor_parallel_size", _number("default: the devices that the other flags leave")),
    ("--data-parallel-size -dp --data-parallel", "data_parallel_size", _number("ranks with their own requests")),
    ("--decode-context-parallel-size -dcp", "decode_context_parallel_size", _number("ranks that shard a KV cache")),
    (
        "--enable-expert-parallel --expert-parallel",
        "enable_expert_parallel",
        _constant(True, "whole experts on a rank"),
    ),
    ("--quantization", "quantization", _one_of("w8a8", help="a W8A8 folder is recognised without this")),
    ("--kv-cache-dtype", "kv_cache_dtype", _one_of("auto", "int8", help="of the KV cache")),
    ("--indexer-kv-dtype", "indexer_kv_dtype", _one_of("auto", "int8", help="of the indexer cache")),
    ("--int8-caches", "int8_caches", _constant(True, "both caches in int8")),
    ("--mtp", "draft_tokens", _constant(LongcatConfig.mtp_steps, "draft three tokens in each step")),
    ("--no-mtp", "draft_tokens", _constant(0, "draft no tokens")),
    ("--speculative-config", "draft_tokens", {"type": _drafts, "metavar": "JSON", "help": "as for `vllm serve`"}),
    ("--ngram-tables", "ngram_tables", _one_of("auto", "device", "host", help="where the n-gram tables live")),
    ("--kv-offloading-size", "kv_offloading_size", _number("a prefix cache in host memory", float, "GIB")),
    ("--max-model-len", "max_model_len", _number("default: the longest context that fits", tokens, "TOKENS")),
    ("--max-num-seqs", "max_num_seqs", _number("requests at once on each data-parallel rank")),
    (
        "--max-num-batched-tokens",
        "max_num_batched_tokens",
        _number("in a step of a data-parallel rank", tokens, "TOKENS"),
    ),
    ("--gpu-memory-utilization", "gpu_memory_utilization", _number("of each device", float, "SHARE")),
    ("--enforce-eager", "enforce_eager", _constant(True, "start without graphs")),
)


def add_engine_flags(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """`without` names, by their first spelling, the flags that mean nothing to a tool."""
    group = parser.add_argument_group("the engine, as you would give it to `vllm serve`")
    for spellings, attribute, how in _FLAGS:
        if spellings.split()[0] not in without:
            group.add_argument(*spellings.split(), dest=attribute, **how)


def given_settings(arguments: argparse.Namespace) -> dict[str, Any]:
    """The fields of `EngineSpec` that the user set."""
    given = {name: value for name, value in vars(arguments).items() if value is not None}
    for name, most in _LIMITS.items():
        check_range(f"--{name.replace('_', '-')}", given.get(name), most)
    if given.get("quantization"):
        given["weight_format"] = W8A8_FLOAT_ATTENTION
    for name, flag in (("int8_kv_cache", "kv_cache_dtype"), ("int8_indexer_cache", "indexer_kv_dtype")):
        if flag in given or "int8_caches" in given:
            given[name] = given.get(flag, "int8") == "int8"
    return {field.name: given[field.name] for field in fields(EngineSpec) if field.name in given}


def engine_from_flags(
    arguments: argparse.Namespace,
    config: LongcatConfig,
    devices: int,
    stored_format: WeightFormat = BFLOAT16,
    **defaults: Any,
) -> EngineSpec:
    """On up to `devices` devices, for a checkpoint in `stored_format`. `defaults` are the tool's own."""
    check_range("--devices", devices, _MAX_RANKS)
    given = given_settings(arguments)
    check_range("--max-model-len", given.get("max_model_len"), config.max_position_embeddings)
    engine = EngineSpec(**defaults | given)
    if stored_format != BFLOAT16:
        engine = replace(engine, weight_format=stored_format)
    engine = fill_devices(config, engine, devices, given.get("tensor_parallel_size"))
    if given.get("max_num_seqs", 0) > engine.chunk:
        raise UserError(
            f"--max-num-seqs is {engine.max_num_seqs}, but a step has only {engine.chunk} tokens. "
            "Lower it, or raise --max-num-batched-tokens."
        )
    return engine


def check_range(flag: str, value: float | None, most: float = math.inf) -> None:
    if value is not None and not (0 < value <= most and value < math.inf):
        raise UserError(f"{flag} is {value:g}. Give a number above 0{f' and up to {most}' if most < math.inf else ''}.")
