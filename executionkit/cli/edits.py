"""What a person has changed in an output since a run wrote it.

A correction changes only its own row, and not equal rows. Under `--explode`, a row has several
lines. If one is changed, added or deleted, all the row's lines stay as the person left them. If
whole rows are missing too, the file counts as filtered, and the missing lines come back. A note in
an added column stays with its line, or gets a row of its own if that line is gone.
"""

import itertools
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..tables._rows import CLASSIFIER, MODEL, PERSON, Cells
from .disk import temporary_database
from .files.resaved import is_unchanged, may_be_same_amount, plain_text
from .files.table import Row, Table, is_blank
from .pairing import Entry, Pairing
from .written import (
    CORRECTED,
    GUESSED,
    KNOWN,
    Identity,
    Layout,
    Line,
    hash_of,
    identifier,
    is_hashed,
    positions,
    stored_form,
)

_WORD = re.compile(r"[^\W\deE]")  # An E is part of a number such as 3E-05.
_FULL_CELL = 4000  # Characters. The least that a workbook's cell has if a text goes on in another.
_OTHER_SOURCES = (CLASSIFIER, 0), (MODEL, GUESSED)
_MISSING = ...  # A cell of a column that was deleted.


class Unmatched(Exception):
    """The file has a person's work, and which row it belongs to cannot be told."""


@dataclass
class Edits:
    """A person's work, by the position of its row in today's input.

    Attributes:
        added: The names of the added columns.
        notes: The cells of those columns, for each line that has any, after a hash of its answer.
        answered: How many of the file's rows have an answer.
        emptied: The rows whose answer was deleted. They get the model's answer again.
        lost: What the file has that the next output will not, in words that follow its name.
        changed: How many rows have another answer than was written.
        is_from_other_run: Whether its dollars or sources show that another run wrote it.
    """

    corrections: dict[int, Cells] = field(default_factory=dict)
    added: list[str] = field(default_factory=list)
    notes: dict[int, list[tuple[int, Row]]] = field(default_factory=dict)
    answered: int = 0
    emptied: list[int] = field(default_factory=list)
    lost: str | None = None
    changed: int = 0
    is_from_other_run: bool = False


class _Found(NamedTuple):
    """A row of the edited file.

    Attributes:
        name: Says which row it is, at the start of a sentence.
        has_remark: Whether a person has typed words in the agreement or the dollars.
    """

    name: str
    rough: int
    answers: Row
    source: str
    usd: str
    has_error: bool
    has_remark: bool
    notes: Row

    @property
    def is_answered(self) -> bool:
        return not all(each is _MISSING or is_blank(each) for each in self.answers)

    @property
    def has_notes(self) -> bool:
        return not all(map(is_blank, self.notes))

    def differs_from(self, line: Line) -> bool:
        cells = zip(self.answers, line.answers, strict=True)
        return any(cell is not _MISSING and stored_form(cell) != was for cell, was in cells)

    def is_persons(self, line: Line) -> bool:
        """Whether it was corrected before, or a person has marked it as checked."""
        return line.state == CORRECTED or (self.source == PERSON and line.state != KNOWN)


# The lines of one input row. A line that was deleted or added has `None` on one side.
_Group = list[tuple[_Found | None, Line | None]]


