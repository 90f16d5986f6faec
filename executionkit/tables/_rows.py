"""What is done with one row of a table. `map_rows` and the `executionkit` command share it."""

import re
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from .._request import SharedText
from .._util.checks import check_callable, check_int, check_type
from ..observability import logger
from ..patterns._binding import Step, bind_step, fixed_arguments
from ..patterns._steps import MAX_SAMPLES
from ..patterns.batch._runner import Providers, check_step_takes
from ..types import Outcome
from . import _steps
from ._fields import Fields, Lines, to_cell
from ._frames import Frame
from ._labels import Labels, LabelsGiven
from ._template import RowPrompt, Template, check_system, read_cell

MODEL, CLASSIFIER, PERSON = "model", "classifier", "person"
LAST_COLUMNS = {"agreement": float, "usd": float, "error": str}

_LONG_TEXT = 2000  # Characters.


class Cells(NamedTuple):
    """A row's new cells. Those of an unfinished row are all empty.

    Attributes:
        lines: The cells of the answer. Under `explode` there may be several lines of them.
        prompt: That of a known row, if it is text. A classifier can learn from it.
    """

    lines: Sequence[Sequence[Any]] = ()
    source: str | None = None
    agreement: float | None = None
    usd: float | None = None
    error: str | None = None
    prompt: str | None = None


def not_sent(reason: str | None) -> Cells:
    reason = reason or "every cell that the template names is empty"
    return Cells(usd=0.0, error=f"Not sent, since {reason}.")


def describe_failure(outcome: Outcome[Any]) -> str:
    return str(to_cell(f"{type(outcome.error).__name__}: {outcome.error}"))


