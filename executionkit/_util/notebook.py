"""How a `PatternResult` looks in a notebook.

Styles are inline and the charts are plain boxes, since notebooks strip style sheets and SVG from
output that they do not trust. Colours come from the page's text, so that any theme works.
"""

import html
import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeGuard

MAX_CHARS = 10_000
MAX_LINES = 10
MAX_COLUMNS = 24

_CARD = (
    "max-width:46em;padding:.8em 1em;border:1px solid #8884;border-radius:8px;text-align:left;"
    "font:14px/1.45 system-ui,sans-serif"
)
_VALUE = (
    "margin:0;padding:0;max-height:22em;overflow:auto;white-space:pre-wrap;overflow-wrap:anywhere;"
    "word-break:normal;font:inherit;font-size:15px;color:inherit;background:none"
)
_TABLE = "white-space:pre;font:13px/1.45 ui-monospace,monospace"
_SMALL = "font-size:12px;opacity:.75"
_BEST, _OTHER = "#4f7cf0", "#8887"


def render(value: object, score: float | None, cost: str, metadata: Mapping[str, Any]) -> str:
    """A card with the value, a chart if the metadata has one, and the cost."""
    # Without the classes, MathJax would read the text between two dollar signs as a formula.
    return (
        f'<div class="tex2jax_ignore mathjax_ignore" style="{_CARD}">'
        + _value(value)
        + _summary(metadata.get("summary"))
        + _votes(metadata.get("votes"))
        + _scores("Score history", metadata.get("score_history"))
        + _scores("Scores", metadata.get("scores"))
        + _box(f"margin-top:.8em;{_SMALL}", escaped(_facts(score, cost, metadata), 400))
        + "</div>"
    )


def as_plain_text(
    result: object, value: object, score: float | None, cost: str, metadata: Mapping[str, Any]
) -> str:
    """The result's repr if that is short, and otherwise the words of its card."""
    if len(whole := repr(result)) <= MAX_CHARS:
        return whole
    text = f"{_clip(_describe(value), MAX_CHARS)}\n{_clip(_facts(score, cost, metadata), 400)}"
    return _savable(text)


def describe_outcome(outcome: Any, most: int) -> str:
    error = outcome.error
    said = f"{type(error).__name__}: {error}" if error else str(outcome.result)
    return _savable(f"{outcome.index}: {_clip(' '.join(said.split()), most)}")


def _facts(score: float | None, cost: str, metadata: Mapping[str, Any]) -> str:
    facts = [f"score {score:.2f}"] if _is_number(score) else []
    facts.append(cost)
    if "termination_reason" in metadata:
        facts.append(f"ended: {metadata['termination_reason']}".replace("_", " "))
    return " · ".join(facts)


def _value(value: Any) -> str:
    """Only the library's own values draw themselves. A user's `_repr_html_` may not escape text."""
    if hasattr(type(value), "_notebook_body"):
        return str(value._notebook_body())
    style = f"{_VALUE};{_TABLE}" if hasattr(type(value), "columns") else _VALUE
    return f'<pre style="{style}">{escaped(_describe(value), MAX_CHARS)}</pre>'


def _summary(summary: Any) -> str:
    is_ours = hasattr(type(summary), "_notebook_body")
    return _heading("The rows") + summary._notebook_body() if is_ours else ""


def stacked_bar(counts: Mapping[str, int]) -> str:
    """One bar in two parts, with their names below it."""
    parts = (
        _box(f"flex:{n};background:{c}")
        for n, c in zip(counts.values(), (_BEST, _OTHER), strict=True)
    )
    names = (_box(_SMALL, f"{name}: {count:,}") for name, count in counts.items())
    bar = _box("display:flex;height:14px;border-radius:3px;overflow:hidden", "".join(parts))
    return bar + _box(
        "display:flex;justify-content:space-between;margin-bottom:.4em", "".join(names)
    )


def _describe(value: object) -> str:
    """The value's text. Of a batch or a long list of rows, the first few get a line each."""
    if isinstance(value, tuple) and value and all(map(_is_outcome, value[:MAX_LINES])):
        lines = [describe_outcome(each, 200) for each in value[:MAX_LINES]]
    elif isinstance(value, list) and len(value) > MAX_LINES and isinstance(value[0], dict):
        lines = [_clip(str(row), 400) for row in value[:MAX_LINES]]
    else:
        return str(value)
    if len(value) > MAX_LINES:
        lines.append(f"… and {len(value) - MAX_LINES:,} more")
    return "\n".join(lines)


def _votes(votes: object) -> str:
    if not (isinstance(votes, Mapping) and votes and all(map(_is_number, votes.values()))):
        return ""
    ranked = sorted(votes.items(), key=lambda vote: -vote[1])
    most, rows = ranked[0][1] or 1, []
    for place, (answer, count) in enumerate(ranked[:MAX_LINES]):
        label = "width:12em;flex:none;overflow:hidden;text-overflow:ellipsis;white-space:nowrap"
        colour = _OTHER if place else _BEST
        bar = f"width:{count / most * 55:.1f}%;height:12px;border-radius:3px;background:{colour}"
        cells = _box(label, escaped(answer, 80)) + _box(bar) + _box(_SMALL, f"{count:g}")
        rows.append(_box("display:flex;align-items:center;gap:.6em", cells))
    if len(ranked) > MAX_LINES:
        rows.append(_box(_SMALL, f"… and {len(ranked) - MAX_LINES:,} more"))
    return _heading("Votes") + "".join(rows)


def _scores(title: str, scores: object) -> str:
    """Columns on a scale of 0 to 1. `None` is a sample that was not scored."""
    if not isinstance(scores, Sequence) or not any(map(_is_number, scores)):
        return ""
    if len(scores) > MAX_COLUMNS:
        title += f", the last {MAX_COLUMNS} of {len(scores):,}"
    best = scores.index(max(filter(_is_number, scores)))
    columns = []
    for index, score in list(enumerate(scores))[-MAX_COLUMNS:]:
        label, height = (f"{score:.2f}", min(score, 1) * 64) if _is_number(score) else ("-", 0)
        colour = _BEST if index == best else _OTHER
        bar = f"height:{height + 1:.0f}px;border-radius:3px 3px 0 0;background:{colour}"
        cells = _box("font-size:11px;opacity:.75", label) + _box(bar)
        columns.append(_box("flex:0 1 3em;text-align:center", cells))
    return _heading(title) + _box("display:flex;align-items:flex-end;gap:4px", "".join(columns))


def _is_outcome(value: object) -> bool:
    return all(hasattr(value, name) for name in ("to_record", "index", "result", "error"))


def _is_number(value: object) -> TypeGuard[float]:
    return isinstance(value, int | float) and 0 <= value < math.inf


def _heading(title: str) -> str:
    return _box(f"margin:.8em 0 .2em;font-weight:600;{_SMALL}", title)


def _box(style: str, inside: str = "") -> str:
    return f'<div style="{style}">{inside}</div>'


def _clip(text: str, most: int) -> str:
    return text if len(text) <= most else f"{text[:most]}… ({len(text) - most:,} more characters)"


def _savable(text: str) -> str:
    """Half of a surrogate pair, which JSON can carry, would stop the notebook from being saved."""
    return text.encode(errors="backslashreplace").decode()


def escaped(value: object, most: int) -> str:
    return html.escape(_savable(_clip(str(value), most)))
