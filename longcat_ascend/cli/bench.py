"""`longcat-ascend bench decode|prefill|host|reference|targets|sweep`"""

import argparse
import json
import math
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

from longcat_ascend.bench import report, targets
from longcat_ascend.bench.plot import plot
from longcat_ascend.bench.sweep import TITLES, sweep
from longcat_ascend.bench.timeline import timeline
from longcat_ascend.bench.tracing import Deployment, Point
from longcat_ascend.checkpoint.config import LongcatConfig
from longcat_ascend.checkpoint.files import CONFIG_FILE, DESCRIPTION_FILE, locate, read_json
from longcat_ascend.errors import UserError
from longcat_ascend.spec.chips import CHIPS, GIB

_COUNTS = {
    "ops_per_step": "launches in the step",
    "ops_per_layer": "launches in a layer",
    "collectives_per_layer": "collectives in a layer",
    "ngram_ops": "launches for the n-gram embedding",
    "host_syncs_per_step": "host syncs, besides vLLM's output wait",
    "our_ops_outside_graph": "the model's launches outside the graph",
    "dispatches_per_step": "host dispatches, vLLM's too",
}
_RULES = (
    "Serial adds host dispatch to the device's time, and is what the targets are judged by. "
    "Ahead lets the host dispatch while the device works."
)


def add_arguments(parser: argparse.ArgumentParser) -> None:
    commands = parser.add_subparsers(required=True, metavar="WHAT")

    def command(name: str, summary: str, measure: Any, show: Any) -> argparse.ArgumentParser:
        subparser = commands.add_parser(name, help=summary, description=summary)
        subparser.add_argument("--json", action="store_true", help="print one JSON object")
        subparser.set_defaults(measure=measure, show=show)
        return subparser

    decode = command("decode", "count and model one decode step, beside the baselines", _step, _show_step)
    _add_step_arguments(decode)
    decode.add_argument("--context", type=int, metavar="TOKENS", help=f"default: {Point.context}")
    decode.set_defaults(tokens=None)
    prefill = command("prefill", "count and model one prefill step, beside the baselines", _step, _show_step)
    _add_step_arguments(prefill)
    prefill.add_argument("--tokens", type=int, default=1024, help="of each request's chunk; default: %(default)s")
    prefill.add_argument("--context", type=int, metavar="TOKENS", help="where the chunk ends; default: --tokens")
    command("host", "measure our own host time in a decode step", lambda _: {"host": targets.host_time()}, _show_host)
    reference = command("reference", "measure the CPU reference", _reference, _show_reference)
    every = command("targets", "say which of the speed targets are met", _targets, _show_targets)
    for subparser in (reference, every):
        subparser.add_argument("--full-size", action="store_true", help="also the full-size reference; takes minutes")
    swept = command("sweep", "model batch sizes, contexts, chips and options; takes minutes", _sweep, _show_sweep)
    swept.add_argument("--plot", type=Path, metavar="FILE", help="write the step against the context, as SVG")


def _add_step_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("source", metavar="CHECKPOINT_OR_CONFIG", help="a folder, a config.json or a hub name; no weight is read")
    add("--chip", choices=CHIPS, default=Deployment.chip, help="default: %(default)s")
    add("--devices", type=int, default=Deployment.devices, metavar="N", help="tensor parallel; default: %(default)s")
    add("--memory", type=float, metavar="GIB", help="of each device; default: the chip's")
    add("--batch", type=int, default=Point.batch, metavar="N", help="requests in the step; default: %(default)s")
    add("--mtp", action="store_true", help="draft three tokens in each step")
    add("--expert-parallel", action="store_true", help="whole experts on each device")
    add("--quantization", choices=["w8a8"], help="a W8A8 folder is recognised without this")
    add("--int8-caches", action="store_true", help="the latent cache and the index cache")
    add("--ngram-tables", choices=["auto", "device", "host"], default="auto", help="where they live")
    add("--no-stock", action="store_true", help="skip the stock baseline, which starts a second engine")
    add("--timeline", type=Path, metavar="FILE", help="write the step as JSON that Perfetto opens")


def run(arguments: argparse.Namespace) -> int:
    for name in ("devices", "memory", "batch", "context", "tokens"):
        value = getattr(arguments, name, None)
        if value is not None and not 0 < value < math.inf:
            raise UserError(f"--{name} is {value:g}. Give a number above 0.")
    for path in filter(None, (getattr(arguments, name, None) for name in ("timeline", "plot"))):
        if path.is_dir() or not path.parent.is_dir():  # now, not after minutes of work
            raise UserError(f"Cannot write {path}. Give a file's path, in a folder that exists.")
    result = arguments.measure(arguments)
    if arguments.json:
        print(json.dumps(result, indent=2))
    else:
        arguments.show(result)
    return 0 if result.get("all_met", True) else 1


