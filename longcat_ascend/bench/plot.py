"""The sweep as a small SVG: two panels, with a line for each layout. All axes are logarithmic."""

import math
from typing import Any

_PANELS = {
    "tokens_per_second": "Tokens a second, with the engine full (higher is better)",
    "ttft_ms": "Milliseconds to the first token (lower is better)",
}
_COLOURS = ("#0072b2", "#d55e00", "#009e73")
_WIDTH, _HEIGHT, _LEFT, _RIGHT, _TOP, _BOTTOM = 400, 320, 64, 376, 36, 252  # of a panel


def plot(rows: list[dict[str, Any]]) -> str:
    colours = dict(zip(dict.fromkeys(row["layout"] for row in rows), _COLOURS, strict=False))
    width = _WIDTH * len(_PANELS)
    shapes = [f'<rect width="{width}" height="{_HEIGHT}" fill="white"/>']
    for place, key in enumerate(_PANELS):
        shapes += [f'<g transform="translate({place * _WIDTH})">', *_panel(rows, key, colours), "</g>"]
    shapes += [_text(_LEFT + 130 * n, _HEIGHT - 10, name, colour=colours[name]) for n, name in enumerate(colours)]
    shapes.append(_text(width - 24, _HEIGHT - 10, "Modelled: 8 A3 devices, bfloat16, MTP", "end"))
    frame = f'viewBox="0 0 {width} {_HEIGHT}" width="{width}" font-family="sans-serif" font-size="12"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', *shapes, "</svg>\n"])


def _panel(rows: list[dict[str, Any]], key: str, colours: dict[str, str]) -> list[str]:
    powers, contexts = [math.log10(row[key]) for row in rows], sorted({row["context"] for row in rows})
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x(context: int) -> int:
        return round(_LEFT + (_RIGHT - _LEFT) * math.log(context / contexts[0], contexts[-1] / contexts[0]))

    def y(value: float) -> int:
        return round(_BOTTOM - (_BOTTOM - _TOP) * (math.log10(value) - low) / (high - low))

    shapes = [_text(_LEFT, 20, _PANELS[key]), _text(_WIDTH // 2, _BOTTOM + 36, "tokens in a conversation", "middle")]
    shapes += [_text(x(context), _BOTTOM + 18, f"{context // 1024}K", "middle") for context in contexts]
    for value in (10**power for power in range(low, high + 1)):
        shapes.append(f'<path d="M{_LEFT} {y(value)}H{_RIGHT}" stroke="#dddddd"/>')
        shapes.append(_text(_LEFT - 8, y(value) + 4, f"{value:,}", "end"))
    for layout, colour in colours.items():
        points = " ".join(f"{x(row['context'])},{y(row[key])}" for row in rows if row["layout"] == layout)
        shapes.append(f'<polyline points="{points}" fill="none" stroke="{colour}" stroke-width="2"/>')
    return shapes


def _text(x: int, y: int, words: str, anchor: str = "start", colour: str = "black") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}" fill="{colour}">{words}</text>'
