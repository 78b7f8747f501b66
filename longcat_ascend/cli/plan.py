"""`longcat-ascend plan CHECKPOINT_OR_CONFIG --chip CHIP --devices N`"""

import argparse
import json
import math
from pathlib import Path
from typing import Any

from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.weight_format import WeightFormat
from longcat_ascend.spec.chips import CHIPS, GIB
from longcat_ascend.spec.flags import add_engine_flags, check_range
from longcat_ascend.spec.launch import serving_engine
from longcat_ascend.spec.memory import MemoryBudget
from longcat_ascend.spec.plan import plan


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="CHECKPOINT_OR_CONFIG", help="a folder, a config.json or a hub name")
    add("--chip", choices=CHIPS, required=True, help="A2 and A3 have 64 GiB for each device")
    add("--devices", type=int, required=True, metavar="N", help="an A2 card is one device, an A3 card two")
    add("--memory", type=float, metavar="GIB", help="what torch sees of each device; default: the chip's usual")
    add("--context", type=int, metavar="TOKENS", help="the context that must fit; default: the longest that does")
    add("--json", action="store_true", help="print one JSON object, with sizes in bytes")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    config, chip, path = LongcatConfig.read(arguments.source), CHIPS[arguments.chip], Path(arguments.source)
    check_range("--memory", arguments.memory, 1024)
    check_range("--context", arguments.context, config.max_position_embeddings)
    stored = WeightFormat.of_folder(path.parent if path.name == "config.json" else path)
    nodes = max(math.ceil(arguments.devices / chip.devices_in_a_node), 1)
    engine = serving_engine(arguments, config, arguments.devices, stored, nodes, max_model_len=arguments.context)
    budget = MemoryBudget(config, engine, math.ceil(arguments.memory * GIB) if arguments.memory else chip.usable_bytes)
    answer = plan(arguments.source, budget, arguments.devices, chip.devices_in_a_node)
    if arguments.json:
        print(json.dumps(answer, indent=2))
    else:
        _show(answer)
    return 0 if answer["fits"] else 1


def _show(answer: dict[str, Any]) -> None:
    print(f"{'It fits' if answer['fits'] else 'It does not fit'}. Longest context: {answer['max_context']:,} tokens.")
    print(
        f"{answer['weights']} weights, tensor parallel {answer['tensor_parallel']}, "
        f"data parallel {answer['data_parallel']}, n-gram tables on the {answer['ngram_tables']}."
    )
    if answer["unused_devices"]:
        print(f"Devices left over, for another server: {answer['unused_devices']}.")
    _table(
        f"GiB on each device, of the {answer['device_total'] / GIB:.2f} that torch sees", _gib(answer["device_memory"])
    )
    _table("GiB on the host", _gib(answer["host_memory"]))
    _table("Requests at once", {f"of {length:,} tokens": str(n) for length, n in answer["concurrency"].items()})
    alternatives = {change: f"{context:,}" for change, context in answer["alternatives"].items()}
    _table("Longer contexts" if answer["fits"] else "What would fit, and its longest context", alternatives)
    if answer["fits"]:
        print("\nStart it with:", *filter(None, (answer["quantize_command"], answer["command"])), sep="\n  ")
    elif not alternatives:
        print("\nNothing fits in one node of these devices. Use larger ones, or lower --context or --max-num-seqs.")
    print("\nSizes are counted from the config; none was measured on an NPU.")


def _gib(parts: dict[str, int]) -> dict[str, str]:
    return {part: f"{size / GIB:.2f}" for part, size in (parts | {"total": sum(parts.values())}).items() if size}


def _table(title: str, rows: dict[str, str]) -> None:
    if rows:
        width = max(map(len, rows))
        print(f"\n{title}:", *(f"  {name:<{width}}  {value:>8}" for name, value in rows.items()), sep="\n")
