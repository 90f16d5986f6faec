"""The file that `--out` names. It is the user's working file, and no run may lose their work."""

import contextlib
import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

from ..errors import JournalError
from ..tables._labelling import Choice, Labelling, Tally
from ..tables._rows import CLASSIFIER, LAST_COLUMNS, PERSON, free_names
from . import written
from .edits import EditFinder, Edits, Unmatched
from .files import FORMATS, check_size, is_same_file, is_workbook, read_table, write_table
from .files.resaved import plain_text, rough_text, with_type
from .files.table import Output, Row, Table
from .job import Job
from .progress import say
from .status import BadInput, CannotRead, Stopped, WrongEncoding
from .wording import count, describe_error, in_flags
from .written import CORRECTED, GUESSED, KNOWN, Layout, Line

_ELSE = "give --out another name, or pass --overwrite to replace it"
_STATES: dict[str | None, int] = {PERSON: KNOWN, CLASSIFIER: GUESSED}
_MANY_CHANGES = 3  # So many answers of the run before, and no person is likely to have typed them.
_ROWS_TO_FIND_AN_ID = 1000


class _Line(NamedTuple):
    at: int
    state: int
    inputs: Row
    new: Row
    notes: Row


class OutputFile:
    """Make it before the journal is opened. Raises `BadInput` if another file has its name."""

    def __init__(self, job: Job, path: Path) -> None:
        self._job, self._path, self._edits = job, path, Edits()
        self._version = self._read_version()
        has_journal = job.flags.journal and job.flags.journal.exists()
        if self._version and not (has_journal or job.flags.overwrite):
            raise self._not_ours()

    def take_edits(self) -> None:
        """Give the job the corrections in the file. Raises `BadInput` if any would be lost."""
        path, self._version = self._path, self._read_version()
        layouts = written.layouts_of(path.name)
        if not self._version and layouts and layouts[0].name != path.name:
            path = path.with_name(layouts[0].name)  # The same job, in another format.
        try:
            is_there = path.is_file() and path.stat().st_size
            edits = self._read_edits(path, layouts) if is_there else Edits()
        except (BadInput, Unmatched) as error:
            is_unmatched = isinstance(error, Unmatched)
            if self._job.flags.overwrite:
                # An output of ours that cannot be read may have corrections too.
                is_ours = is_unmatched or any(each.name == path.name for each in layouts)
                edits = Edits(lost="may have work that could not be kept" * is_ours)
            elif is_unmatched:
                raise BadInput(
                    f"{path} cannot be matched to the rows, so it was left as it is. {error} You "
                    f"can also {_ELSE}."
                ) from None
            else:
                raise
        self._edits = edits
        self._job.labelling.corrections = edits.corrections
        self._job.labelling.also_kept, self._job.labelling.doubted = edits.notes, edits.emptied
        kept = [count(len(edits.corrections), "correction")] * bool(edits.corrections)
        kept += [f"the column {name!r}" for name in edits.added]
        if kept:
            say(f"Keeping from {path}: {', '.join(kept)}.")
        for other in self._edited_siblings(path):
            say(f"{other} is newer, and its edits are not read. To keep those, make it --out.")
        if edits.emptied:
            say(f"{path} has {count(len(edits.emptied), 'emptied answer')} to fill again.")

    def _edited_siblings(self, path: Path) -> Iterator[Path]:
        """The same output in other formats, if a person has worked on them since."""
        flags = self._job.flags
        for other in map(path.with_suffix, FORMATS) if path.is_file() else ():
            is_own = any(is_same_file(other, e) for e in (flags.file, *flags.other_files.values()))
            if other.is_file() and not is_own and other.stat().st_mtime > path.stat().st_mtime:
                last = [*written.layouts_of(other.name), None][0]
                if not last or last.digest != written.digest_of(other):
                    yield other

    def _read_edits(self, path: Path, layouts: list[Layout]) -> Edits:
        is_as_written = bool(layouts) and layouts[0].digest == written.digest_of(path)
        if is_as_written and not layouts[0].has_work:
            return Edits(answered=layouts[0].answered)
        with self._open(path, layouts[0] if layouts else self._layout(False)) as file:
            layout, edits = self._compare(file, layouts)
        self._check_corrections(edits, layout, path)
        if is_workbook(path) and not is_as_written:
            edits.lost = edits.lost or "may have formats, formulas or sheets of your own"
        return edits

    def _open(self, path: Path, layout: Layout) -> Table:
        try:
            file = read_table(
                path, [*layout.in_prompt, *layout.answers, *layout.others], "utf-8-sig"
            )
        except CannotRead:
            raise
        except BadInput as error:
            fault = error.as_utf8 if isinstance(error, WrongEncoding) else error.message
            raise BadInput(f"--out cannot be read. {fault} You can also {_ELSE}.") from None
        names = {re.sub(r"_\d+\Z", "", name.strip()) for name in file.columns}
        places = written.positions(file.columns, [*layout.answers, *layout.in_prompt])
        if not (names >= LAST_COLUMNS.keys() or None not in places):
            file.close()
            raise self._not_ours()
        return file

    def _compare(self, file: Table, layouts: list[Layout]) -> tuple[Layout, Edits]:
        """A spreadsheet that was open during the last run saves the output of the run before."""
        if not layouts:
            return self._compare_with_replies(file)

        def since(layout: Layout) -> Edits:
            return EditFinder(file, layout).find(lambda: written.lines_of(layout), self._job.table)

        newest, *before = layouts
        edits, older = since(newest), None
        is_stale = edits.is_from_other_run and edits.changed
        if before and (is_stale or edits.changed >= _MANY_CHANGES):
            with contextlib.suppress(Unmatched):
                older = since(before[0])
        if older and not older.is_from_other_run:
            if is_stale and older.changed <= edits.changed:
                return before[0], older
            if older.changed <= min(edits.changed - _MANY_CHANGES, edits.changed / 2):
                older.lost = "had the answers of the run before the last, which are no corrections"
                return before[0], older
        if is_stale:
            raise Unmatched("Its dollars or its sources show that it is from an earlier run.")
        return newest, edits

    def _compare_with_replies(self, file: Table) -> tuple[Layout, Edits]:
        """Release 0.2.0 stored nothing of what it wrote, and asked about each of equal rows."""
        labelling = self._job.new_labelling(Choice(may_merge=False))
        self._job.ask(labelling.replay)
        layout = self._layout(False)
        finder = EditFinder(file, layout, is_replayed=True)
        return layout, finder.find(lambda: self._lines(labelling, layout), self._job.table)

    def _check_corrections(self, edits: Edits, then: Layout, path: Path) -> None:
        """Corrections to another question must not pass for answers to this one."""
        now, labels = self._layout(False), self._job.rows.labels
        if edits.corrections and (then.answers, then.explode) != (now.answers, now.explode):
            raise Unmatched(
                f"It has corrections in the columns {then.answers}, and this job's answer has "
                f"{now.answers}."
            )
        others, kinds = set(), self._job.rows.kinds.values()
        for at, cells in edits.corrections.items():
            lines = [list(map(with_type, line, kinds)) for line in cells.lines]
            if labels:
                text = plain_text(cells.lines[0][0])
                if (label := labels.named_by(text.removeprefix("'"))) is None:
                    others.add(text)
                lines = [[text if label is None else label]]
            edits.corrections[at] = cells._replace(lines=lines)
        if labels and others:
            fault = f"has the correction {min(others)!r:.80}, which is not a label."
            if then.labels != now.labels:
                raise Unmatched(f"It {fault} Change it to one of the new labels, or empty it.")
            say(f"{path} {fault} It stays. {labels.advice_for(min(others))}")

    def refresh(self) -> bool:
        """A run may take hours, and the file may have changed. False if it cannot be replaced."""
        try:
            if self._read_version() != self._version:
                self.take_edits()
        except BadInput as error:
            say(f"{error.message} The journal has the replies.")
            return False
        return True

    def save(self, tally: Tally) -> bool:
        """Write the output, unless that would lose answers. False if it could not be written."""
        path, done = self._path, tally.sources.total()
        before = self._edits.answered if self._version else 0
        is_cut_short = tally.unfinished or (tally.failed + tally.skipped and not done)
        if is_cut_short and before > done:
            say(
                f"{path} has {count(before, 'answered row')}, which is more than this run has, so "
                "it was left as it is."
                + " To have this run's rows instead, move it away and run again."
                * (not (self._edits.corrections or self._edits.added))
            )
        elif tally.unfinished and not done and path.exists():
            say(f"No row was answered, so {path} was left as it is.")
        else:
            try:
                has_more = before > done and not self._job.flags.overwrite
                self._replace(done, has_more)
            except OSError as error:
                say(
                    f"{path} could not be written ({error.strerror or error}). Close any program "
                    "that has it open, check the disk, and run again. The journal has the replies."
                )
                return False
            except (BadInput, Stopped, JournalError) as error:
                say(f"{path} was not written. {describe_error(error)} The journal has the replies.")
                return False
        return True

    def _replace(self, answered: int, has_more: bool) -> None:
        """The earlier file is kept under another name if the new one will lack some of it."""
        path, job, edits = self._path, self._job, self._edits
        has_source = bool(job.flags.known or job.flags.agreement or edits.corrections)
        layout = self._layout(has_source)
        layout = written.store_lines(path.name, layout, self._lines(job.labelling, layout))
        output = self._output(has_source)
        if job.flags.explode:
            check_size(path, "--out", sum(1 for _ in output.rows()), len(output.columns))
        copy, lost = None, edits.lost or "had more answers" * has_more
        if lost and self._version:
            names = (path.with_stem(f"{path.stem}.old-{number}") for number in itertools.count(1))
            copy = next(each for each in names if not os.path.lexists(each))
        try:
            if copy:
                shutil.copy2(path, copy)
            write_table(path, output)
        finally:
            if copy and self._read_version() == self._version:
                copy.unlink(missing_ok=True)
        layout = layout._replace(answered=answered, digest=written.digest_of(path))
        written.store_layout(layout._replace(has_work=bool(edits.corrections or edits.added)))
        if copy:
            say(f"{path} {lost}, so it was copied to {copy} before it was replaced.")

    def _layout(self, has_source: bool) -> Layout:
        job, inputs = self._job, self._job.table.columns
        new = list(job.rows.new_columns(has_source, self._edits.added))
        top = list(itertools.islice(job.table, _ROWS_TO_FIND_AN_ID))
        others = [at for at in range(len(inputs)) if at not in job.used.values()]
        best = max(
            others,
            key=lambda at: len({rough_text(plain_text(row[at])) for row in top}),
            default=None,
        )
        labels = job.rows.labels.values if job.rows.labels else ()
        return Layout(
            inputs,
            [inputs[at] for at in job.used.values()],
            None if best is None else inputs[best],
            new[: len(job.rows.kinds)],
            new[len(job.rows.kinds) :],
            job.flags.explode,
            written.hash_of(sorted(map(str, labels))),
        )

    def _each_line(self, labelling: Labelling, has_source: bool) -> Iterator[_Line]:
        inputs, job, blank = (
            enumerate(self._job.table),
            self._job.rows,
            [None] * len(self._edits.added),
        )
        for at, cells in labelling.rows():
            row = next(row for number, row in inputs if number == at)
            state = CORRECTED if at in labelling.corrections else _STATES.get(cells.source, 0)
            cells = cells._replace(error=cells.error and in_flags(cells.error))
            lines = job.lay_out(cells, has_source)
            notes = self._edits.notes.get(at, []) if labelling is self._job.labelling else []
            for new, own in (
                self._with_notes(lines, notes) if notes else zip(lines, itertools.repeat(None))
            ):
                yield _Line(at, state, row, new, own or blank)

    def _with_notes(
        self, lines: list[Row], notes: list[tuple[int, Row]]
    ) -> list[tuple[Row, Row | None]]:
        """Under --explode, a note whose line is gone gets a row of its own."""
        if len(lines) == len(notes) == 1 and not self._job.flags.explode:
            return [(lines[0], notes[0][1])]
        notes, width, placed = list(notes), len(self._job.rows.kinds), []
        for line in lines:
            answer = written.hash_of(map(written.stored_form, line[:width]))
            at = next((at for at, (key, _) in enumerate(notes) if key == answer), None)
            placed.append((line, None if at is None else notes.pop(at)[1]))
        if any(key != written.hash_of([""] * width) for key, _ in notes):
            self._edits.lost = "had notes on lines that are gone, and now have rows of their own"
        return [*placed, *(([None] * len(lines[0]), cells) for _, cells in notes)]

    def _lines(self, labelling: Labelling, layout: Layout) -> Iterator[Line]:
        identify = written.identifier(layout, layout.inputs)
        for at, state, row, [*answers, _, usd, _], _ in self._each_line(labelling, False):
            yield Line(at, identify(row), state, usd, list(map(written.stored_form, answers)))

    def _output(self, has_source: bool) -> Output:
        job, table = self._job, self._job.table
        added = free_names(self._edits.added, set(table.columns))
        new = job.rows.new_columns(has_source, added)

        def rows() -> Iterator[Row]:
            lines = self._each_line(job.labelling, has_source)
            return ([*each.inputs, *each.new, *each.notes] for each in lines)

        original = table.original if job.keeps_rows else None
        columns, first = [*table.columns, *new, *added], len(table.columns)
        return Output(columns, rows, first, original, new, table.needs_bom, len(added))

    def _not_ours(self) -> BadInput:
        return BadInput(
            f"--out {self._path} is there already, and is not an earlier run's output with its "
            "journal beside it. Give another name, or pass --overwrite to replace it."
        )

    def _read_version(self) -> tuple[int, int] | None:
        """Its size and time of change, or `None` if it is missing or empty."""
        try:
            status = self._path.stat()
        except OSError:
            return None
        return (status.st_size, status.st_mtime_ns) if status.st_size else None
