"""What `bench` prints without --json: the answer in a few lines, and tables on request."""

import shlex
from collections.abc import Iterable, Sequence
from typing import Any

Result = dict[str, Any]
_SUMS = ("launches", "modelled ms", "MB", "GFLOP")
_COUNTS = {
    "ops_per_step": "launches in the step",
    "ops_per_layer": "launches in a layer",
    "collectives_per_layer": "collectives in a layer",
    "ngram_ops": "launches for the n-gram embedding",
    "host_syncs_per_step": "host syncs, besides vLLM's output wait",
    "our_ops_outside_graph": "the model's launches outside the graph",
    "dispatches_per_step": "the host's calls, vLLM's too",
}


def answer(result: Result) -> str:
    lines = _prefill(result) if result["prefill"] else _decode(result)
    lines += [
        f"The device needs {result['device_ms']:,.1f} ms and the host {result['host_ms']:,.1f} ms, side by side.",
        *_recipe(result),
        f"Engine: {result['devices']} x {result['chip']}, {result['weights']}, {shlex.join(result['engine'])}. "
        f"It holds {result['requests_that_fit']:,} requests of {result['context']:,} tokens.",
        "All times are modelled; nothing ran on an NPU. --details shows where they go.",
    ]
    if "blocks" in result:
        blocks = ((whose, *row.values()) for whose, rows in result["blocks"].items() for row in rows)
        lines.append(table("One block, without collectives", ("whose", "block", *_SUMS), blocks))
    return "\n".join(lines)


def _decode(result: Result) -> list[str]:
    first = (
        f"{result['tokens_per_second']:,.0f} tokens a second at batch {result['batch']}: "
        f"{result['modelled_ms_per_step']:.2f} ms a step, {result['modelled_ms_per_token']:.2f} ms a token."
    )
    drafts = (
        f"That takes MTP to give {result['tokens_per_step']} tokens a step. "
        f"At {result['cautious_tokens_per_step']:.1f}, the speed is {result['cautious_tokens_per_second']:,.0f}."
    )
    return [first, drafts] if result["tokens_per_step"] > 1 else [first]


def _prefill(result: Result) -> list[str]:
    lines = [
        f"First token after {result['ttft_ms']:,.1f} ms: {result['batch']} x {result['prefill']:,} tokens "
        f"in {result['steps']} step{'s' * (result['steps'] > 1)}, at {result['tokens_per_second']:,.0f} a second."
    ]
    if returning := result.get("returning_ttft_ms"):
        lines.append(f"If the conversation returns from the host cache, it takes {returning:,.1f} ms.")
    lines.append(
        f"Meanwhile, the engine's other requests wait up to {result['longest_step_ms']:,.0f} ms a step. A separate "
        f"prefiller spares them that, and adds {result['handover_ms']:,.0f} ms to this first token."
    )
    return lines


def _recipe(result: Result) -> list[str]:
    if (best := result["recipe_best_ms_per_step"]) is None:
        return []
    ours = result["ttft_ms" if result["prefill"] else "modelled_ms_per_token"]
    plain, measured = result["recipe_ms_per_step"], result["recipe_measured_ms"]
    overlap = f", or {best:,.2f} with its best layout and overlap" if best < plain else ""
    return [
        f"Huawei's recipe for the dense model, which has no MTP, takes {plain:,.2f} ms by the same rules{overlap}. "
        f"Against that, we are {best / ours:.2f} times as fast.",
        f"Huawei measured {measured:,.2f} ms. Against that, we are {measured / ours:.2f} times as fast."
        if measured
        else "Huawei has published no time for this workload.",
    ]


def details(result: Result) -> str:
    errors = ((*list(point.values())[:-1], f"{point['error']:+.0%}") for point in result["published"])
    tables = (
        table("By part, each op alone on the device", ("part", *_SUMS), map(dict.values, result["parts"])),
        table("By op", ("part: op", *_SUMS), map(dict.values, result["ops"])),
        table("Counted in the last step", ("", "count"), ((words, result[key]) for key, words in _COUNTS.items())),
        table("The model's error on Huawei's recipe, in ms", ("run", "chip", "measured", "modelled", "error"), errors),
    )
    return "\n".join(tables)


def targets(result: Result) -> str:
    columns = {
        "what": "workload",
        "unit": "unit",
        "result": "modelled",
        "target": "target",
        "verdict": "verdict",
        "cautious": "at 2.0 tokens a step",
        "recipe_best_ms_per_step": "recipe, modelled",
        "recipe_measured_ms": "recipe, measured",
    }
    rows = ([(target | target["recipe"]).get(key) for key in columns] for target in result["targets"])
    lines = [table("8 A3 devices in bfloat16, with MTP at 3.11 tokens a step", list(columns.values()), rows), ""]
    for target in result["targets"]:
        if target["verdict"] == "missed" and target["device_ms"]:
            costs = ", ".join(f"{kind} {_cell(ms)}" for kind, ms in target["device_ms"].items())
            lines.append(f"{target['what']}, in ms with no overlap: {costs}.")
    return "\n".join(lines)


def sweep(result: Result) -> str:
    header = ("layout", "context", "requests", "tokens a second", "one request, ms a token", "first token, ms")
    return table("8 A3 devices in bfloat16 with MTP, modelled", header, map(dict.values, result["sweep"]))


def host(result: Result) -> str:
    title = "CPU time of vLLM's Python and ours in a decode step, without the emulator's share"
    return table(title, ("drafts", "batch", "ms measured now", "ms in the model"), map(dict.values, result["host"]))


def reference(result: Result) -> str:
    header = ("checkpoint", "tokens", "threads", "streamed", "ms a token", "CPU ms a token", "peak GiB")
    rows = ((name, *row.values()) for name, row in result.items())
    return table("The CPU reference in float32, measured", header, rows)


def table(title: str, header: Sequence[str], rows: Iterable[Iterable[Any]]) -> str:
    """It is Markdown too, so the manual holds what the command prints."""
    cells = [list(header), *([_cell(value) for value in row] for row in rows)]
    widths = [max(3, *map(len, column)) for column in zip(*cells, strict=True)]
    cells.insert(1, ["-" * width for width in widths])
    lines = (" | ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)) for row in cells)
    return f"\n{title}:\n\n" + "\n".join(f"| {line} |" for line in lines)


def _cell(value: Any) -> str:
    if value is None:
        return ""
    if isinstance(value, float):
        return f"{value:,.{3 if abs(value) < 1 else 2 if abs(value) < 100 else 0}f}"
    return f"{value:,}" if type(value) is int else str(value)
