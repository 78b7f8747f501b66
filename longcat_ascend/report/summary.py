"""The report as a page of text."""

from collections.abc import Iterator
from typing import Any

from longcat_ascend.bench.text import table

EMULATED = "This ran on the emulator, so its measured times mean nothing, and it recommends no setting."
_GENERATED = "These are the times of a small generated model. Give the CHECKPOINT for real times, and for advice."


def summary(content: dict[str, Any], lines_of_stages: list[str]) -> str:
    failures = (f"The {stage} stage failed: {error.splitlines()[0]}" for stage, error in content["failures"].items())
    return "\n".join([*lines_of_stages, *_tables(content["timing"]), "", *_advice(content), *failures])


def _tables(timing: dict[str, Any]) -> Iterator[str]:
    if steps := timing.get("steps"):
        title = f"Steps on {timing['devices']} x {timing['device']}, in ms (modelled as {timing['modelled_as']})"
        rows = ((row["step"], row["measured_ms"], row["modelled_ms"]) for row in steps)
        yield table(title, ("step", "measured", "modelled"), rows)
    if ops := timing.get("ops"):
        header = ("op", "first argument", "measured", "modelled")
        cells = ((row["op"], row["shapes"][0], row["measured_us"], row["modelled_us"]) for row in ops)
        yield table("Fused ops of one request's decode step, in microseconds", header, cells)
    if settings := timing.get("settings"):
        names = [row["step"] for row in timing["steps"]]
        times = ((row["setting"], *(row.get("ms", {}).get(name, "failed") for name in names)) for row in settings)
        yield table("The same steps with one setting changed, in ms, measured", ("setting", *names), times)


def _advice(content: dict[str, Any]) -> Iterator[str]:
    timing = content["timing"]
    if timing.get("emulated"):
        yield EMULATED
    elif timing and not content["checkpoint"]:
        yield _GENERATED
    elif settings := timing.get("settings"):
        faster = [row for row in settings if row.get("faster_at")]
        for row in faster:
            cost = f", but slower at: {'; '.join(row['slower_at'])}" if row["slower_at"] else ""
            yield f"{row['setting']} is faster here at: {'; '.join(row['faster_at'])}{cost}."
        if not faster:
            yield "No setting that was tried is faster here."