class EditFinder:
    """Compares a file with the lines that were written in it.

    Args:
        is_replayed: Whether nothing was stored, and the lines are made from the journal's replies.
    """

    def __init__(self, file: Table, layout: Layout, *, is_replayed: bool = False) -> None:
        self._file, self._layout, self._is_replayed = file, layout, is_replayed
        columns = file.columns
        ours = [*layout.inputs, *layout.answers, *layout.others]
        # A workbook has the rest of a long text in `answer (2)` and so on.
        self._pieces: defaultdict[str, list[int]] = defaultdict(list)
        for at, name in enumerate(columns):
            found = re.fullmatch(r"(.+) \(\d+\)", name)
            if found and name not in ours and found[1] in ours and found[1] in columns:
                first = columns.index(found[1])
                if all(len(str(row[first])) >= _FULL_CELL for row in file if not is_blank(row[at])):
                    self._pieces[found[1]].append(at)
        taken = {*positions(columns, ours), *(at for n in ours for at in self._pieces[n])}
        self._added = [at for at in range(len(columns)) if at not in taken]
        self._edits = Edits(added=[columns[at] for at in self._added])
        self._lacks_rows = False
        self._same_dollars = Counter[bool]()
        self._replayed = 0  # The rows whose replayed answer cost what the file says.

    def find(self, lines: Callable[[], Iterator[Line]], table: Table) -> Edits:
        """Raises `Unmatched` if the work cannot all be carried over to the rows of `table`."""
        written = ((each.identity, hash_of(each.answers), each) for each in lines())
        # Under --explode, deleting a line moves another line of the same row into its place.
        how = {"by_place": not self._layout.explode, "by_id": bool(self._layout.id)}
        with temporary_database() as db:
            pairing = Pairing(db, self._read_file(), written, **how)
            groups = dict(self._touched(pairing))
            in_doubt = {line.row for _, line in pairing.in_doubt()}
        self._edits.is_from_other_run |= self._same_dollars[False] > self._same_dollars[True]
        if self._lacks_rows:
            groups = {row: _before_filtering(each) for row, each in groups.items()}
        # A spreadsheet writes all its dates in one order.
        changed = min((_changed(groups, day_first=each) for each in (False, True)), key=len)
        self._edits.changed = len(changed)
        corrected = {
            row for row, each in groups.items() if self._is_corrected(each, row in changed)
        }
        noted = {row for row, each in groups.items() if any(f and f.has_notes for f, _ in each)}
        emptied = {row for row in changed if not any(f and f.is_answered for f, _ in groups[row])}
        places = self._places_today(corrected | noted | emptied, lines(), table)
        self._edits.emptied = [places[row] for row in emptied & places.keys()]
        for row in sorted(corrected | noted):
            pairs = [(found, line) for found, line in groups[row] if found]
            if row not in places:
                raise Unmatched(
                    f"{pairs[0][0].name} has your work, and the input no longer has that row. Put "
                    "it back in the input, or delete it here."
                )
            if row in in_doubt:
                raise Unmatched(
                    f"{pairs[0][0].name} has your work, but saving has rounded the number or the "
                    "time that told it from another row. Type that cell in full again, as text."
                )
            if row in corrected:
                kept = [_as_corrected(*each) for each in pairs]
                usd = next(line.usd for _, line in groups[row] if line)
                self._edits.corrections[places[row]] = Cells(kept, PERSON, usd=usd)
                forms = [list(map(stored_form, each)) for each in kept]
            else:
                forms = [line.answers if line else [] for _, line in pairs]
            if row in noted:
                notes = zip(forms, (found for found, _ in pairs), strict=True)
                self._edits.notes[places[row]] = [
                    (hash_of(a), f.notes) for a, f in notes if f.has_notes
                ]
        return self._edits

    def _read_file(self) -> Iterator[Entry]:
        layout, columns = self._layout, self._file.columns
        identify, answers = identifier(layout, columns), positions(columns, layout.answers)
        *source, agreement, usd, error = positions(columns, layout.others)
        [shown] = positions(columns, layout.in_prompt[:1])

        def cell(row: Row, at: int | None, name: str = "") -> Any:
            if at is None:
                return _MISSING if name else None
            rest = [row[each] for each in self._pieces[name] if row[each] is not None]
            return "".join(map(str, [row[at], *rest])) if rest else row[at]

        for number, row in enumerate(self._file, 1):
            identity = identify(row)
            found = _Found(
                f"Row {number:,} below the header ({plain_text(cell(row, shown))[:60]!r})",
                identity.rough,
                [cell(row, at, name) for at, name in zip(answers, layout.answers, strict=True)],
                "".join(plain_text(cell(row, at)).lower() for at in source),
                plain_text(cell(row, usd)),
                not is_blank(cell(row, error)),
                any(_WORD.search(plain_text(cell(row, at))) for at in (agreement, usd)),
                [row[at] for at in self._added],
            )
            yield identity, hash_of(map(stored_form, found.answers)), found

    def _touched(self, pairing: Pairing) -> Iterator[tuple[int, _Group]]:
        """The rows that may have a person's work in them."""
        added: defaultdict[int, _Group] = defaultdict(list)
        strays, deleted = [], Counter[tuple[str, ...]]()
        for found, equal in pairing.left_over():
            if equal and self._layout.explode:
                added[equal.row].append((found, None))
            else:
                strays.append(found)
        for row, pairs in itertools.groupby(pairing.by_right(), lambda pair: pair[1].row):
            group: _Group = [*pairs, *added.get(row, ())]
            self._edits.answered += any(found and found.is_answered for found, _ in group)
            if not any(found for found, _ in group):
                deleted.update(tuple(line.answers) for _, line in group if line)
            elif sum(self._needs_a_look(*pair) for pair in group):
                yield row, group
        if deleted and not self._is_replayed:
            self._lacks_rows, self._edits.lost = True, "lacked some rows, which are back"
        for found in strays:
            answers = tuple(map(stored_form, found.answers))
            deleted[answers] -= 1
            is_plain = self._is_replayed or deleted[answers] >= 0 or not found.is_answered
            if found.has_notes or found.source == PERSON or not is_plain:
                raise Unmatched(
                    f"{found.name} is none of the rows that were written there. Undo the "
                    "changes to its cells from the input, or delete it. New rows go in the input."
                )
            self._edits.lost = "had rows that the input lacks"

    def _needs_a_look(self, found: _Found | None, line: Line | None) -> bool:
        if not (found and line):
            return True
        if found.rough != Identity(*line.identity).rough:
            self._edits.lost = "had changes in the input's columns, which come from the input"
        if found.has_remark or (found.has_error and any(line.answers) and not self._is_replayed):
            self._edits.lost = "had remarks in the run's own columns, and not in one that you added"
        # A guess costs nothing in any run, so its dollars cannot tell two runs apart.
        self._edits.is_from_other_run |= (found.source, line.state) in _OTHER_SOURCES
        self._same_dollars[is_same := may_be_same_amount(line.usd, found.usd)] += bool(line.usd)
        self._replayed += any(line.answers) and is_same
        return found.is_persons(line) or found.has_notes or found.differs_from(line)

    def _is_corrected(self, group: _Group, is_changed: bool) -> bool:
        pairs = [(found, line) for found, line in group if found and line]
        if not any(found and found.is_answered for found, _ in group):
            return False
        if self._is_replayed and is_changed:
            is_same_run = all(may_be_same_amount(line.usd, found.usd) for found, line in pairs)
            is_same_job = 2 * self._replayed >= self._edits.answered
            is_told = is_same_job and is_same_run and not any(line.state for _, line in pairs)
            if not (is_told or any(found.has_error for found, _ in pairs)):
                self._edits.lost = "had answers that this job did not give"
                return False
        is_corrected = is_changed or any(found.is_persons(line) for found, line in pairs)
        if not is_corrected and any(found.differs_from(line) for found, line in pairs):
            self._edits.lost = "had answers in another format, which were not taken as corrections"
        return is_corrected

    def _places_today(self, rows: set[int], lines: Iterator[Line], table: Table) -> dict[int, int]:
        """Where these rows of the earlier input are in `table`."""
        if not rows:
            return {}
        firsts = (next(each) for _, each in itertools.groupby(lines, lambda line: line.row))
        identify = identifier(self._layout, table.columns)
        then = ((each.identity, 0, each.row) for each in firsts)
        now = ((identify(row), 0, at) for at, row in enumerate(table))
        with temporary_database() as db:
            pairs = Pairing(db, then, now).by_right()
            return {row: at for row, at in pairs if row in rows}


