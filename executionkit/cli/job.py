"""A job that is ready to start. Every check that needs no call is made here."""

import contextlib
import difflib
import functools
import json
import re
from array import array
from collections.abc import Container, Iterator, Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

from .._resume import Journal
from ..patterns._steps import text_and_files
from ..provider import LLMProvider
from ..sync import run_sync
from ..tables._fields import Fields
from ..tables._labelling import Choice, Labelling
from ..tables._rows import Cells, RowJob, not_sent
from ..tables._template import RowPrompt
from .disk import DiskDict
from .earlier_answers import rows_to_keep
from .files import check_copy, check_size, read_table
from .files.header import find_column
from .files.limits import measure_row
from .files.table import HIDDEN, Record, Table
from .files.text import as_json, as_text
from .flags import Flags
from .progress import say
from .status import BadInput
from .wording import describe_error
from .work import PaidWork, check_out, make_provider

# Whether one of these is a column or plain text is decided once the header is known.
_BRACED = re.compile(r"\{([^{}\s](?:[^{}\n]*[^{}\s])?)\}")


class Job(PaidWork, contextlib.ExitStack):
    """Use it with `with`.

    Attributes:
        hidden: The positions of the rows that the sheet hides. They are not sent.
    """

    _kept: Container[int] = ()  # The rows that are sent with their earlier prompt.

    def __init__(self, flags: Flags, provider: LLMProvider, schema: Any, table: Table) -> None:
        contextlib.ExitStack.__init__(self)
        self.flags, self.table = flags, table
        names = _as_in_prompt(table.columns, _BRACED.findall(flags.prompt))
        self._known = column_for("--known", flags.known, table) if flags.known else 0
        try:
            self.rows = RowJob(
                flags.prompt,
                names,
                labels=flags.labels,
                schema=schema,
                votes=flags.votes,
                known=names[self._known] if flags.known else None,
                explode=flags.explode,
                system=flags.system,
                any_case=True,
            )
        except ValueError as error:
            raise BadInput(describe_error(error)) from None
        self.used = {name: names.index(str(name)) for name in self.rows.template.used}
        self._is_parquet = flags.file.suffix.lower() == ".parquet"
        # One sample should be the likeliest answer, as it is with labels.
        options = {"temperature": 0.0} if flags.votes == 1 else {}
        super().__init__(flags, provider, self.rows.step_for(provider), **options)
        records = enumerate(table.records())
        self.hidden = array("i", (at for at, record in records if record.reason == HIDDEN))

    @functools.cached_property
    def labelling(self) -> Labelling:
        flags = self.flags
        try:
            return self.new_labelling(
                Choice(flags.sample, flags.seed, True, flags.agreement, flags.confidence)
            )
        except (ValueError, ImportError) as error:
            raise BadInput(describe_error(error)) from None

    def new_labelling(self, choice: Choice) -> Labelling:
        return Labelling(self.rows, self._read_rows, choice, lambda: self.enter_context(DiskDict()))

    @property
    def keeps_rows(self) -> bool:
        """Whether the output has one row for each of the input's, and so can be a copy of it."""
        return not (self.flags.sample or self.flags.explode)

    def _read_rows(self) -> Iterator[RowPrompt | Cells]:
        for at, record in enumerate(self.table.records()):
            try:
                prompt = self._earlier_prompt(record) if at in self._kept else self.prompt(record)
                is_read = self.flags.known and record.reason != HIDDEN
                known = self.rows.read_known(record.cells[self._known], prompt) if is_read else None
            except ValueError as error:
                message = describe_error(error)
                raise BadInput(
                    f"Row {at + 1:,} of {self.flags.file}, below its header: {message}"
                ) from None
            yield known or prompt or not_sent(record.reason)

    def both_prompts(self) -> Iterator[tuple[int, RowPrompt, RowPrompt]]:
        """The position, today's prompt and that of release 0.2.0, for each row that has both."""
        for at, record in enumerate(self.table.records()):
            if (now := self.prompt(record)) and (earlier := self._earlier_prompt(record)):
                yield at, now, earlier

    def prompt(self, record: Record) -> RowPrompt | None:
        cells = {name: shown_cell(record, at, self.flags.file) for name, at in self.used.items()}
        return None if record.reason else self.rows.template.fill(cells)

    def _earlier_prompt(self, record: Record) -> RowPrompt | None:
        cells = {name: record.earlier[at] for name, at in self.used.items()}
        for name, cell in cells.items():
            if isinstance(cell, list | dict):
                cells[name] = text_and_files(cell)[0] if self._is_parquet else as_json(cell, str)
        return self.rows.template.fill(cells)

    def _read_journal(self, journal: Journal) -> None:
        if kept := run_sync(rows_to_keep(self, journal)):
            self._kept = kept
            self.labelling = self.new_labelling(self.labelling.choice)


