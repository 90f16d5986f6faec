"""What `evaluate` returns, and how it prints."""

from __future__ import annotations

import math
from collections.abc import Sequence
from decimal import Decimal
from typing import TYPE_CHECKING, Any, NamedTuple

from .._amounts import Charge, format_usd, to_usd
from .._util.frozen import ReadOnlyDict
from .._util.private import with_private
from ..types import TokenUsage

_WRONG_SHOWN = 3


class GradedItem(NamedTuple):
    """How one candidate did on one item. `position` is its index in the prompts."""

    position: int
    prompt: Any
    expected: Any
    value: Any
    answer: Any
    score: float
    error: Exception | None
    cost: TokenUsage

    def describe(self) -> str:
        if self.error:
            found = f"raised {type(self.error).__name__}: {_short(str(self.error), 90)}"
        elif self.answer is None:
            found = f"read no answer in {_short(repr(self.value))}"
        else:
            found = f"got {_short(_shown(self.answer))}"
        return f"item {self.position}: expected {_short(_shown(self.expected))}, {found}"


class CandidateReport(NamedTuple):
    """How one candidate did. `usd` is for an item, and `usage` for all of them."""

    items: int
    accuracy: float
    low: float
    high: float
    usd: Decimal | None
    usage: TokenUsage
    wrong: tuple[GradedItem, ...]

    @classmethod
    def of(cls, graded: Sequence[GradedItem]) -> CandidateReport:
        from ._statistics import wilson_interval

        count, right = len(graded), math.fsum(each.score for each in graded)
        usage = sum((each.cost for each in graded), TokenUsage())
        spend = Charge.of(usage).total()
        usd = None if spend.unpriced else to_usd(spend.units // count)
        wrong = tuple(
            each._replace(prompt=with_private(each.prompt, 1), error=with_private(each.error))
            for each in graded
            if each.score < 1
        )
        return cls(count, right / count, *wilson_interval(right, count), usd, usage, wrong)

    @property
    def tokens(self) -> float:
        """The mean tokens of an item, in and out."""
        spend = Charge.of(self.usage).total()
        return (spend.input + spend.output) / self.items


# A real dict, so that a web framework reaches the private parts of its reports as it does others.
if TYPE_CHECKING:
    _Reports = dict[str, CandidateReport]
else:
    _Reports = ReadOnlyDict


class Evaluation(_Reports):
    """Each candidate's report, by its name. `str()` gives a table."""

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (dict(self),)

    def __repr__(self) -> str:
        return "\n".join([as_table(self._rows()), *self._wrong_lines()])

    def _repr_html_(self) -> str:
        from .._util.notebook import render

        return render(self, None, "", {})

    def _notebook_body(self) -> str:
        from ._chart import Point, chart, table

        is_priced, points = all(each.usd is not None for each in self.values()), []
        for name, each in self.items():
            cost = float(each.usd or 0) if is_priced else each.tokens
            points.append(Point(_short(name), cost, each.accuracy, each.low, each.high))
        drawing = chart(points, is_priced) if points else ""
        return drawing + table(self._rows(), self._wrong_lines())

    def _rows(self) -> list[tuple[str, ...]]:
        return [
            ("Candidate", "Accuracy", "95% interval", "Wrong", "Errors", "Cost an item"),
            *(
                (
                    _short(name),
                    f"{each.accuracy:.1%}",
                    f"{each.low:.1%} to {each.high:.1%}",
                    f"{len(each.wrong):,} of {each.items:,}",
                    f"{sum(item.error is not None for item in each.wrong):,}",
                    f"{each.tokens:,.0f} tokens"
                    if each.usd is None
                    else format_usd(float(each.usd)),
                )
                for name, each in self.items()
            ),
        ]

    def _wrong_lines(self) -> list[str]:
        lines = []
        for name, each in self.items():
            errors_first = sorted(each.wrong, key=lambda item: item.error is None)
            lines += ["", f"Wrong from {_short(name)}:"] if each.wrong else []
            lines += [f"  {item.describe()}" for item in errors_first[:_WRONG_SHOWN]]
            if len(each.wrong) > _WRONG_SHOWN:
                lines.append(f"  and {len(each.wrong) - _WRONG_SHOWN:,} more")
        return lines


def as_table(rows: Sequence[Sequence[str]]) -> str:
    """Lines of text, with the first column on the left and the others on the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    lines = ("  ".join([name.ljust(first), *map(str.rjust, rest, widths)]) for name, *rest in rows)
    return "\n".join(lines)


def _shown(value: object) -> str:
    return repr(value) if isinstance(value, str) else str(value)


def _short(text: str, most: int = 60) -> str:
    """One line that is safe to print: a model's text may hold a terminal's control codes."""
    line = "".join(each if each.isprintable() else " " for each in text[: most + 1])
    return line if len(line) <= most else f"{line[: most - 3]}..."
