"""Will it fit, and how is it started? Answered from a config alone."""

import itertools
import json
import math
import shlex
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE
from longcat_ascend.errors import UserError
from longcat_ascend.model.limits import PAGE, check_sizes
from longcat_ascend.performance import memory
from longcat_ascend.performance.chips import CHIPS, GIB
from longcat_ascend.performance.memory import Setup
from longcat_ascend.serve_flags import SERVE_FLAGS

# The driver keeps the rest. These are the totals that torch_npu prints in users' out-of-memory reports.
_SEEN_BY_TORCH = {64 * GIB: int(60.96 * GIB), 32 * GIB: int(29.5 * GIB)}
_DEVICES_IN_A_NODE = {"A2": 8, "A3": 16}
_TYPICAL_CONTEXTS = (8192, 32_768, 131_072)
_SAVINGS: dict[str, dict[str, Any]] = {
    "--ngram-tables host": {"tables": "host"},
    "--quantization w8a8": {"w8a8": True},
    "--kv-cache-dtype int8 --indexer-kv-dtype int8": {"int8_latent_cache": True, "int8_index_cache": True},
}


@dataclass(frozen=True)
class Question:
    chip: str
    devices: int
    device_gib: float | None = None  # what torch sees, if not the chip's usual
    data_parallel: int = 1
    w8a8: bool = False
    mtp: bool = False
    int8_latent_cache: bool = False
    int8_index_cache: bool = False
    tables: str = "auto"
    context: int | None = None  # None asks for the longest
    most_requests: int = Setup.most_requests


def plan(source: str, question: Question) -> dict[str, Any]:
    """`source` is a checkpoint's folder, its config file or a hub name. Sizes in the answer are bytes."""
    config = LongcatConfig.read(source)
    _check(config, question)
    checkpoint = _checkpoint_name(source)
    is_quantized = (Path(checkpoint) / DESCRIPTION_FILE).exists()
    question = replace(question, w8a8=question.w8a8 or is_quantized)
    setup = _setup(config, question)
    longest, fits = memory.longest_context(setup), _fits(setup)

    quantize = None
    if question.w8a8 and not is_quantized:
        original, checkpoint = checkpoint, f"{checkpoint}-w8a8"
        quantize = shlex.join(["longcat-ascend", "quantize", original, checkpoint])
    return {
        "fits": fits,
        "max_context": longest,
        "command": _command(checkpoint, setup, question) if fits else None,
        "quantize_command": quantize,
        "tensor_parallel": setup.cards,
        "data_parallel": setup.replicas,
        "unused_devices": question.devices - setup.cards * setup.replicas,
        "weights": "w8a8" if setup.quantized else "bfloat16",
        "ngram_tables": "host" if setup.host_tables else "device",
        "device_total": setup.device_bytes,
        "device_memory": _device_memory(setup),
        "host_memory": memory.host_memory(setup),
        "cache_bytes_per_token": memory.cache_per_token(setup),
        "cache_tokens": memory.cache_tokens(setup),
        "concurrency": _concurrency(setup) if fits else {},
        "alternatives": {} if fits and question.context else _alternatives(config, question, longest),
    }


