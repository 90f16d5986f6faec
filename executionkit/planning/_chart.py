"""An evaluation in a notebook: accuracy against cost, and the table.

The table holds every figure, since a notebook strips SVG from output that it does not trust.
"""

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .._amounts import format_usd
from .._util.notebook import escaped

_WIDTH, _HEIGHT = 560, 280
_LEFT, _RIGHT, _TOP, _BOTTOM = 48, 524, 16, 236  # The edges of the plot.
_LABEL_HEIGHT, _LETTER_WIDTH, _MOST_LETTERS = 13, 7, 28
_COLOUR = "#4f7cf0"


class Point(NamedTuple):
    name: str
    cost: float
    accuracy: float
    low: float
    high: float


def table(rows: Sequence[Sequence[str]], notes: Sequence[str]) -> str:
    """The first row is the heading."""
    lines = []
    for number, row in enumerate(rows):
        tag, sides = "td" if number else "th", ["left"] + ["right"] * (len(row) - 1)
        cells = (
            f'<{tag} style="padding:.15em .6em;text-align:{side}">{escaped(cell, 80)}</{tag}>'
            for side, cell in zip(sides, row, strict=True)
        )
        lines.append(f"<tr>{''.join(cells)}</tr>")
    text = "\n".join(escaped(each, 300) for each in notes)
    style = "margin:0;font-size:12px;white-space:pre-wrap;color:inherit;background:none"
    return (
        f'<table style="font-size:13px">{"".join(lines)}</table><pre style="{style}">{text}</pre>'
    )


def chart(points: Sequence[Point], is_priced: bool) -> str:
    """Each candidate is a dot, with a line for its interval. Cost starts from 0."""
    most_cost = max(each.cost for each in points) or 1
    least = min(0.9, math.floor(min(each.low for each in points) * 10) / 10)

    def x(cost: float) -> float:
        return _LEFT + (_RIGHT - _LEFT) * cost / most_cost

    def y(accuracy: float) -> float:
        return _BOTTOM - (_BOTTOM - _TOP) * (accuracy - least) / (1 - least)

    parts = []
    for tenths in range(round(least * 10), 11):
        parts.append(_line(_LEFT, y(tenths / 10), _RIGHT, y(tenths / 10), "#8884"))
        parts.append(_text(_LEFT - 8, y(tenths / 10) + 4, "end", f"{tenths * 10}%"))
    for cost in (most_cost * quarter / 4 for quarter in range(5)):
        label = format_usd(cost) if is_priced else f"{cost:,.0f}"
        parts.append(_text(x(cost), _BOTTOM + 18, "middle", label))
    title = f"Accuracy against {'cost' if is_priced else 'tokens'} an item"
    parts.append(_text((_LEFT + _RIGHT) / 2, _HEIGHT - 6, "middle", title))
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" '
        f'aria-label="{title}" style="display:block;width:100%;max-width:{_WIDTH}px" '
        f'font-size="11" fill="currentColor">{"".join([*parts, *_marks(points, x, y)])}</svg>'
    )


def _marks(
    points: Sequence[Point], x: Callable[[float], float], y: Callable[[float], float]
) -> list[str]:
    parts: list[str] = []
    labels: list[tuple[float, float, float]] = []  # The left, right and baseline of each.
    for each in sorted(points, key=lambda point: -point.accuracy):
        at, top = x(each.cost), y(each.accuracy)
        parts.append(_line(at, y(each.low), at, y(each.high), _COLOUR))
        parts.append(f'<circle cx="{at:.1f}" cy="{top:.1f}" r="4" fill="{_COLOUR}"/>')
        name = each.name if len(each.name) <= _MOST_LETTERS else f"{each.name[:_MOST_LETTERS]}…"
        width, is_right = len(name) * _LETTER_WIDTH, at > (_LEFT + _RIGHT) / 2
        left, baseline = at - 8 - width if is_right else at + 8, top + 4
        for start, end, other in sorted(labels, key=lambda label: label[2]):
            if left < end and start < left + width and abs(baseline - other) < _LABEL_HEIGHT:
                baseline = other + _LABEL_HEIGHT
        labels.append((left, left + width, baseline))
        parts.append(
            _text(at - 8, baseline, "end", name)
            if is_right
            else _text(left, baseline, "start", name)
        )
    return parts


def _line(x1: float, y1: float, x2: float, y2: float, colour: str) -> str:
    return f'<line x1="{x1:.1f}" y1="{y1:.1f}" x2="{x2:.1f}" y2="{y2:.1f}" stroke="{colour}"/>'


def _text(x: float, y: float, anchor: str, text: str) -> str:
    return f'<text x="{x:.1f}" y="{y:.1f}" text-anchor="{anchor}">{escaped(text, 80)}</text>'