def _before_filtering(group: _Group) -> _Group:
    """Where whole rows are gone, missing lines were filtered out too, and are no correction."""
    left: _Group = [(found, line) for found, line in group if found]
    if len(left) < len(group):
        for found, line in left:
            if found and (not line or found.is_persons(line) or found.differs_from(line)):
                raise Unmatched(
                    f"{found.name} is corrected, and other lines of its row seem to be filtered "
                    "out. Save the file with all its rows."
                )
    return left


def _changed(groups: dict[int, _Group], *, day_first: bool) -> set[int]:
    def is_same(found: _Found | None, line: Line | None) -> bool:
        cells = zip(line.answers, found.answers, strict=True) if found and line else None
        return cells is not None and all(_is_same(*each, day_first) for each in cells)

    return {row for row, group in groups.items() if not all(itertools.starmap(is_same, group))}


def _is_same(written: str, cell: object, day_first: bool) -> bool:
    return cell is _MISSING or is_unchanged(written, stored_form(cell), day_first=day_first)


def _as_corrected(found: _Found, line: Line | None) -> Row:
    """The cells, with what a spreadsheet did to the ones that the person left alone undone."""
    cells = []
    for cell, written in itertools.zip_longest(found.answers, line.answers if line else ()):
        is_kept = written and not is_hashed(written) and (cell is _MISSING or isinstance(cell, str))
        if is_kept and _is_same(written, cell, False) and _is_same(written, cell, True):
            cell = cell if stored_form(cell) == written else written
        cells.append(None if cell is _MISSING or is_blank(cell) else cell)
    return cells
