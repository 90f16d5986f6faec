"""The cells that a table is matched on."""

import difflib
import json
from array import array
from collections.abc import Hashable, Iterable, Mapping, Sequence
from typing import Any

from ..._util.data import without_surrogates
from .._template import read_cell

MOST_COLUMNS = 50
NO_TEXT = -1

# JSON leaves these as they are, and some readers take them for the end of a line.
_LINE_ENDS = {code: f"\\u{code:04x}" for code in (0x85, 0x2028, 0x2029)}


class Texts:
    """The different rows of a table, each once. They are sorted, so its order changes nothing.

    Args:
        names: The columns that it is matched on.
        rows: Each row's cells in those columns.
        first_number: What an error calls the first row.

    Attributes:
        of_row: For each row, the position of its text, or `NO_TEXT` if its cells are all empty.
    """

    def __init__(
        self, names: Sequence[Hashable], rows: Iterable[Sequence[object]], first_number: int = 0
    ) -> None:
        self._names = list(map(str, names))
        read = [_read_row(row, names, at) for at, row in enumerate(rows, first_number)]
        self.cells = sorted(filter(any, set(read)))
        positions = {cells: at for at, cells in enumerate(self.cells)}
        self.of_row = array("i", (positions.get(cells, NO_TEXT) for cells in read))
        self.lines = [self._as_json(cells) for cells in self.cells]

    def __len__(self) -> int:
        return len(self.cells)

    def _as_json(self, cells: Sequence[str]) -> str:
        line = json.dumps(dict(zip(self._names, cells, strict=True)), ensure_ascii=False)
        return line if line.isascii() else line.translate(_LINE_ENDS)

    def rows_by_text(self) -> list[list[int]]:
        rows: list[list[int]] = [[] for _ in self.cells]
        for at, text in enumerate(self.of_row):
            if text != NO_TEXT:
                rows[text].append(at)
        return rows


def _read_row(row: Sequence[object], names: Sequence[Hashable], at: int) -> tuple[str, ...]:
    texts = []
    for cell, name in zip(row, names, strict=True):
        try:
            text, files = read_cell(cell, name)
            if files:
                raise ValueError(
                    f"Column {name!r} has an image or a document, and only text can be matched. "
                    "Match on other columns."
                )
        except ValueError as error:
            raise ValueError(f"Row {at}: {error}") from None
        texts.append(without_surrogates(text.strip()))
    return tuple(texts)


def read_on(on: Any, *, is_one_table: bool) -> list[tuple[Hashable, Hashable]]:
    """Each left column that `on` names, with its right column."""
    if isinstance(on, Mapping):
        pairs = list(on.items())
    elif isinstance(on, Iterable) and not isinstance(on, str | bytes):
        pairs = [(name, name) for name in on]
    else:
        pairs = [(on, on)]
    if not pairs or not all(isinstance(each, str | int) for pair in pairs for each in pair):
        raise TypeError(
            "on must be a column's name, a list of them, or a dict from each left column to its "
            f"right one, not {on!r:.80}."
        )
    pairs = list(dict.fromkeys(pairs))
    if len(pairs) > MOST_COLUMNS:
        raise ValueError(
            f"on has {len(pairs):,} columns, and the limit is {MOST_COLUMNS}. Keep those that tell "
            "one thing from another."
        )
    if is_one_table and any(left != right for left, right in pairs):
        raise ValueError(
            "on pairs two different columns, and there is only one table. To match one of its "
            "columns with another, give it as the right table too."
        )
    return pairs


def check_column(name: Hashable, columns: Sequence[Hashable], table: str) -> None:
    if (count := list(columns).count(name)) > 1:
        raise ValueError(
            f"on names {name!r}, and {count} columns of the {table} have that name. Rename or drop "
            "all but one of them."
        )
    if not count:
        folded = {str(each).strip().casefold(): each for each in columns}
        near = [folded[each] for each in difflib.get_close_matches(str(name).casefold(), folded)]
        advice = f"Did you mean {' or '.join(map(repr, near))}?"
        if not near:
            advice = f"It has {list(columns)!r:.400}."
        if table == "right table":
            advice += f' If the names differ, pass on={{{name!r}: "its name on the right"}}.'
        raise ValueError(f"on names the column {name!r:.80}, which the {table} lacks. {advice}")
