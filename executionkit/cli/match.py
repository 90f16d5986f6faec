"""`executionkit match`."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import click

from ..errors import JournalError
from ..tables._rows import free_names
from ..tables.match._question import make_step, prompt_for
from ..tables.match._result import Line, lines_of, right_names, summarize
from ..tables.match._texts import Texts, read_on
from ..tables.match.match_rows import check_search, new_matching
from . import written
from .files import check_copy, check_size, read_table, write_table
from .files.header import find_column
from .files.table import HIDDEN, Output, Row, Table, Taken
from .flags import ModelFlags
from .job import column_for, shown_cell
from .process import StopRequest
from .progress import RowProgress, printable, say
from .status import BadInput, Status, Stopped
from .wording import count, describe_error, describe_spend, in_flags
from .work import PaidWork, check_out, make_provider

if TYPE_CHECKING:
    from ..tables.match._matching import Matching


class _Side(NamedTuple):
    """One of the two files.

    Attributes:
        reasons: Why some of its rows must not be sent, by their positions.
    """

    table: Table
    texts: Texts
    reasons: dict[int, str]


def match_files(
    flags: ModelFlags,
    right_file: Path | None,
    on: Sequence[str],
    question: str,
    candidates: int,
    stop: StopRequest,
) -> Status:
    assert flags.out
    with contextlib.ExitStack() as stack:
        try:
            check_search(candidates, flags.seed)
            check_out(flags)
            work = PaidWork(flags, make_provider(flags), make_step(question))
            left, right = _read_sides(flags, right_file, on, stack)
            work.check_cap_can_hold(prompt_for(line, [line]) for line in left.texts.lines)
            output = _MatchOutput(flags, left, right)
            matching = new_matching(left.texts, (right or left).texts, candidates, flags.seed, say)
        except (ValueError, ImportError) as error:
            raise BadInput(describe_error(error)) from None
        cap = stack.enter_context(work.spending())
        written.refuse_other_file("match", flags, is_journal_open=True)
        bar = functools.partial(RowProgress, 0)
        stopped = work.ask_until_stopped(lambda asker: matching.run(asker.in_rounds()), bar, stop)
        summary = summarize(matching)
        done = summary.matched + summary.unmatched
        is_saved = output.save(matching, done, is_whole=not (stopped or summary.failed))
        work.say_how_to_go_on(has_replies=bool(stopped and done))
        errors = [row.error for row in matching.rows if row.error]
        errors += [f"Not sent, since {each}." for each in left.reasons.values() if each != HIDDEN]
        if errors:
            say(f"A row that failed: {in_flags(errors[0])}")
        click.echo(printable(str(summary).replace("raise candidates", "raise --candidates", 1)))
        click.echo(f"Spent {describe_spend(cap.usage)}.")
    return stopped or (
        Status.STOPPED if not is_saved else Status.ROWS_FAILED if errors else Status.DONE
    )


def _read_sides(
    flags: ModelFlags, right_file: Path | None, on: Sequence[str], stack: contextlib.ExitStack
) -> tuple[_Side, _Side | None]:
    """A value of `--on` may list columns or pair two, unless it is a column's whole name."""
    parts = [part.strip() for each in on for part in each.split(",") if part.strip()]
    wanted = list(dict.fromkeys([*on, *parts, *(each.partition("=")[0].strip() for each in parts)]))
    table = stack.enter_context(_read_table(flags.file, wanted, flags.encoding))

    def split(text: str, mark: str) -> list[str]:
        is_whole = find_column(table.columns, text) is not None
        return [text] if is_whole else [each.strip() for each in text.split(mark) if each.strip()]

    sides = [split(part, "=") for each in on for part in split(each, ",")]
    if not sides or any(len(each) not in (1, 2) for each in sides):
        raise BadInput("Give --on a column's name, or a left and a right one as in name=title.")
    sides.sort(key=lambda each: find_column(table.columns, each[0]) or 0)
    pairs = {each[0]: each[-1] for each in sides}
    if len(pairs) < len({(each[0], each[-1]) for each in sides}):
        raise BadInput("--on pairs one left column with two right ones. Keep one of the two.")
    read_on(pairs, is_one_table=not right_file)
    left = _read_side(flags.file, table, list(pairs), "")
    if not right_file:
        return left, None
    table = stack.enter_context(_read_table(right_file, list(pairs.values()), flags.encoding))
    hint = " If its name there is another, write --on name=title."
    right = _read_side(right_file, table, list(pairs.values()), hint)
    for reason in sorted(set(right.reasons.values()))[:3]:
        rows = count(list(right.reasons.values()).count(reason), "row")
        say(f"{rows} of {right_file} cannot be a match, since {reason}.")
    return left, right