def _check(config: LongcatConfig, question: Question) -> None:
    limits = {
        "--devices": (question.devices, 1024),
        "--data-parallel": (question.data_parallel, min(question.devices, _node(question))),
        "--context": (question.context, config.max_position_embeddings),
        "--max-num-seqs": (question.most_requests, Setup.most_tokens // (1 + config.mtp_steps)),
        "--memory": (question.device_gib, 1024),
    }
    for option, (value, most) in limits.items():
        if value is not None and not 0 < value <= most:
            raise UserError(f"{option} is {value}. Give a number above 0 and up to {most}.")


def _node(question: Question) -> int:
    return _DEVICES_IN_A_NODE[CHIPS[question.chip].family]


def _checkpoint_name(source: str) -> str:
    path = Path(source).expanduser()
    if path.is_file():
        return str(path.absolute().parent) if path.name == CONFIG_FILE else "CHECKPOINT"
    return str(path.absolute()) if path.exists() else source


def _setup(config: LongcatConfig, question: Question) -> Setup:
    usual_bytes = _SEEN_BY_TORCH[CHIPS[question.chip].memory_bytes]
    setup = Setup(
        config,
        device_bytes=math.ceil(question.device_gib * GIB) if question.device_gib else usual_bytes,
        cards=_most_cards(config, min(question.devices, _node(question)), question.data_parallel),
        replicas=question.data_parallel,
        quantized=question.w8a8,
        draft_steps=config.mtp_steps if question.mtp else 0,
        int8_latent_cache=question.int8_latent_cache,
        int8_index_cache=question.int8_index_cache,
        context=question.context,
        most_requests=question.most_requests,
    )
    # On a small device, vLLM's default would leave too little for the buffers that it does not count.
    spare = math.floor(100 * (1 - memory.request_state(setup) / setup.device_bytes)) - 2
    setup = replace(setup, utilization=max(min(setup.utilization, spare / 100), 0))
    if question.tables != "auto":
        return replace(setup, host_tables=question.tables == "host")
    if memory.needs_host_tables(setup):
        return replace(setup, host_tables=True)
    # Left alone, the engine keeps the tables on the devices. Asked for the full context, it moves them.
    full = replace(setup, context=config.max_position_embeddings, host_tables=True)
    return full if not question.context and memory.needs_host_tables(full) and _fits(full) else setup


def _most_cards(config: LongcatConfig, devices: int, replicas: int) -> int:
    for cards in range(devices // replicas, 1, -1):
        try:
            check_sizes(config, cards, replicas)
        except UserError:
            continue
        return cards
    check_sizes(config, 1, replicas)
    return 1


def _fits(setup: Setup) -> bool:
    return memory.longest_context(setup) >= (setup.context or 1)


def _device_memory(setup: Setup) -> dict[str, int]:
    """Adds up to the device's memory if the model fits, and to more if not."""
    state = memory.request_state(setup)
    return memory.weights(setup) | {
        "activations": memory.activations(setup),
        "runtime allowance": memory.runtime(setup),
        "cache": max(memory.room_for_cache(setup), 0),
        "vLLM's request state": state,
        "left for graphs and workspace": max(
            setup.device_bytes - int(setup.device_bytes * setup.utilization) - state, 0
        ),
    }


def _concurrency(setup: Setup) -> dict[int, int]:
    """How many requests of each length run at once."""
    longest, pages = setup.context or memory.longest_context(setup), memory.cache_tokens(setup) // PAGE
    lengths = [*(length for length in _TYPICAL_CONTEXTS if length < longest), longest]
    return {length: min(pages // math.ceil(length / PAGE), setup.most_requests) * setup.replicas for length in lengths}


def _command(checkpoint: str, setup: Setup, question: Question) -> str:
    drafts = json.dumps({"method": "mtp", "num_speculative_tokens": setup.draft_steps})
    options = {
        "--tensor-parallel-size": setup.cards,
        "--data-parallel-size": setup.replicas > 1 and setup.replicas,
        "--max-model-len": setup.context,
        "--max-num-seqs": setup.most_requests != Setup.most_requests and setup.most_requests,
        "--gpu-memory-utilization": setup.utilization != Setup.utilization and setup.utilization,
        "--speculative-config": setup.draft_steps and drafts,
        "--kv-cache-dtype": setup.int8_latent_cache and "int8",
        "--attention-config.indexer_kv_dtype": setup.int8_index_cache and "int8",
    }
    words = [str(word) for option, value in options.items() if value for word in (option, value)]
    placement = [] if question.tables == "auto" else [f"LONGCAT_ASCEND_NGRAM_TABLES={question.tables}"]
    return shlex.join([*placement, "vllm", "serve", checkpoint, *words, *SERVE_FLAGS])


def _alternatives(config: LongcatConfig, question: Question, longest: int) -> dict[str, int]:
    """Changes that fit, with their longer contexts. One is left out if a part of it, or fewer devices, does as well."""
    counts = [count for count in (2, 4, 8, 16) if question.devices < count <= _node(question)]
    found: dict[tuple[int, tuple[str, ...]], int] = {(question.devices, ()): longest}
    for devices in (question.devices, *counts):
        for size in range(len(_SAVINGS) + 1):
            for savings in itertools.combinations(_SAVINGS, size):
                changes = {key: value for saving in savings for key, value in _SAVINGS[saving].items()}
                setup = _setup(config, replace(question, devices=devices, **changes))
                parts = (context for (_, fewer), context in found.items() if set(fewer) <= set(savings))
                if _fits(setup) and memory.longest_context(setup) > max(parts):
                    found[devices, savings] = memory.longest_context(setup)
    del found[question.devices, ()]
    return {
        " ".join([f"--devices {devices}"] * (devices != question.devices) + list(savings)): context
        for (devices, savings), context in found.items()
    }
