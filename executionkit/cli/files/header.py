"""Finding a table's header, from the columns that are wanted of it.

Titles above the header, empty rows, and columns with no name and no values are left out. A column
with no name becomes `column_3`, and a repeated name becomes `note_2`.
"""

import re
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

from ..status import BadInput
from .table import Row, is_blank, unique_names

SEARCHED_ROWS = 200
_MOST_TITLE_ROWS = 20
_UNNAMED = re.compile(r"column_\d+")
_NUMBER = re.compile(r"-?\d+([.,]\d+)?")


class Header(NamedTuple):
    """A row that may be the header.

    Attributes:
        at: Its position among the rows that were searched.
        found: How many of the wanted columns it has.
    """

    at: int
    names: list[str]
    found: int

    @property
    def width(self) -> int:
        return extent(self.names)

    @property
    def named(self) -> set[int]:
        return {at for at, name in enumerate(self.names) if name}


def plain_name(name: str) -> str:
    """A name without the differences that people do not mean: case, spaces and Unicode form."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().split())


def extent(row: Sequence[object]) -> int:
    """The number of cells up to the last one that has a value."""
    return next((at + 1 for at in reversed(range(len(row))) if not is_blank(row[at])), 0)


def find_header(rows: Sequence[Row], wanted: Sequence[str]) -> Header:
    """The row that has the most of the wanted columns. With none, it begins the widest rows."""
    headers = _as_headers(rows, wanted)
    most = max((each.found for each in headers), default=0)
    if not most:
        header = max(headers, key=lambda each: each.width, default=Header(0, [], 0))
        half = header.width / 2
        while header.at and len(headers[header.at - 1].named) > max(half, 1):
            header = headers[header.at - 1]
        return header
    # Lines such as "Filter:,text" describe the table, if its header comes straight after them.
    table = next((h for h in headers if h.width and not h.names[0].endswith(":")), headers[0])
    start = table.at if table.found == most else 0
    first, *later = (each for each in headers[start:] if each.found == most)
    return next((each for each in later if _is_title_of(first, each, rows)), first)


def _as_headers(rows: Sequence[Row], wanted: Sequence[str]) -> list[Header]:
    keys = {plain_name(name) for name in wanted}
    headers = []
    for at, row in enumerate(rows):
        names = ["" if cell is None else str(cell).strip() for cell in row]
        headers.append(Header(at, names, len(keys & set(map(plain_name, set(names))))))
    return headers


def has_any(header: Sequence[str], wanted: Sequence[str]) -> bool:
    """Whether a column is wanted, if only by a name that it is given, such as `note_2`."""
    names = unique_names(dict(enumerate(header)), {})
    keys = set(map(plain_name, wanted))
    return not keys.isdisjoint(map(plain_name, names)) or any(map(_UNNAMED.fullmatch, keys))


def _is_title_of(title: Header, header: Header, rows: Sequence[Row]) -> bool:
    """A title such as "Review", alone or with a date beside it, may be a column's name too."""
    if len(title.named) == 1 and starts_wider_table(header, rows):
        return True
    heads_rows = title.at + 1 < header.at and _count_filled(rows[title.at + 1]) > 1
    is_apart = not extent(rows[header.at - 1]) or len(header.named - title.named) > len(title.named)
    is_better = _names_more(header, title, rows) and not _begins_with_a_number(header.names)
    return is_better and is_apart and not heads_rows


def _names_more(later: Header, first: Header, rows: Sequence[Row]) -> bool:
    """Whether most rows below `later` have a value in a column that only it names."""
    only = later.named - first.named
    below = [row for row in rows[later.at + 1 :] if extent(row)]
    fitting = sum(any(not is_blank(row[at]) for at in only if at < len(row)) for row in below)
    return 2 * fitting > len(below)


def _begins_with_a_number(row: Row) -> bool:
    return bool(_NUMBER.fullmatch(_first_text(row)))


def _first_text(row: Row) -> str:
    return next((str(cell).strip() for cell in row if not is_blank(cell)), "")


def starts_wider_table(header: Header, rows: Sequence[Row]) -> bool:
    """Whether `header` is wider than every row above it, and the rows below have several cells."""
    below = [row for row in rows[header.at + 1 :] if extent(row)]
    is_wider = all(extent(row) < header.width for row in rows[: header.at])
    return is_wider and 2 * sum(len(row) > 1 for row in below) > len(below)