def _read_table(path: Path, wanted: list[str], encoding: str) -> Table:
    try:
        table = read_table(path, wanted, encoding)
    except BadInput as error:
        raise BadInput(error.message.replace("--prompt", "--on")) from None
    for note in table.notes:
        say(note.replace("--prompt", "--on"))
    return table


def _read_side(path: Path, table: Table, names: list[str], hint: str) -> _Side:
    if not table.columns:
        raise BadInput(f"{path} is empty. Check the step that made it.")
    places = [column_for("--on", name, table, str(path), hint) for name in names]
    reasons: dict[int, str] = {}

    def rows() -> Iterator[Sequence[object]]:
        for number, record in enumerate(table.records()):
            if record.reason:
                reasons[number] = record.reason
            yield [None if record.reason else shown_cell(record, at, path) for at in places]

    try:
        texts = Texts(names, rows(), first_number=1)
    except ValueError as error:
        raise BadInput(f"In {path}, below its header: {error}") from None
    if len(table) and list(reasons.values()).count(HIDDEN) == len(table):
        raise BadInput(f"Every row of {path} is hidden. Clear its filter, or unhide them.")
    if not texts:
        say(f"{path} has no row with a value in {', '.join(names)}, so nothing can match.")
    return _Side(table, texts, reasons)


class _MatchOutput:
    """The file that `--out` names. Making one raises `BadInput` if that could not be written."""

    def __init__(self, flags: ModelFlags, left: _Side, right: _Side | None) -> None:
        assert flags.out
        self._flags, self._path, self._left, self._right = flags, flags.out, left, right
        own = left.table.columns
        self._own = [*own, *right_names(right.table.columns, own)] if right else own
        kinds = {**({} if right else {"group": int}), "usd": float, "error": str}
        self._new = dict(zip(free_names(list(kinds), set(self._own)), kinds.values(), strict=True))
        self._original = None if right else left.table.original
        for note in check_copy(self._path, self._original, list(self._new)):
            say(note)
        check_size(self._path, "--out", len(left.table), len(self._own) + len(self._new))
        written.refuse_other_file("match", flags, is_journal_open=False)

    def save(self, matching: "Matching", done: int, *, is_whole: bool) -> bool:
        """Write it, unless that would lose answers or edits. False if it could not be written."""
        path = self._path
        try:  # A run may take hours, and the file may have changed.
            before = written.refuse_other_file("match", self._flags, is_journal_open=True)
            if not is_whole and path.exists() and (not done or done < before.get("done", 0)):
                say(f"{path} was left as it is, since this run has fewer finished rows.")
                return True
            lines = list(lines_of(matching, self._left.reasons))
            output = self._output(lines)
            check_size(path, "--out", len(lines), len(output.columns))
            write_table(path, output)
            written.note_whole_file("match", path, done=done)
        except (OSError, BadInput, Stopped, JournalError) as error:
            fault = error.message if isinstance(error, BadInput) else describe_error(error)
            say(f"{path} was not written. {fault} The journal has the replies.")
            return False
        return True

    def _output(self, lines: Sequence[Line]) -> Output:
        left, right = self._left, self._right
        matched = {each.match for each in lines}
        cells: dict[int | None, Row] = {}
        if right:
            cells = {at: row for at, row in enumerate(right.table) if at in matched}
            cells[None] = [None] * len(right.table.columns)

        def rows() -> Iterator[Row]:
            inputs, at, row = iter(left.table), -1, Row()
            for line in lines:
                if line.at != at:
                    at, row = line.at, next(inputs)
                match = cells[line.match] if right else [line.match]
                yield [*row, *match, line.usd, line.error and in_flags(line.error)]

        columns = [*self._own, *self._new]
        needs_bom = any(each and each.table.needs_bom for each in (left, right))
        output = Output(columns, rows, len(self._own), self._original, self._new, needs_bom)
        if not right:
            return output
        own = Taken(0, left.table.original, [each.at for each in lines])
        other = Taken(len(left.table.columns), right.table.original, [e.match for e in lines])
        return dataclasses.replace(output, taken=[own, other])
