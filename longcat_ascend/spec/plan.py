"""Will it fit, in which layout, and how is it started? Answered from a config alone. Sizes are bytes."""

import itertools
import math
import shlex
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.weight_format import BFLOAT16, W8A8_FLOAT_ATTENTION, WeightFormat
from longcat_ascend.errors import UserError
from longcat_ascend.spec import layouts
from longcat_ascend.spec.chips import Chip
from longcat_ascend.spec.launch import Node, network_variables, serve_command, spread, timeout_variables
from longcat_ascend.spec.layouts import Layout, Load
from longcat_ascend.spec.memory import MemoryBudget

TYPICAL_CONTEXTS = (8192, 32_768, 131_072)
_FAR_MORE = 2  # times as many requests
_MANY = 1 << 20  # requests: more than any layout holds
_ONE_GROUP = 8  # devices. A larger engine shards its KV cache unasked, if the context needs that.
_HIGHER_UTILIZATIONS = (0.93, 0.94, 0.95)  # safe, since the engine reserves what vLLM does not measure
_MAX_DEVICES = 128  # that an alternative may ask for
_FIRST_PORT, _FIRST_HCCL_PORT = 8000, 60_000
_SAVINGS: dict[str, dict[str, Any]] = {
    "--ngram-tables host": {"ngram_tables": "host"},
    "--quantization w8a8": {"weight_format": W8A8_FLOAT_ATTENTION},
    "--kv-cache-dtype int8 --indexer-kv-dtype int8": {"int8_kv_cache": True, "int8_indexer_cache": True},
}


@dataclass(frozen=True)
class Question:
    checkpoint: str  # as the command will name it
    stored_format: WeightFormat
    asked: MemoryBudget  # the user's settings, in the default layout
    given: dict[str, Any]  # those of them that the user set
    chip: Chip
    devices: int
    load: Load | None = None


def plan(question: Question) -> dict[str, Any]:
    if question.load:
        return _plan_for_load(question, question.load)
    budget = settled(question.asked, question.given)
    answer = _describe(question, budget, _fits(budget))
    is_enough = answer["fits"] and question.asked.engine.max_model_len
    return answer | {
        "alternatives": {} if is_enough else _longer_contexts(question, budget.longest_context()),
        "layouts": _far_roomier(question, budget) if answer["fits"] else [],
    }


def settled(asked: MemoryBudget, given: dict[str, Any] | None = None) -> MemoryBudget:
    """With the tables placed, and whatever brings the wanted context within reach at no cost in speed.

    For that, a large engine also shards its KV cache, and as a last resort gives up the token split.
    """
    given, engine = given or {}, asked.engine
    wanted, is_large = engine.max_model_len or asked.config.max_position_embeddings, engine.ranks > _ONE_GROUP
    shapes = [asked]
    if is_large and "decode_context_parallel_size" not in given:
        shapes.append(asked.changed(decode_context_parallel_size=engine.tensor_parallel_size))
    shares = (engine.gpu_memory_utilization, *(() if "gpu_memory_utilization" in given else _HIGHER_UTILIZATIONS))
    # Left alone, the engine keeps the tables on the devices. Asked for the full context, it moves them.
    budgets = [
        shape.changed(gpu_memory_utilization=share, max_model_len=length).placed()
        for shape, length, share in itertools.product(shapes, (engine.max_model_len, wanted), shares)
    ]
    enough = [b for b in budgets if b.longest_context() >= wanted and (b.may_split_tokens or is_large)]
    return max(enough, key=lambda budget: budget.may_split_tokens, default=shapes[-1].placed())


def _fits(budget: MemoryBudget) -> bool:
    return budget.longest_context() >= (budget.engine.max_model_len or 1)


def _plan_for_load(question: Question, load: Load) -> dict[str, Any]:
    found = layouts.compare(question.asked, question.given, question.devices, question.chip, load)
    fits = bool(found) and found[0].holds >= load.requests
    budget, replicas = (found[0].budget, found[0].replicas) if found else (question.asked.placed(), 1)
    answer = _describe(question, budget, fits, replicas)
    answer["concurrency"] |= {load.context: replicas * budget.requests_at_once(load.context)}
    return answer | {
        "load": vars(load),
        "layouts": [_summary(layout) for layout in found],
        "alternatives": {} if fits else _more_room(question, load),
    }