@contextlib.contextmanager
def prepare(flags: Flags) -> Iterator[Job]:
    """The job of `run` or `quote`."""
    with prepare_all([flags]) as [job]:
        table = job.table
        job.check_cap_can_hold(job.labelling.prompts())
        if flags.out:
            new = list(job.rows.new_columns(has_source=True))
            table.notes += check_copy(flags.out, table.original if job.keeps_rows else None, new)
            rows = min(len(table), flags.sample or len(table))
            check_size(flags.out, "--out", rows, len(table.columns) + len(new))
        for note in table.notes:
            say(note)
        yield job


@contextlib.contextmanager
def prepare_all(each_flags: Sequence[Flags]) -> Iterator[list[Job]]:
    """Jobs that differ only in prompt or model. The quick checks come before the file is read."""
    flags = each_flags[0]
    if flags.labels and flags.schema:
        raise BadInput("Give --labels or --schema, not both. A schema's field can have an enum.")
    check_out(flags)
    schema = _read_schema(flags.schema) if flags.schema else None
    providers = [make_provider(each) for each in each_flags]
    wanted = list(
        dict.fromkeys(name for each in each_flags for name in _BRACED.findall(each.prompt))
    )
    with read_table(flags.file, wanted, flags.encoding) as table, contextlib.ExitStack() as stack:
        if not table.columns:
            raise BadInput(f"{flags.file} is empty. Check the step that made it.")
        pairs = zip(each_flags, providers, strict=True)
        jobs = [stack.enter_context(Job(*each, schema, table)) for each in pairs]
        if len(table) and len(jobs[0].hidden) == len(table):
            raise BadInput(
                f"Every row of {flags.file} is hidden. Clear its filter, or unhide them."
            )
        yield jobs


def shown_cell(record: Record, at: int, file: Path) -> object:
    """A cell as a model is to see it."""
    cell = record.shown[at]
    # The numbers inside are `Decimal`s, which the template would put in quotes.
    if isinstance(cell, list | dict) and file.suffix.lower() != ".parquet":
        return as_json(cell)
    return as_text(cell) if isinstance(cell, Decimal) else cell


def column_for(flag: str, name: str, table: Table, title: str = "the table", hint: str = "") -> int:
    """The position of the column that a flag names."""
    if (at := find_column(table.columns, name)) is None:
        near = difflib.get_close_matches(name, table.columns)
        advice = f"Did you mean {near[0]!r}?" if near else f"It has {table.columns!r:.400}."
        raise BadInput(f"{flag} names the column {name!r}, which {title} lacks. {advice}{hint}")
    return at


def _read_schema(path: Path) -> Any:
    example = '{"type": "object", "properties": {"topic": {"type": "string"}}}'
    try:
        schema = json.loads(path.read_bytes())
    except (OSError, ValueError, RecursionError) as error:
        raise BadInput(
            f"--schema {path} cannot be read as JSON ({error}). It should look like {example}."
        ) from None
    keywords = {"type", "properties", "enum", "anyOf", "oneOf", "allOf", "$ref"}
    if not (isinstance(schema, dict) and keywords & schema.keys()):
        raise BadInput(f"--schema {path} is not a JSON Schema. It should look like {example}.")
    measure_row([schema], f"--schema {path}")
    try:
        Fields(schema)
    except (TypeError, ValueError) as error:
        raise BadInput(f"--schema {path} cannot be used. {describe_error(error)}") from None
    return schema


def _as_in_prompt(columns: list[str], wanted: list[str]) -> list[str]:
    """The names, with the spaces and the Unicode form that the prompt gives them."""
    names = list(columns)
    for name in wanted:
        at = find_column(columns, name)
        if at is not None and columns[at].lower() != name.lower():
            names[at] = name
    return names
