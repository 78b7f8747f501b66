"""`longcat-ascend bench decode|prefill|targets|sweep|host|reference`"""

import argparse
import json
import math
from collections.abc import Callable
from dataclasses import asdict, replace
from pathlib import Path

from longcat_ascend.bench import answer, published, reference, targets, text
from longcat_ascend.bench.plot import plot
from longcat_ascend.bench.sweep import sweep
from longcat_ascend.bench.text import Result
from longcat_ascend.bench.timeline import timeline
from longcat_ascend.bench.tracing import TracedEngine
from longcat_ascend.bench.workloads import Workload, profile
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE, locate, read_json
from longcat_ascend.checkpoint.weight_format import WeightFormat
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS, GIB
from longcat_ascend.spec.flags import add_engine_flags, check_range, engine_from_flags, given_settings
from longcat_ascend.spec.launch import spread

_MAX_REQUESTS = 512  # on a data-parallel rank


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="WHAT")

    def command(name: str, summary: str, measure: Callable, show: Callable) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
        subparser.set_defaults(measure=measure, show=show, details=False)
        return subparser

    decode = command("decode", "model the tokens a second of an engine", _workload, text.answer)
    decode.add_argument("--context", type=int, metavar="TOKENS", help=f"of each request; default: {Workload.context}")
    decode.set_defaults(tokens=None)
    prefill = command("prefill", "model the time to a prompt's first token", _workload, text.answer)
    prefill.add_argument("--tokens", type=int, default=1024, help="of each prompt; default: %(default)s")
    prefill.add_argument("--context", type=int, metavar="TOKENS", help="these and a cached prefix; default: --tokens")
    for subparser in (decode, prefill):
        _add_workload_arguments(subparser)
    command("targets", "say which of the speed targets are met", lambda _: targets.judge(), text.targets)
    swept = command("sweep", "model each layout against the context; takes minutes", _sweep, text.sweep)
    swept.add_argument("--plot", type=Path, metavar="FILE", help="write it as SVG")
    command("host", "measure the Python time of a decode step", lambda _: {"host": targets.host_time()}, text.host)
    cpu = command("reference", "measure the CPU reference", _reference, text.reference)
    cpu.add_argument("--full-size", action="store_true", help="also at the published sizes; takes minutes")


def _add_workload_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="CHECKPOINT_OR_CONFIG", help="a folder, a config.json or a hub name; no weight is read")
    add("--chip", choices=CHIPS, default=TracedEngine.chip, help="default: %(default)s")
    add("--devices", type=int, default=8, metavar="N", help="in all; default: %(default)s")
    add("--memory", type=float, metavar="GIB", help="of each device; default: the chip's")
    add("--batch", type=int, default=1, metavar="N", help="requests in the whole engine; default: %(default)s")
    add("--details", action="store_true", help="add tables: the time by part and by op, and the model's error")
    add("--stock", action=argparse.BooleanOptionalAction, help="compare our blocks with vllm-ascend's DeepSeek-V3.2")
    add("--timeline", type=Path, metavar="FILE", help="write the last step as JSON that Perfetto opens")
    add_engine_flags(parser)


def run(arguments: argparse.Namespace) -> int:
    for name in ("memory", "batch", "context", "tokens"):
        check_range(f"--{name}", getattr(arguments, name, None))
    for path in filter(None, (getattr(arguments, name, None) for name in ("timeline", "plot"))):
        if path.is_dir() or not path.parent.is_dir():  # now, not after minutes of work
            raise UserError(f"Cannot write {path}. Give a file's path, in a folder that exists.")
    result = arguments.measure(arguments)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        print(arguments.show(result), *[text.details(result)] if arguments.details else [], sep="\n")
    return 0 if result.get("all_met", True) else 1


def _engine(arguments: argparse.Namespace) -> TracedEngine:
    path = locate(arguments.source, patterns=[CONFIG_FILE, DESCRIPTION_FILE])
    config = LongcatConfig.read(path)
    spec = engine_from_flags(arguments, config, arguments.devices, WeightFormat.of_folder(path))
    spec = spread(config, spec, given_settings(arguments), arguments.devices)
    if arguments.max_num_seqs is None:
        requests = min(math.ceil(arguments.batch / spec.data_parallel_size), _MAX_REQUESTS)
        spec = replace(spec, max_num_seqs=max(spec.max_num_seqs, requests))
    raw_config = read_json(path / CONFIG_FILE if path.is_dir() else path)
    return TracedEngine(raw_config, spec, arguments.chip, arguments.memory and int(arguments.memory * GIB))


def _workload(arguments: argparse.Namespace) -> Result:
    engine = _engine(arguments)
    context = arguments.context or arguments.tokens or min(Workload.context, engine.config.max_position_embeddings)
    workload = Workload(arguments.batch, context, arguments.tokens or 0)
    returning = _returning(engine, workload)
    profiles = profile(engine, [workload, returning or workload])
    ours = profiles[workload]
    if arguments.timeline:
        arguments.timeline.write_text(json.dumps(timeline(ours.steps[-1].ops)))
    result = answer.answer(ours)
    if arguments.details or arguments.json:
        result["published"] = published.comparisons()
    if returning:
        result["returning_ttft_ms"] = profiles[returning].ttft_from_host_cache_ms
    return result | ({"blocks": answer.blocks(ours)} if arguments.stock else {})


def _returning(engine: TracedEngine, workload: Workload) -> Workload | None:
    if not (workload.prefill and engine.spec.kv_offloading_size):
        return None
    if workload.context > (held := engine.budget.host_cache_tokens() // engine.spec.data_parallel_size):
        raise UserError(f"The host cache holds {held:,} tokens, not {workload.context:,}. Raise --kv-offloading-size.")
    return workload.returning(engine)


def _sweep(arguments: argparse.Namespace) -> Result:
    rows = sweep()
    if arguments.plot:
        arguments.plot.write_text(plot(rows))
    return {"sweep": rows}


def _reference(arguments: argparse.Namespace) -> Result:
    measured = {"wide": reference.measure_speed()}
    if arguments.full_size:
        measured["full size"] = reference.measure_full_size()
    return {name: asdict(measurement) for name, measurement in measured.items()}