def _step(arguments: argparse.Namespace) -> dict[str, Any]:
    path = locate(arguments.source, patterns=[CONFIG_FILE, DESCRIPTION_FILE])
    longest = LongcatConfig.read(path).max_position_embeddings
    deployment = Deployment(
        read_json(path / CONFIG_FILE if path.is_dir() else path),
        arguments.chip,
        arguments.devices,
        memory_bytes=arguments.memory and int(arguments.memory * GIB),
        mtp=arguments.mtp,
        expert_parallel=arguments.expert_parallel,
        w8a8=arguments.quantization == "w8a8" or (path / DESCRIPTION_FILE).exists(),
        int8_caches=arguments.int8_caches,
        tables=arguments.ngram_tables,
    )
    context = arguments.context or arguments.tokens or min(Point.context, longest)
    point = Point(arguments.batch, context, arguments.tokens or 0)
    step, result = report.with_baselines(deployment, point, with_stock=not arguments.no_stock)
    if arguments.timeline:
        arguments.timeline.write_text(json.dumps(timeline(step.ops, CHIPS[arguments.chip])))
    return result


def _reference(arguments: argparse.Namespace) -> dict[str, Any]:
    return targets.reference(arguments.full_size)


def _targets(arguments: argparse.Namespace) -> dict[str, Any]:
    return targets.judge(arguments.full_size)


def _sweep(arguments: argparse.Namespace) -> dict[str, Any]:
    result = sweep()
    if arguments.plot:
        arguments.plot.write_text(plot(result["context"]))
    return result


def _show_host(result: dict[str, Any]) -> None:
    title = "Our host time in a decode step, measured here; it includes the emulator's work for each launch"
    _table(title, ("batch", "context", "median ms"), map(dict.values, result["host"]))


def _show_reference(result: dict[str, Any]) -> None:
    header = ("checkpoint", "tokens", "threads", "streamed", "ms a token", "CPU ms a token", "peak GiB")
    _table("The CPU reference in float32, measured", header, ((name, *row.values()) for name, row in result.items()))


def _show_targets(result: dict[str, Any]) -> None:
    header = ("what", "how", "at most", "result", "host ahead", "verdict")
    _table("Targets: 8 x A3, batch 1, 4K context unless said", header, map(dict.values, result["targets"]))
    _show_times("The steps behind them, modelled, in ms", result["modelled"])
    print(f"\n{_RULES}")


def _show_sweep(result: dict[str, Any]) -> None:
    for name, rows in result.items():
        _table(f"{TITLES[name]}, modelled", [key.replace("_", " ") for key in rows[0]], map(dict.values, rows))
    print(f"\n{_RULES}")


def _show_times(title: str, steps: dict[str, dict[str, float]]) -> None:
    _table(title, ("", "device", "dispatch", "serial", "ahead"), ((name, *t.values()) for name, t in steps.items()))


def _show_step(result: dict[str, Any]) -> None:
    sums = ("launches", "modelled ms", "MB", "GFLOP")
    _table("By op, each alone on the device", ("part: op", *sums), map(dict.values, result["ops"]))
    _table("By part", ("part", *sums), map(dict.values, result["parts"]))
    _show_published(result["published"])
    blocks = [(whose, *row.values()) for whose, rows in result["blocks"].items() for row in rows]
    _table("One block, without collectives", ("whose", "block", *sums), sorted(blocks, key=lambda row: row[1]))
    if result["stock_failure"]:
        print(f"\nThe stock model did not run at these sizes: {result['stock_failure']}")
    counts = ((text, result[key], result["recipe_counts"][key]) for key, text in _COUNTS.items())
    _table("Counted", ("", "ours", "recipe"), counts)
    title = (
        f"Modelled ms a step: {result['devices']} x {result['chip']}, {result['batch']} x {result['context']:,} tokens"
    )
    _show_times(title, result["modelled"])
    print(f"\nModelled: {result['modelled_ms_per_token']:.3f} ms a token, serial. {_RULES} Nothing ran on an NPU.")


def _show_published(points: list[dict[str, Any]]) -> None:
    rows = (
        (
            p["point"],
            p["chip"],
            p["published_ms"],
            *(f"{p[f'{r}_ms']:.2f} ({p[f'{r}_error']:+.0%})" for r in ("serial", "ahead")),
        )
        for p in points
    )
    header = ("point", "chip", "published", "modelled, serial", "modelled, ahead")
    _table("The model's error at the recipe's published points, in ms", header, rows)


def _table(title: str, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> None:
    """It is Markdown too, so the manual holds what the command prints."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    print(f"\n{title}:\n")
    for row in cells:
        print("|", " | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)), "|")


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.{3 if abs(value) < 1 else 2 if abs(value) < 1000 else 0}f}"
    return f"{value:,}" if type(value) is int else str(value)
