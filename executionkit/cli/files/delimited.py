"""CSV and TSV."""

import codecs
import contextlib
import csv
import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

from ..status import BadInput
from .header import (
    SEARCHED_ROWS,
    Header,
    check_header,
    extent,
    find_column,
    find_header,
    has_any,
    starts_wider_table,
)
from .limits import CELL, COLUMNS
from .table import Output, Row, Table
from .text import as_text, read_lines

_SEARCHED_CHARACTERS = 1_000_000
_SEPARATORS = ",;\t|"
_NO_SEPARATOR = "\uffff"  # Unicode keeps this out of text.
_SEP_LINE = re.compile(r'"?sep=(.)"?[,;\t| ]*[\r\n]*', re.IGNORECASE)
# Such as -1,250.50, -$5, +3.5% or -12,50 EUR. None of them can call a function or name a cell.
_AMOUNT = re.compile(
    r"[-+] ?[$\xa3\xa5\u20a0-\u20c0]? ?\.?\d[\d.,'\u2019 \xa0\u202f]*(?:[eE][-+]?\d+)?"
    r"(?:[%$\xa3\xa5\u20a0-\u20c0]|(?<= )[A-Z]{3})?"
)
_FORMULA_STARTS = ("=", "+", "-", "@", "\t", "\r")


class _Layout(NamedTuple):
    """The top of a file, as one separator splits it.

    Attributes:
        last_lines: The number of the line on which each of `rows` ends.
    """

    separator: str
    has_spaces: bool
    header: Header
    rows: list[Row]
    last_lines: list[int]


def read(path: Path, wanted: Sequence[str], encoding: str, table: Table) -> None:
    csv.field_size_limit(CELL.most)  # Without it, one unclosed quote would fill the memory.
    with contextlib.closing(read_lines(path, encoding, table)) as lines:
        top = _first_lines(lines)
        separators = _SEPARATORS
        if top and (stated := _SEP_LINE.fullmatch(top[0])):
            separators, top[0] = stated[1], "\n"
        layout = _choose([_split(top, each, wanted) for each in separators])
        header = layout.header
        table.header = header.names
        if len(header.names) > COLUMNS.most:
            raise COLUMNS.error(str(path))
        if not (layout.rows and has_any(header.names, wanted)):
            return
        rows = _with_whole_titles(layout, top)
        table.notes += check_header(header, rows, range(1, len(rows) + 1), wanted, str(path))
        skipped = layout.last_lines[header.at]
        records = _records(itertools.chain(top[skipped:], lines), skipped, layout, path)
        ends_in_wanted = any(find_column(header.names, each) == header.width - 1 for each in wanted)
        for number, row in _checked(records, header, ends_in_wanted, path):
            table.add(row, f"Line {number:,} of {path}")


def _first_lines(lines: Iterator[str]) -> list[str]:
    top, size = [], 0
    for line in itertools.islice(lines, SEARCHED_ROWS):
        top.append(line)
        if (size := size + len(line)) > _SEARCHED_CHARACTERS:
            break
    return top


def _with_whole_titles(layout: _Layout, top: list[str]) -> list[Row]:
    """The rows, with one cell for a line such as "Reviews, March", whose comma parts no cells."""
    rows = list(layout.rows)
    for at in range(0 if layout.has_spaces else layout.header.at):
        line = top[layout.last_lines[at] - 1]
        if 0 < extent(rows[at]) - 1 <= line.count(f"{layout.separator} "):
            rows[at] = [line.strip()]
    return rows


def _split(top: list[str], separator: str, wanted: Sequence[str]) -> _Layout:
    reader = csv.reader(top, delimiter=separator, skipinitialspace=True)
    rows, last_lines = [], []
    with contextlib.suppress(csv.Error):  # The reading that follows reports it, with its line.
        for row in reader:
            rows.append(row)
            last_lines.append(reader.line_num)
    header = find_header(rows, wanted)
    line = top[last_lines[header.at] - 1] if rows else ""
    has_spaces = 0 < header.width - 1 <= line.count(f"{separator} ")
    return _Layout(separator, has_spaces, header, rows, last_lines)


