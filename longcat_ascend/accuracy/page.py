"""The report as one HTML page that needs no other file and runs no script."""

import math
from dataclasses import dataclass
from itertools import accumulate, groupby
from pathlib import Path

import jinja2

from longcat_ascend.accuracy.findings import BLOCKS, END_TO_END, LEVELS, Finding
from longcat_ascend.accuracy.report import Report
from longcat_ascend.comparison.measure import WORST_FACTOR

WIDTH, HEIGHT = 900, 200
_MOST_POINTS = 600


@dataclass(frozen=True)
class ChartPoint:
    error: float
    noise: float
    label: str
    stands_out: bool


@dataclass(frozen=True)
class Chart:
    """Errors as dots over the noise as an area, on a logarithmic scale. Infinity sits on the top edge."""

    title: str
    caption: str
    points: list[ChartPoint]
    marks: list[tuple[float, str]]  # where a section starts, from 0 to 1, and its name

    @property
    def decades(self) -> range:
        largest = max(value for p in self.points for value in (p.error, p.noise) if math.isfinite(value))
        return range(math.floor(math.log10(min(p.noise for p in self.points) / 3)), math.ceil(math.log10(largest)) + 1)

    def heights(self, values: list[float]) -> list[float]:
        decades = self.decades
        shares = ((math.log10(max(value, 1e-30)) - decades[0]) / (len(decades) - 1) for value in values)
        return [round(HEIGHT * (1 - min(max(share, 0), 1)), 1) for share in shares]


def render(report: Report) -> str:
    charts = []
    if findings := report.at(BLOCKS):
        shown = next((f for f in findings if not f.passed), None) or max(findings, key=lambda f: f.excess)
        charts += [_by_layer(findings), _by_position(report, shown)]
    charts += [_by_position(report, finding) for finding in report.at(END_TO_END) if finding.by_token]
    environment = jinja2.Environment(autoescape=True, trim_blocks=True, lstrip_blocks=True)
    template = environment.from_string(Path(__file__).with_name("page.html").read_text("utf-8"))
    return template.render(report=report, charts=charts, levels=LEVELS, width=WIDTH, height=HEIGHT)


def _by_layer(findings: list[Finding]) -> Chart:
    def section(finding: Finding) -> str:
        first, _, rest = finding.block.partition(".")
        return {"layers": f"layer {rest.partition('.')[0]}", "mtp": "MTP"}.get(first, "")

    sections = [(name, len(list(members))) for name, members in groupby(findings, section)]
    starts = accumulate((count for _, count in sections), initial=0)
    marks = [(start / len(findings), name) for start, (name, _) in zip(starts, sections, strict=False) if name]
    points = [ChartPoint(f.error, f.noise, f"{f.block}, {f.aspect}", not f.passed) for f in findings]
    return Chart("Error by layer", "One dot for each result of each block, in the order of computation.", points, marks)


def _by_position(report: Report, finding: Finding) -> Chart:
    assert finding.by_token
    errors, noise = finding.by_token
    named = zip(report.prompts, finding.lengths, strict=True)
    labels = [f"{prompt.name}, position {t}" for prompt, length in named for t in range(length)]
    starts = list(accumulate(finding.lengths, initial=0))[:-1]
    marks = [(start / len(errors), str(number)) for number, start in enumerate(starts, 1)]
    marks.append((report.topk / len(errors), "top-K"))
    run, limit = math.ceil(len(errors) / _MOST_POINTS), WORST_FACTOR * float(noise.median())
    points = []
    for start in range(0, len(errors), run):
        worst = start + int(errors[start : start + run].argmax())
        error, floor = float(errors[worst]), float(noise[start : start + run].max())
        points.append(ChartPoint(error, floor, labels[worst], not finding.passed and error > max(limit, floor)))
    caption = "The prompts end to end, numbered as below." + (
        f" A dot is the worst of {run} tokens." if run > 1 else ""
    )
    return Chart(f"Error by position: {finding.block}, {finding.aspect}", caption, points, marks)
