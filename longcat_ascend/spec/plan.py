"""Will it fit, and how is it started? Answered from a config alone."""

import itertools
import math
import shlex
from dataclasses import replace
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.files import CONFIG_FILE
from longcat_ascend.checkpoint.weight_format import W8A8_FLOAT_ATTENTION, WeightFormat
from longcat_ascend.spec.launch import Node, serve_command
from longcat_ascend.spec.limits import fill_devices
from longcat_ascend.spec.memory import MemoryBudget

_TYPICAL_CONTEXTS = (8192, 32_768, 131_072)
_SAVINGS: dict[str, dict[str, Any]] = {
    "--ngram-tables host": {"ngram_tables": "host"},
    "--quantization w8a8": {"weight_format": W8A8_FLOAT_ATTENTION},
    "--kv-cache-dtype int8 --indexer-kv-dtype int8": {"int8_kv_cache": True, "int8_indexer_cache": True},
}


def plan(source: str, asked: MemoryBudget, devices: int, node: int) -> dict[str, Any]:
    """`source` is a checkpoint's folder, its config file or a hub name. Sizes in the answer are bytes."""
    checkpoint, budget = _checkpoint_name(source), settled(asked)
    engine, longest, fits = budget.engine, budget.longest_context(), _fits(budget)
    quantize = None
    if engine.weight_format != WeightFormat.of_folder(Path(checkpoint)):
        original, checkpoint = checkpoint, f"{checkpoint}-w8a8"
        quantize = shlex.join(["longcat-ascend", "quantize", original, checkpoint])
    variables = [f"{name}={value}" for name, value in asked.engine.environment().items()]
    nodes = math.ceil(engine.ranks / node)
    commands = [shlex.join([*variables, *serve_command(checkpoint, engine, Node(nodes, n))]) for n in range(nodes)]
    lengths = [n for n in _TYPICAL_CONTEXTS if n < (engine.max_model_len or longest)] + [
        engine.max_model_len or longest
    ]
    return {
        "fits": fits,
        "max_context": longest,
        "command": commands[0] if fits else None,
        "commands": commands if fits else [],
        "quantize_command": quantize,
        "tensor_parallel": engine.tensor_parallel_size,
        "data_parallel": engine.data_parallel_size,
        "unused_devices": devices - engine.ranks,
        "weights": engine.weight_format.name,
        "ngram_tables": engine.ngram_tables,
        "device_total": budget.device_bytes,
        "device_memory": _device_memory(budget),
        "host_memory": budget.host_memory(),
        "cache_bytes_per_token": budget.cache_per_token(),
        "cache_tokens": budget.cache_tokens(),
        "concurrency": {length: budget.requests_at_once(length) for length in lengths} if fits else {},
        "alternatives": {} if fits and asked.engine.max_model_len else _alternatives(asked, devices, node, longest),
    }


def _checkpoint_name(source: str) -> str:
    path = Path(source).expanduser()
    if path.is_file():
        return str(path.absolute().parent) if path.name == CONFIG_FILE else "CHECKPOINT"
    return str(path.absolute()) if path.exists() else source


def settled(budget: MemoryBudget) -> MemoryBudget:
    if budget.engine.ngram_tables != "auto" or budget.engine.max_model_len or budget.needs_host_tables():
        return budget.placed()
    # Left alone, the engine keeps the tables on the devices. Asked for the full context, it moves them.
    full = budget.changed(max_model_len=budget.config.max_position_embeddings).placed()
    return full if full.engine.has_host_tables and _fits(full) else budget.placed()


def _fits(budget: MemoryBudget) -> bool:
    return budget.longest_context() >= (budget.engine.max_model_len or 1)


def _device_memory(budget: MemoryBudget) -> dict[str, int]:
    """Adds up to the device's memory if the model fits, and to more if not."""
    state, planned = budget.request_state(), budget.planned() - budget.reserve()
    return budget.weights() | {
        "activations": budget.activations(),
        "runtime allowance": budget.runtime(),
        "cache": max(budget.room_for_cache(), 0),
        "vLLM's request state": state,
        "left for graphs and workspace": max(budget.device_bytes - planned - state, 0),
    }


def _alternatives(asked: MemoryBudget, given: int, node: int, longest: int) -> dict[str, int]:
    """Changes that fit, with their longer contexts. One is left out if a part of it, or fewer devices, does as well."""
    found: dict[tuple[int, tuple[str, ...]], int] = {(given, ()): longest}
    for devices in (given, *(count for count in (2, 4, 8, 16) if given < count <= node)):
        wider = replace(asked, engine=fill_devices(asked.config, asked.engine, min(devices, node)))
        for size in range(len(_SAVINGS) + 1):
            for savings in itertools.combinations(_SAVINGS, size):
                budget = settled(wider.changed(**{k: v for saving in savings for k, v in _SAVINGS[saving].items()}))
                parts = (context for (_, fewer), context in found.items() if set(fewer) <= set(savings))
                if _fits(budget) and budget.longest_context() > max(parts):
                    found[devices, savings] = budget.longest_context()
    del found[given, ()]
    return {
        " ".join([f"--devices {devices}"] * (devices != given) + list(savings)): context
        for (devices, savings), context in found.items()
    }
