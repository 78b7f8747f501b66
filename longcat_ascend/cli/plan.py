"""`longcat-ascend plan CHECKPOINT_OR_CONFIG --chip CHIP --devices N`"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, locate
from longcat_ascend.checkpoint.weight_format import WeightFormat
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS, GIB
from longcat_ascend.spec.flags import add_engine_flags, check_range, given_settings, tokens
from longcat_ascend.spec.launch import serving_engine
from longcat_ascend.spec.layouts import Load
from longcat_ascend.spec.memory import MemoryBudget
from longcat_ascend.spec.plan import TYPICAL_CONTEXTS, Question, plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="CHECKPOINT_OR_CONFIG", help="a folder, a config.json or a hub name")
    add("--chip", choices=CHIPS, required=True, help="A2 and A3 have 64 GiB for each device")
    add("--devices", type=int, required=True, metavar="N", help="in all; an A2 card is one device, an A3 card two")
    add("--memory", type=float, metavar="GIB", help="what torch sees of each device; default: the chip's usual")
    add("--context", type=tokens, metavar="TOKENS", help="the context that must fit; default: the longest that does")
    default = f"{TYPICAL_CONTEXTS[1]:,} tokens"
    add("--concurrency", type=int, metavar="N", help=f"choose a layout for N requests of --context, or of {default}")
    add("--json", action="store_true", help="print one JSON object, with sizes in bytes")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    answer = plan(_question(arguments))
    if arguments.json:
        print(json.dumps(answer, indent=2))
    else:
        _show(answer)
    return 0 if answer["fits"] else 1


def _question(arguments: argparse.Namespace) -> Question:
    path = locate(arguments.source, patterns=["config.json", "*.index.json", "quant_model_description.json"])
    config, chip = LongcatConfig.read(path), CHIPS[arguments.chip]
    check_range("--memory", arguments.memory, 1024)
    check_range("--context", arguments.context, config.max_position_embeddings)
    check_range("--concurrency", arguments.concurrency, 1_000_000)
    folder = path.parent if path.name == CONFIG_FILE else path
    name = str(folder.absolute()) if Path(arguments.source).expanduser().exists() else arguments.source
    stored, given = WeightFormat.of_folder(folder), given_settings(arguments)
    engine = serving_engine(arguments, config, arguments.devices, stored, max_model_len=arguments.context)
    if (arguments.context or 0) > (engine.max_model_len or 0):
        raise UserError(f"--context is {arguments.context}, above --max-model-len {engine.max_model_len}. Drop one.")
    budget = MemoryBudget(config, engine, math.ceil(arguments.memory * GIB) if arguments.memory else chip.usable_bytes)
    checkpoint = name if folder.is_dir() else "CHECKPOINT"
    context = arguments.context or engine.max_model_len or TYPICAL_CONTEXTS[1]
    load = Load(arguments.concurrency, context) if arguments.concurrency else None
    return Question(checkpoint, stored, budget, given, chip, arguments.devices, load)


def _show(answer: dict[str, Any]) -> None:
    _show_verdict(answer)
    if answer["fits"]:
        _show_commands(answer)
    _show_layouts(answer)
    _show_alternatives(answer)
    _table("Requests at once", {f"of {length:,} tokens": str(n) for length, n in answer["concurrency"].items()})
    total = answer["device_total"] / GIB
    _table(f"GiB on each device, of the {total:.2f} that torch sees", _gib(answer["device_memory"]))
    _table("GiB on each host", _gib(answer["host_memory"]))
    print("\nSizes are counted from the config, and times are modelled. None was measured on an NPU.")


def _show_verdict(answer: dict[str, Any]) -> None:
    verdict = "It fits" if answer["fits"] else "It does not fit"
    if load := answer.get("load"):
        room = f"{answer['concurrency'][load['context']]:,} requests of {load['context']:,} tokens"
        print(f"{verdict}: there is room for {room}, and you need {load['requests']:,}.")
    else:
        print(f"{verdict}. Longest context: {answer['max_context']:,} tokens.")
    parts = {
        f"{answer['replicas']} replicas, each with ": answer["replicas"] > 1,
        f"{answer['weights']} weights, tensor parallel {answer['tensor_parallel']}": True,
        f", data parallel {answer['data_parallel']}": answer["data_parallel"] > 1,
        ", a sharded KV cache": answer["decode_context_parallel"] > 1,
        ", MTP": answer["draft_tokens"],
        f", n-gram tables on the {answer['ngram_tables']}.": True,
        f" The host cache holds {answer['host_cache_tokens']:,} more tokens.": answer["host_cache_tokens"],
        f" Devices left over, for another server: {answer['unused_devices']}.": answer["unused_devices"],
    }
    print("".join(part for part, is_so in parts.items() if is_so))


def _show_commands(answer: dict[str, Any]) -> None:
    commands = answer["commands"]
    if answer["quantize_command"]:
        print("\nFirst convert the weights, once:", answer["quantize_command"], sep="\n  ")
    if variables := answer["node_variables"]:
        export = " ".join(["export", *map("=".join, variables.items())])
        print("\nOn each node, set its own address and the network interface that has it:", export, sep="\n  ")
        title = "Then run one line on each node. LEADER_ADDRESS is the first node's"
    else:
        title = "Start it with" if answer["replicas"] == len(commands) else "Start these on each node"
    print(f"\n{title}:", *commands, sep="\n  ")


def _show_layouts(answer: dict[str, Any]) -> None:
    if not (layouts := answer["layouts"]):
        return
    print(
        "\nThe best layout of each kind:"
        if "load" in answer
        else "\nOther layouts hold far more. Choose with --concurrency:"
    )
    for layout in layouts:
        name = (
            f"{layout['replicas']} replicas of {layout['devices_each']} devices"
            if layout["replicas"] > 1
            else layout["kind"]
        )
        print(
            f"  {name}: holds {layout['holds']:,} of {layout['context']:,} tokens, decodes "
            f"{layout['tokens_per_second']:,} tokens/s, first token in {layout['ttft_ms'] / 1000:.1f} s",
            layout["flags"],
            layout["gives_up"],
            sep="\n      ",
        )
    if "load" in answer:
        best = layouts[0]
        print(
            f"\nWhile a prompt prefills, a step of the first layout takes up to {best['prefill_stall_ms']:,} ms, not "
            f"{best['decode_step_ms']:g}, for every stream of that engine. If that is too slow, prefill on separate "
            f"engines: it takes more devices, and adds {best['handover_ms']:,} ms to a first token."
        )


def _show_alternatives(answer: dict[str, Any]) -> None:
    changes = answer["alternatives"]
    if not changes and not answer["fits"]:
        print("\nNothing fits on these devices. Use larger ones, or lower --context, --concurrency or --max-num-seqs.")
    elif "load" in answer and changes:
        if any(not change.startswith("--devices") for change in changes):
            print("\nOn these devices it fits only if quantised, which changes the answers a little. So ask for that.")
        print("\nWhat would fit:", *changes, sep="\n  ")
    else:
        title = "Longer contexts" if answer["fits"] else "What would fit, and its longest context"
        _table(title, {change: f"{context:,}" for change, context in changes.items()})


def _gib(parts: dict[str, int]) -> dict[str, str]:
    return {part: f"{size / GIB:.2f}" for part, size in (parts | {"total": sum(parts.values())}).items() if size}


def _table(title: str, rows: dict[str, str]) -> None:
    if rows:
        width = max(map(len, rows))
        print(f"\n{title}:", *(f"  {name:<{width}}  {value:>8}" for name, value in rows.items()), sep="\n")