def check_header(
    header: Header, rows: Sequence[Row], numbers: Sequence[int], wanted: Sequence[str], where: str
) -> list[str]:
    """Refuse a header that has a table above it, or a rival below. Returns a note on any titles.

    `numbers` has the number of each row, as its owner counts.
    """
    number = numbers[header.at]
    if len(header.names) > 1 and (rival := _rival(header, rows, wanted)):
        raise BadInput(
            f"Rows {number:,} and {numbers[rival.at]:,} of {where} both have names from "
            "--prompt, in different columns, so either may be the header. Delete the rows that are "
            "empty or no part of your table, or put another of its columns in --prompt."
        )
    if (at := _wider_header_below(header, rows)) is not None:
        raise BadInput(
            f"The names in --prompt are in row {number:,} of {where}, which looks like a title "
            f"above the header in row {numbers[at]:,}. That has: {_listed(rows[at])}. Use those "
            f"names in --prompt. If row {number:,} is the header, give every column a name in it."
        )
    above = [row for row in rows[: header.at] if extent(row)]
    if not above:
        return []
    if _has_table_above(header, rows):
        raise BadInput(
            f"The names in --prompt are in row {number:,} of {where}, and what is above that row "
            f"looks like data. The first row has: {_listed(above[0])}. If that only describes the "
            "table, delete the rows above the header. If it is your header, use its names."
        )
    return [f"The header is row {number:,} of {where}. The rows above it are not read."]


def _rival(header: Header, rows: Sequence[Row], wanted: Sequence[str]) -> Header | None:
    """A later row that seems to begin a table, with the wanted columns in other places."""
    keys = set(map(plain_name, wanted))
    own, *below = _as_headers(rows, wanted)[header.at :]

    def places(row: Header) -> list[tuple[int, str]]:
        return [(at, key) for at, key in enumerate(map(plain_name, row.names)) if key in keys]

    later = [(each, places(each)) for each in below if each.found >= max(own.found, 1)]
    for each, found in later:
        # A value that is also a column's name, such as the kind "comment", tends to come again.
        is_data = _begins_with_a_number(each.names) or sum(n == found for _, n in later) > 1
        # pandas gives its first column no name.
        is_wider = each.named - own.named != {0} and _names_more(each, own, rows)
        # Lines such as "From,May" look just like the rows of a table of two columns.
        follows_pairs = own.width == 2 and each.at - own.at <= _MOST_TITLE_ROWS
        is_apart = is_wider or follows_pairs or _count_filled(rows[each.at - 1]) < 2
        if is_apart and not is_data and not set(places(own)) <= set(found):
            return each
    return None


def _wider_header_below(header: Header, rows: Sequence[Row]) -> int | None:
    """The row that begins a wider table, if `header` seems to be only a line above that."""
    wider = [at for at in range(header.at + 1, len(rows)) if extent(rows[at]) > header.width]
    if len(wider) < 2 or _begins_with_a_number(rows[wider[0]]):
        return None
    at = wider[0]
    # In a text file of one column, a separator is part of the text.
    is_far_wider = len(header.names) > 1 and extent(rows[at]) > 2 * header.width
    is_table = 2 * len(wider) > sum(bool(extent(row)) for row in rows[at:])
    return at if is_table and (is_far_wider or not extent(rows[at - 1])) else None


def _has_table_above(header: Header, rows: Sequence[Row]) -> bool:
    """Whether the rows above are more than a title and a few lines that describe the table."""
    sizes = [0 if _is_remark(row) else _count_filled(row) for row in rows[: header.at]]
    full = max(_count_filled(header.names), 2)
    is_adjacent = extent(rows[header.at - 1]) >= max(header.width, 2)
    return (
        sizes[-1] >= full
        or sum(size >= full for size in sizes) > 1
        or sum(size > 2 for size in sizes) > 2
        or sum(map(bool, sizes)) > _MOST_TITLE_ROWS
        # In a table of one column, only an empty row parts the titles from the values.
        or (header.width == 1 and len(sizes) > 1 and all(sizes[-2:]))
        or (is_adjacent and any(map(_NUMBER.fullmatch, header.names)))
    )


def _is_remark(row: Row) -> bool:
    """Whether it is like "# Exported in May" or "Filter:,open"."""
    first = _first_text(row)
    return first.startswith("# ") or first.endswith(":")


def _count_filled(row: Sequence[object]) -> int:
    return sum(not is_blank(cell) for cell in row)


def find_column(names: Sequence[str], wanted: str) -> int | None:
    """The position of a column. An exact name wins over one in another case."""
    found = [at for at, name in enumerate(names) if name == wanted]
    found = found or [at for at, name in enumerate(names) if plain_name(name) == plain_name(wanted)]
    if len(found) > 1:
        raise BadInput(
            f"{{{wanted}}} in --prompt fits {len(found)} columns: "
            f"{', '.join(f'{names[at]!r} (column {at + 1})' for at in found)}. "
            "Give them different names in the file."
        )
    return found[0] if found else None


def _listed(row: Row) -> str:
    return ", ".join(f"{cell!s:.40}" for cell in row[:20] if not is_blank(cell))
