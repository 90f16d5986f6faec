"""A table that has been read and checked, and what a writer is given."""

import contextlib
import pickle
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any, NamedTuple

from .limits import COLUMNS, Expansion, measure_row

Row = list[Any]

HIDDEN = "the row is hidden"
_POINTER_BYTES = 8  # What each place in a row counts toward the file's expansion.


def is_blank(cell: object) -> bool:
    return cell is None or (isinstance(cell, str) and not cell.strip())


def unique_names(header: Mapping[int, str], more_names: Mapping[int, str]) -> list[str]:
    """A column with no name becomes `column_3`, and a repeated name becomes `note_2`."""
    names: dict[str, None] = {}
    taken = set(header.values())
    for at, own in header.items():
        name = base = own or more_names.get(at) or f"column_{at + 1}"
        number = 1
        while name in names or (name != own and name in taken):
            number += 1
            name = f"{base}_{number}"
        names[name] = None
    return list(names)


class Record(NamedTuple):
    """A row, with a cell for each of the table's columns.

    Attributes:
        cells: The values, for an output.
        shown: The same cells as their owner sees them, for a prompt.
        reason: Why the row must not be sent, in words that can follow "since".
        earlier: The same cells as release 0.2.0 read them, to find the replies that it paid for.
    """

    cells: Row
    shown: Row
    reason: str | None
    earlier: Row


class Table(contextlib.ExitStack):
    """Rows in a temporary file, so that memory is constant and the input may change meanwhile.

    A reader sets `header` and calls `add` for each row. Use it with `with`.

    Args:
        source: The file that the rows come from. If it is given, they are held to the limits.

    Attributes:
        header: The names as the file has them. One may be empty, or be there twice.
        more_names: By position, the names of further columns, which exist if they have a value.
        notes: What the user should know about how the file was read.
        original: What the reader keeps, so that the writer of the same format can copy the input.
        needs_bom: Whether the input's owner needs a byte order mark to open UTF-8 text.
    """

    def __init__(self, source: Path | None = None) -> None:
        super().__init__()
        self.header: list[str] = []
        self.more_names: dict[int, str] = {}
        self.notes: list[str] = []
        self.original: object = None
        self.needs_bom = False
        self.last_row: Mapping[int, Any] = {}
        self._source, self._expansion = source, source and Expansion(source)
        self._file = self._temporary_file()
        self._count = self._places = 0
        self._filled: set[int] = set()

    def _temporary_file(self) -> IO[bytes]:
        file = tempfile.TemporaryFile()  # noqa: SIM115
        self.callback(discard, file)
        return file

    def copy_of(self, path: Path) -> IO[bytes]:
        """A copy that lasts as long as the table."""
        copy = self._temporary_file()
        with path.open("rb") as file:
            shutil.copyfileobj(file, copy)
        copy.flush()
        return copy

    def add(
        self,
        row: Row | dict[int, Any],
        where: str = "",
        shown: Mapping[int, Any] | None = None,
        reason: str | None = None,
        earlier: Mapping[int, Any] | None = None,
    ) -> None:
        """Cells go by position. `shown` and `earlier` need only those that differ from `row`."""
        cells = row if isinstance(row, dict) else dict(enumerate(row))
        self._filled.update(at for at, cell in cells.items() if not is_blank(cell))
        self._count += 1
        if self._expansion:
            if (width := max(len(self._filled), len(self.header))) > COLUMNS.most:
                raise COLUMNS.error(str(self._source))
            new_places, self._places = width * self._count - self._places, width * self._count
            self._expansion.add(measure_row(cells.values(), where) + new_places * _POINTER_BYTES)
        pickle.dump((cells, shown, reason, earlier), self._file)
        self.last_row = cells

    def finish(self) -> None:
        """Raise `OSError` now if the temporary folder has no room for the last rows."""
        self._file.flush()

    @property
    def columns(self) -> list[str]:
        """Names that are all different. A column with no name and no values is left out."""
        return unique_names(self._kept(), self.more_names)

    def _kept(self) -> dict[int, str]:
        named = {at: name for at, name in enumerate(self.header) if name.strip()}
        return {at: named.get(at, "") for at in sorted(self._filled | named.keys())}

    def __len__(self) -> int:
        return self._count

    def __iter__(self) -> Iterator[Row]:
        return (record.cells for record in self.records())

    def records(self) -> Iterator[Record]:
        """Only one pass over the rows can be under way."""
        kept = list(self._kept())
        self._file.seek(0)
        for _ in range(self._count):
            cells, shown, reason, earlier = pickle.load(self._file)
            row = list(map(cells.get, kept))
            shown = list(map((cells | shown).get, kept)) if shown else row
            earlier = list(map((cells | earlier).get, kept)) if earlier else row
            yield Record(row, shown, reason, earlier)


def discard(file: IO[bytes]) -> None:
    """Close a temporary file. A write that failed was reported then, and would fail again here."""
    with contextlib.suppress(OSError):
        file.close()


class Taken(NamedTuple):
    """An output's columns from `first` on are these rows of a table. `None` is an empty row."""

    first: int
    original: object
    rows: Sequence[int | None]


@dataclass(frozen=True)
class Output:
    """What to write.

    Attributes:
        rows: Starts a pass over the rows. A writer may make several.
        first_new: The columns from this position on hold a model's text, and not the user's.
        original: That of the `Table` which holds the columns before those.
        kinds: The Python type of a column's cells, for when it has none.
        users_last: This many columns at the end hold the user's own text again.
        taken: If it has no `original`, where a writer can find some columns' exact types.
    """

    columns: Sequence[str]
    rows: Callable[[], Iterator[Row]]
    first_new: int = 0
    original: object = None
    kinds: Mapping[str, type] = field(default_factory=dict)
    needs_bom: bool = False
    users_last: int = 0
    taken: Sequence[Taken] = ()