def _describe(question: Question, budget: MemoryBudget, fits: bool, replicas: int = 1) -> dict[str, Any]:
    engine, checkpoint, quantize = budget.engine, question.checkpoint, None
    if engine.weight_format != question.stored_format:
        # A local folder named for a hub model's owner would hide the hub.
        checkpoint = f"{checkpoint if Path(checkpoint).is_absolute() else Path(checkpoint).name}-w8a8"
        quantize = shlex.join(["longcat-ascend", "quantize", question.checkpoint, checkpoint])
    nodes = math.ceil(engine.ranks / question.chip.devices_in_a_node)
    commands = _commands(question, checkpoint, budget, nodes, replicas) if fits else []
    node_variables = network_variables("NODE_ADDRESS", "NODE_INTERFACE") | timeout_variables()
    longest = engine.max_model_len or budget.longest_context()
    lengths = [*(length for length in TYPICAL_CONTEXTS if length < longest), longest] if fits else []
    return {
        "fits": fits,
        "max_context": budget.longest_context(),
        "command": commands[0] if fits else None,
        "commands": commands,
        "node_variables": node_variables if nodes > 1 else {},
        "flags": _flags(budget),
        "quantize_command": quantize,
        "replicas": replicas,
        "nodes": nodes,
        "tensor_parallel": engine.tensor_parallel_size,
        "data_parallel": engine.data_parallel_size,
        "decode_context_parallel": engine.decode_context_parallel_size,
        "unused_devices": question.devices - replicas * engine.ranks,
        "weights": engine.weight_format.name,
        "draft_tokens": engine.draft_tokens,
        "ngram_tables": engine.ngram_tables,
        "device_total": budget.device_bytes,
        "device_memory": _device_memory(budget),
        "host_memory": budget.host_memory(
            nodes, min(replicas, max(question.chip.devices_in_a_node // engine.ranks, 1))
        ),
        "cache_bytes_per_token": budget.cache_per_token(),
        "cache_tokens": budget.cache_tokens(),
        "host_cache_tokens": budget.host_cache_tokens(),
        "concurrency": {length: replicas * budget.requests_at_once(length) for length in lengths},
    }


def _commands(question: Question, checkpoint: str, budget: MemoryBudget, nodes: int, replicas: int) -> list[str]:
    """One for each node of an engine, or else for each replica on a node."""
    engine = budget.engine
    variables = engine.environment() if _overrides_placement(budget) or "ngram_tables" in question.given else {}

    def line(words: list[str], **more: object) -> str:
        return shlex.join([*(f"{name}={value}" for name, value in (variables | more).items()), *words])

    if nodes > 1 or replicas == 1:
        return [line(serve_command(checkpoint, engine, Node(nodes, rank))) for rank in range(nodes)]
    return [
        line(
            [*serve_command(checkpoint, engine), "--port", str(_FIRST_PORT + place)],
            ASCEND_RT_VISIBLE_DEVICES=",".join(map(str, range(place * engine.ranks, (place + 1) * engine.ranks))),
            HCCL_IF_BASE_PORT=_FIRST_HCCL_PORT + 100 * place,
        )
        for place in range(min(replicas, question.chip.devices_in_a_node // engine.ranks))
    ]


def _flags(budget: MemoryBudget) -> str:
    """As `plan`, `bench` and the rollout files take them."""
    engine = budget.engine
    our_own = {
        "--indexer-kv-dtype int8": engine.int8_indexer_cache,
        "--no-mtp": not engine.draft_tokens,
        f"--ngram-tables {engine.ngram_tables}": _overrides_placement(budget),
    }
    shared = shlex.join(replace(engine, int8_indexer_cache=False).vllm_flags())
    return " ".join([shared, *filter(our_own.get, our_own)])


def _overrides_placement(budget: MemoryBudget) -> bool:
    return budget != budget.changed(ngram_tables="auto").placed()


def _summary(layout: Layout) -> dict[str, Any]:
    speed, context = layout.speed, layout.load.context
    return {
        "kind": layout.kind,
        "replicas": layout.replicas,
        "devices_each": layout.budget.engine.ranks,
        "flags": _flags(layout.budget),
        "context": context,
        "holds": layout.holds,
        "tokens_per_second": round(layout.tokens_per_second),
        "decode_step_ms": round(speed.decode_step_ms(layout.running, context), 1),
        "ttft_ms": round(speed.prefill_ms(context)),
        "prefill_stall_ms": round(speed.stall_ms(context)),
        "handover_ms": round(speed.handover_ms(context)),
        "gives_up": layouts.GIVES_UP[layout.kind],
    }


def _far_roomier(question: Question, budget: MemoryBudget) -> list[dict[str, Any]]:
    context = budget.engine.max_model_len if question.asked.engine.max_model_len else None
    load = Load(_MANY, context or min(TYPICAL_CONTEXTS[-1], budget.longest_context()))
    slots = {"max_num_seqs": budget.engine.max_num_seqs}
    found = layouts.compare(question.asked, slots, question.devices, question.chip, load)
    return [_summary(one) for one in found if one.holds >= _FAR_MORE * budget.requests_at_once(load.context)]


def _device_memory(budget: MemoryBudget) -> dict[str, int]:
    """Adds up to the device's memory if the model fits, and to more if not."""
    state, unplanned = budget.request_state(), budget.device_bytes - budget.planned() + budget.reserve()
    return budget.weights() | {
        "activations": budget.activations(),
        "runtime allowance": budget.runtime(),
        "cache": max(budget.room_for_cache(), 0),
        "vLLM's request state": state,
        "left for graphs and workspace": unplanned - state,
    }


def _longer_contexts(question: Question, longest: int) -> dict[str, int]:
    def context(changed: Question) -> int:
        engine = spread(changed.asked.config, changed.asked.engine, changed.given, changed.devices)
        budget = settled(replace(changed.asked, engine=engine), changed.given)
        return budget.longest_context() if _fits(budget) else 0

    return _alternatives(question, longest, context)


def _more_room(question: Question, load: Load) -> dict[str, int]:
    def holds(changed: Question) -> int:
        found = layouts.compare(changed.asked, changed.given, changed.devices, changed.chip, load)
        return load.requests if found and found[0].holds >= load.requests else 0

    return _alternatives(question, 0, holds)


def _alternatives(question: Question, present: int, gain: Callable[[Question], int]) -> dict[str, int]:
    """Changes that gain more than `present`. One is left out if a part of it, or fewer devices, does as well."""
    engine, node = question.asked.engine, question.chip.devices_in_a_node
    savings = {
        flags: change
        for flags, change in _SAVINGS.items()
        if "weight_format" not in change or engine.weight_format == BFLOAT16
    }
    found: dict[tuple[int, tuple[str, ...]], int] = {(question.devices, ()): present}
    more = [1 << power for power in range(question.devices.bit_length(), _MAX_DEVICES.bit_length())]
    for devices in (question.devices, *more):
        if devices > max(node, question.devices) and any(
            value > present for (_, used), value in found.items() if not used
        ):
            break
        for chosen in (c for size in range(len(savings) + 1) for c in itertools.combinations(savings, size)):
            settings = {name: value for flags in chosen for name, value in savings[flags].items()}
            changed = replace(question, devices=devices, asked=question.asked.changed(**settings))
            with suppress(UserError):  # the model's sizes do not divide by so many
                if (value := gain(changed)) > max(v for (_, fewer), v in found.items() if set(fewer) <= set(chosen)):
                    found[devices, chosen] = value
    del found[question.devices, ()]
    return {
        " ".join([f"--devices {devices}"] * (devices != question.devices) + list(chosen)): value
        for (devices, chosen), value in found.items()
    }
