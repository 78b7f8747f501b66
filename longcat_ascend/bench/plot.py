"""The sweep's decode step against the context, as a small SVG."""

import math
from typing import Any

_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 640, 320, 48, 480, 36, 276
_LINES = {
    "recipe": ("recipe (dense attention)", "#777777"),
    "pessimistic": ("ours, pessimistic", "#d55e00"),
    "serial": ("ours, serial", "#0072b2"),
    "ahead": ("ours, host ahead", "#009e73"),
}


def plot(rows: list[dict[str, Any]]) -> str:
    """Both axes are logarithmic."""
    times = [row[key] for row in rows for key in _LINES]
    low, high = math.floor(math.log2(min(times))), math.ceil(math.log2(max(times)))
    first, last = rows[0]["context"], rows[-1]["context"]

    def x(context: int) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(context / first) / math.log(last / first))

    def y(ms: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log2(ms) - low) / (high - low))

    shapes = [
        f'<rect width="{_WIDTH}" height="{_HEIGHT}" fill="white"/>',
        _text(_LEFT, 20, "Modelled ms a decode step: 8 A3 devices, batch 1"),
        _text((_LEFT + _RIGHT) // 2, _HEIGHT - 8, "context, in tokens", "middle"),
        *(_text(x(row["context"]), _BOTTOM + 18, f"{row['context'] // 1024}K", "middle") for row in rows),
    ]
    for ms in (2**power for power in range(low, high + 1)):
        shapes += [
            f'<path d="M{_LEFT} {y(ms)}H{_RIGHT}" stroke="#dddddd"/>',
            _text(_LEFT - 8, y(ms) + 4, str(ms), "end"),
        ]
    for place, (key, (name, colour)) in enumerate(_LINES.items()):
        points = " ".join(f"{x(row['context'])},{y(row[key])}" for row in rows)
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
        shapes.append(_text(_RIGHT + 12, _TOP + 40 + 20 * place, name, colour=colour))
    frame = f'viewBox="0 0 {_WIDTH} {_HEIGHT}" width="{_WIDTH}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def _text(x: int, y: int, words: str, anchor: str = "start", colour: str = "black") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
