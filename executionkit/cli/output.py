"""The file that `--out` names. It is the user's working file, and no run may lose their work."""

import itertools
import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path

from ..errors import JournalError
from ..sync import run_sync
from ..tables._labelling import Choice, Labelling, Tally
from ..tables._rows import LAST_COLUMNS, PERSON, Cells, free_names
from . import written
from .edits import EditFinder, Edits, FromAnotherRun, Unmatched
from .files import check_size, is_workbook, read_table, write_table
from .files.resaved import plain_text, rough_text
from .files.table import Output, Row, Table
from .job import Job
from .progress import say
from .status import BadInput, CannotRead, Stopped, WrongEncoding
from .wording import count, describe_error, in_flags
from .written import CORRECTED, KNOWN, Layout, Line

_ELSE = "give --out another name, or pass --overwrite to replace it"
_ROWS_TO_FIND_AN_ID = 1000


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
                edits = Edits(lost="had work that could not be kept" * is_unmatched)
            elif is_unmatched:
                raise BadInput(
                    f"{path} cannot be matched to the rows, so it was left as it is. {error} You "
                    f"can also {_ELSE}."
                ) from None
            else:
                raise
        self._edits = edits
        self._job.labelling.corrections = edits.corrections
        self._job.labelling.also_kept = edits.notes
        kept = [count(len(edits.corrections), "correction")] * bool(edits.corrections)
        kept += [f"the column {name!r}" for name in edits.added]
        if kept:
            say(f"Keeping from {path}: {', '.join(kept)}.")
        if edits.emptied:
            say(f"{path} has {count(edits.emptied, 'emptied answer')}, which will be filled again.")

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
        try:
            finder = EditFinder(file, layouts[0])
            return layouts[0], finder.find(lambda: written.lines_of(layouts[0]), self._job.table)
        except FromAnotherRun:
            if len(layouts) == 1:
                raise
        return self._compare(file, layouts[1:])

    def _compare_with_replies(self, file: Table) -> tuple[Layout, Edits]:
        """Release 0.2.0 stored nothing of what it wrote, and asked about each of equal rows."""
        labelling, asker = self._job.new_labelling(Choice(may_merge=False)), self._job.asker()

        async def replay() -> None:
            async with asker.run:
                await labelling.replay(asker)

        run_sync(replay())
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
        others = set()
        for [cells, *_] in edits.corrections.values() if labels else ():
            assert labels
            text = plain_text(cells[0])
            if (label := labels.named_by(text.removeprefix("'"))) is None:
                others.add(text)
            cells[0] = text if label is None else label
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
                "it was left as it is. To have this run's rows instead, move it away and run again."
            )
        elif tally.unfinished and not done and path.exists():
            say(f"No row was answered, so {path} was left as it is.")
        else:
            try:
                has_more = before > done and not self._job.flags.overwrite
                self._replace(done, self._edits.lost or "had more answers" * has_more)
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

    def _replace(self, answered: int, lost: str) -> None:
        """The earlier file is kept under another name if the new one will lack some of it."""
        path, job, edits = self._path, self._job, self._edits
        has_source = bool(job.flags.known or edits.corrections)
        layout = self._layout(has_source)
        layout = written.store_lines(path.name, layout, self._lines(job.labelling, layout))
        output = self._output(has_source)
        if job.flags.explode:
            check_size(path, "--out", sum(1 for _ in output.rows()), len(output.columns))
        copy = None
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
        best = max(others, key=lambda at: len({rough_text(row[at]) for row in top}), default=None)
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

    def _with_inputs(self, labelling: Labelling) -> Iterator[tuple[int, Row, Cells]]:
        inputs = enumerate(self._job.table)
        for at, cells in labelling.rows():
            yield at, next(row for number, row in inputs if number == at), cells

    def _lines(self, labelling: Labelling, layout: Layout) -> Iterator[Line]:
        identify = written.identifier(layout, layout.inputs)
        for at, row, cells in self._with_inputs(labelling):
            state = CORRECTED if at in labelling.corrections else KNOWN * (cells.source == PERSON)
            for *answers, _, usd, _ in self._job.rows.lay_out(cells, has_source=False):
                yield Line(at, identify(row), state, usd, list(map(written.stored_form, answers)))

    def _output(self, has_source: bool) -> Output:
        job, table, edits = self._job, self._job.table, self._edits
        added = free_names(edits.added, set(table.columns))
        new = job.rows.new_columns(has_source, added)

        def rows() -> Iterator[Row]:
            for at, row, cells in self._with_inputs(job.labelling):
                cells = cells._replace(error=cells.error and in_flags(cells.error))
                lines = job.rows.lay_out(cells, has_source)
                for line, notes in itertools.zip_longest(lines, edits.notes.get(at, ())):
                    yield [*row, *(line or [None] * len(new)), *(notes or [None] * len(added))]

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
