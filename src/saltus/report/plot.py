"""Draws line charts as SVG."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from html import escape

# Okabe and Ito's palette, which colour-blind readers can tell apart.
COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#000000")
DASHES = ("none", "6 3", "2 3")
LEFT, TOP, WIDTH, HEIGHT = 60, 40, 600, 300


@dataclass(frozen=True)
class Curve:
    x: list[float]
    y: list[float]
    lowest: list[float] = field(default_factory=list)
    highest: list[float] = field(default_factory=list)
    """The lower and upper edges of a band around the curve."""
    marks: list[str] = field(default_factory=list)
    """A label for each point."""


def plot(
    curves: Mapping[str, Curve], title: str, x_label: str, formats: tuple[str, str], top: float = 0
) -> str:
    """The chart as SVG text. Both axes include 0, and the y axis `top`. `formats` are for their ticks."""
    xs = [0, *(x for curve in curves.values() for x in curve.x)]
    ys = [0, top, *(y for curve in curves.values() for y in curve.y)]
    left, bottom = min(xs), min(ys)
    x_range, y_range = max(xs) - left or 1, max(ys) - bottom or 1

    def to_pixels(x: float, y: float) -> tuple[float, float]:
        return round(LEFT + WIDTH * (x - left) / x_range, 1), round(
            TOP + HEIGHT * (1 - (y - bottom) / y_range), 1
        )

    def points(xs: Sequence[float], ys: Sequence[float]) -> str:
        return " ".join(f"{x},{y}" for x, y in map(to_pixels, xs, ys))

    shapes = [_text(LEFT, 22, title)]
    for share in (0, 0.25, 0.5, 0.75, 1):
        level = bottom + y_range * share
        shapes += [
            f'<polyline points="{points([left, left + x_range], [level, level])}" stroke="#ddd"/>',
            _text(LEFT - 8, TOP + HEIGHT * (1 - share) + 4, format(level, formats[1]), "end"),
            _text(
                LEFT + WIDTH * share, TOP + HEIGHT + 18, format(left + x_range * share, formats[0]), "middle"
            ),
        ]
    y = TOP + HEIGHT + 38
    shapes.append(_text(LEFT + WIDTH / 2, y, x_label, "middle"))
    styles = itertools.cycle(itertools.product(DASHES, COLOURS))
    for (name, curve), (dashes, colour) in zip(curves.items(), styles, strict=False):
        band = points(curve.x + curve.x[::-1], curve.lowest + curve.highest[::-1])
        stroke = f'fill="none" stroke="{colour}" stroke-width="2" stroke-dasharray="{dashes}"'
        y += 20
        shapes += [
            f'<polygon points="{band}" fill="{colour}" opacity="0.15"/>',
            f'<polyline points="{points(curve.x, curve.y)}" {stroke}/>',
            f'<polyline points="{LEFT},{y - 4} {LEFT + 24},{y - 4}" {stroke}/>',
            _text(LEFT + 32, y, name),
        ]
        for (cx, cy), mark in zip(map(to_pixels, curve.x, curve.y), curve.marks, strict=False):
            shapes += [
                f'<circle cx="{cx}" cy="{cy}" r="3" fill="{colour}"/>',
                _text(cx + 6, cy - 4, mark),
            ]
    frame = f'width="{LEFT + WIDTH + 40}" height="{y + 16}" font-family="sans-serif" font-size="13"'
    background = '<rect width="100%" height="100%" fill="white"/>'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {frame}>', background, *shapes, "</svg>\n"])


def _text(x: float, y: float, text: str, anchor: str = "start") -> str:
    return f'<text x="{x}" y="{y}" text-anchor="{anchor}">{escape(text)}</text>'