def _choose(layouts: list[_Layout]) -> _Layout:
    """Of those that show the most wanted columns, the one whose header comes first."""
    most = max(each.header.found for each in layouts)
    widest_first = sorted(layouts, key=lambda each: -len(each.header.names))
    fitting = [each for each in widest_first if each.header.found == most]
    best = min(fitting, key=lambda each: each.last_lines[each.header.at]) if most else fitting[0]
    if best.header.width == 1:  # It may be a title.
        best = next((each for each in fitting if starts_wider_table(each.header, each.rows)), best)
    # In a file of one column, a comma or a semicolon is part of the text.
    return best._replace(separator=_NO_SEPARATOR) if len(best.header.names) == 1 else best


def _records(
    lines: Iterable[str], skipped: int, layout: _Layout, path: Path
) -> Iterator[tuple[int, Row]]:
    """Each row, and the number of the line on which it begins."""
    last_line = ""
    reader = csv.reader(
        (last_line := line for line in lines),
        delimiter=layout.separator,
        skipinitialspace=layout.has_spaces,
        strict=True,
    )
    while True:
        number = skipped + reader.line_num + 1
        try:
            row = next(reader)
        except StopIteration:
            return
        except csv.Error as error:
            if "field limit" in str(error):
                raise CELL.error(
                    f"A cell on line {number:,} of {path}, or an unclosed quote,"
                ) from None
            is_in_one_line = "expected after" in str(error) and skipped + reader.line_num == number
            if not (is_in_one_line and layout.separator in ("\t", _NO_SEPARATOR)):
                fault = (
                    "text after its closing quote"
                    if is_in_one_line
                    else "a quote that is not closed"
                )
                raise _quote_error(fault, number, path) from None
            # Such files are often written with no quoting, and a text may begin with a quote.
            row = last_line.rstrip("\r\n").split(layout.separator)
        if layout.separator == "\t" and _hides_rows(row):
            raise _quote_error("a quote that takes in the rows below it", number, path)
        yield number, row


def _hides_rows(row: Row) -> bool:
    """Whether the row is several lines that each have all the columns, joined by stray quotes."""
    lines = "\t".join(row).split("\n")
    is_whole = (each.count("\t") == len(row) - 1 and not each.startswith("\t") for each in lines)
    return min(len(lines), len(row)) > 1 and all(is_whole)


def _quote_error(fault: str, line: int, path: Path) -> BadInput:
    return BadInput(
        f"A cell on line {line:,} of {path} has {fault}. Put the whole cell in quotes, and double "
        'each quote inside it, as in "a ""fine"" day".'
    )


def _checked(
    records: Iterable[tuple[int, Row]], header: Header, ends_in_wanted: bool, path: Path
) -> Iterator[tuple[int, Row]]:
    """The rows that are not empty. A ragged one is refused, since its cells may have moved."""
    least, most = header.width, len(header.names)
    first: tuple[int, int] | None = None
    for number, row in records:
        if not (filled := extent(row)):
            continue
        first = first or (number, len(row))
        is_ragged = len(row) < least or filled > most
        # An extra empty cell may be the last column's, moved by a separator inside some text.
        if not (is_ragged or ends_in_wanted) and max(len(row), most) != max(first[1], most):
            is_ragged = True
            number, count = first if first[1] > len(row) else (number, len(row))
        else:
            count = len(row)
        if is_ragged:
            remedy = (
                "Add the missing cells, or if a text holds a line break, put it in quotes."
                if count < least
                else "If a text holds the separator, put it in quotes."
            )
            raise BadInput(
                f"Line {number:,} of {path} has {count} cell{'s' * (count != 1)}, and the header "
                f"has {least}. {remedy} If the line is no part of the table, delete it."
            )
        yield number, row


def write(file: IO[bytes], output: Output, separator: str) -> None:
    file.write(codecs.BOM_UTF8 * output.needs_bom)
    writer = csv.writer(codecs.getwriter("utf-8")(file, "backslashreplace"), delimiter=separator)
    writer.writerow(output.columns)
    from_model = slice(output.first_new, len(output.columns) - output.users_last)
    for row in output.rows():
        texts = list(map(as_text, row))
        texts[from_model] = map(_never_a_formula, texts[from_model])
        writer.writerow(texts)


def _never_a_formula(text: str) -> str:
    """A spreadsheet takes a cell that begins with an apostrophe for text."""
    is_formula = text.lstrip(" ").startswith(_FORMULA_STARTS) and not _AMOUNT.fullmatch(text)
    return f"'{text}" if is_formula else text