class RowJob:
    """Turns a row into a prompt, and that prompt's outcome into new cells. It keeps no rows.

    A journal knows a row by its prompt. The arguments are those of `map_rows`, and these:

    Args:
        columns: The names of all the table's columns. They need not be text, or unique.
        any_case: Let `{text}` name a column `Text`, if no column has the exact name.

    Attributes:
        used_columns: The columns that `read` needs.
        kinds: The name and the type of each of the answer's columns. A type is `str`, `int`,
            `float`, `bool`, `datetime.date`, a list of one of the first four, or `object`. A cell
            of an `object` column is JSON data, a date, a `datetime` or a `Decimal`. Any cell may be
            `None`.
        is_one_choice: Whether a row is one call, for a label or a schema's value.

    Raises:
        TypeError, ValueError: An argument cannot be used, or names a missing column.
    """

    def __init__(
        self,
        template: str,
        columns: Sequence[Hashable],
        step: Step[Any] | None = None,
        *,
        labels: LabelsGiven | None = None,
        schema: Any = None,
        votes: int = 1,
        known: Hashable | None = None,
        explode: str | None = None,
        system: str | None = None,
        any_case: bool = False,
    ) -> None:
        check_callable("step", step)
        check_int("votes", votes, 1, MAX_SAMPLES)
        check_type("explode", explode, str)
        if labels is not None and schema is not None:
            raise ValueError("Give labels or schema, not both. A schema's field can be a Literal.")
        self.template = Template(template, columns, any_case=any_case)
        check_system(fixed_arguments(step).get("system", system), columns)
        if schema is None and labels is None and "key" not in fixed_arguments(step):
            schema = fixed_arguments(step).get("schema")
        if explode is not None and schema is None:
            raise ValueError("explode names a list in a schema, so it needs schema too.")
        self.labels = None if labels is None else Labels(labels)
        fields = None if schema is None else Fields(schema)
        self._lines = fields and Lines(fields, explode)
        self.kinds: dict[str, Any] = {"answer": str if step is None else object}
        if self._lines:
            self.kinds = self._lines.kinds
        elif self.labels:
            self.kinds = {"answer": self.labels.kind}
        self.is_one_choice = bool(fields or self.labels) and step is None and votes == 1
        self.known, self._columns, self.votes = known, columns, votes
        self.used_columns = tuple({*self.template.used, *self._check_known()})
        self._make_steps(step, schema, fields)

    def _check_known(self) -> list[Hashable]:
        if self.known is None:
            return []
        if not isinstance(self.known, Hashable):
            raise TypeError(f"known must be a column's name, not a {type(self.known).__name__}.")
        if (count := list(self._columns).count(self.known)) != 1:
            raise ValueError(
                f"known must name one column, and {count or 'none'} of them have the name "
                f"{self.known!r:.80}. The columns are {list(self._columns)!r:.400}."
            )
        if len(self.kinds) > 1:
            raise ValueError(
                f"known gives one cell of a row, and this answer has {len(self.kinds)} columns. "
                "Leave out the rows that are done."
            )
        return [self.known]

    def _make_steps(self, step: Step[Any] | None, schema: Any, fields: Fields | None) -> None:
        if fields:
            self._sampler = _steps.schema_step(step, schema, fields)
            if fields.not_voted and (self.votes > 1 or _steps.wants_key(step)):
                logger.warning(
                    "Samples seldom agree on free text or on their confidence, so the vote and its "
                    "agreement leave out: %s. Those values are taken from a winning sample.",
                    ", ".join(fields.not_voted),
                )
        elif self.labels:
            self._sampler = _steps.label_step(step, self.labels)
        else:
            self._sampler = _steps.text_step(step)
        whole = self._sampler
        if self.votes > 1:
            # A vote would find a bad step only as each row begins.
            bind_step("step", whole, {}, lambda: (None, None))
            whole = _steps.vote_step(whole, self.votes, fields, bool(self.labels))
        ends = (self.labels.instruction,) if self.labels and step else ()
        self._step = _steps.with_shared_text(whole, SharedText(self.template.shared_start, ends))
        if (size := self.template.later_text) >= _LONG_TEXT:
            logger.warning(
                "The template has %s characters after its first column, and no vendor can cache "
                "those. Put them before it, so that each row does not pay for them in full.",
                f"{size:,}",
            )

    def read(self, row: Mapping[Any, object]) -> RowPrompt | Cells:
        """The row's prompt. If it is known or has nothing to ask about, its cells instead.

        `row` is keyed by the names in `columns`, and a missing key is an empty cell.

        Raises:
            ValueError: A cell cannot be sent, or a known one is no label.
        """
        prompt = self.template.fill(row)
        known = None if self.known is None else self.read_known(row.get(self.known), prompt)
        return known or prompt or not_sent(None)

    def read_known(self, cell: object, prompt: RowPrompt | None) -> Cells | None:
        if not (text := read_cell(cell, self.known)[0].strip()):
            return None
        value = self.labels.named_by(text) if self.labels else to_cell(cell, *self.kinds.values())
        if self.labels and value is None:
            raise ValueError(
                f"Column {self.known!r} has {text!r:.80}, which is not a label. "
                f"{self.labels.advice_for(text)} Correct or empty that cell, or add the label."
            )
        return Cells([[value]], PERSON, usd=0.0, prompt=prompt if isinstance(prompt, str) else None)

    def step_for(self, provider: Providers) -> Step[Any]:
        """The step to run on each prompt. Raises if it cannot take this provider, or this list."""
        if self.votes > 1 and isinstance(provider, list | tuple):
            raise TypeError(
                "votes takes one provider, not a list. A cascade holds its own votes, so drop "
                f"votes and pass step=functools.partial(cascade, num_samples={self.votes})."
            )
        check_step_takes(self._sampler, provider)
        return self._step

    def cells(self, outcome: Outcome[Any]) -> Cells:
        usd = None if outcome.cost.usd is None else float(outcome.cost.usd)
        if (result := outcome.result) is None:
            return Cells(usd=usd, error=describe_failure(outcome))
        # The winner's share of a vote or of a cascade's tier. Other steps' scores are not that.
        agreement = result.score if "tie_count" in result.metadata else None
        return Cells(self.lines_of(result.value), MODEL, agreement, usd)

    def lines_of(self, value: object) -> list[list[Any]]:
        return self._lines.split(value) if self._lines else [[to_cell(value)]]

    def new_columns(self, has_source: bool, taken: Iterable[str] = ()) -> dict[str, Any]:
        """The name and the type of each new column. A taken name has a suffix, as in `answer_2`."""
        wanted = [*self.kinds.items(), *[("source", str)] * has_source, *LAST_COLUMNS.items()]
        names = free_names([name for name, _ in wanted], {*map(str, self._columns), *taken})
        return dict(zip(names, (kind for _, kind in wanted), strict=True))

    def lay_out(self, cells: Cells, has_source: bool) -> list[list[Any]]:
        """The cells of `new_columns`, for each line of a row. Only the first has its dollars."""
        lines = cells.lines or [[None] * len(self.kinds)]
        middle, later_usd = [*[cells.source] * has_source, cells.agreement], cells.usd and 0.0
        return [
            [*line, *middle, later_usd if at else cells.usd, cells.error]
            for at, line in enumerate(lines)
        ]


def columns_of(table: object, frame: Frame, template: object, known: object) -> Sequence[Any]:
    """An empty list does not say what its columns are, so it has any that are named."""
    if not isinstance(table, list) or table:
        return frame.columns
    return list({*re.findall(r"\{([^{}]+)\}", str(template)), str(known)})


def read_rows(job: RowJob, frame: Frame) -> list[RowPrompt | Cells]:
    """Read every row now, so that a cell that cannot be read is found before the first call."""
    rows: list[RowPrompt | Cells] = []
    for values in zip(*map(frame.read, job.used_columns), strict=True):
        try:
            rows.append(job.read(dict(zip(job.used_columns, values, strict=True))))
        except ValueError as error:
            raise ValueError(f"Row {len(rows)}: {error}") from error
    return rows


def free_names(wanted: Sequence[str], taken: set[str]) -> list[str]:
    names = []
    for name in wanted:
        free, number = name, 1
        while free in taken or (number > 1 and free in wanted):
            number += 1
            free = f"{name}_{number}"
        taken.add(free)
        names.append(free)
    return names
