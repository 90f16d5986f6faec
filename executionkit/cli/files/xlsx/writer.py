"""Writing an Excel workbook."""

import contextlib
import datetime
import itertools
import math
import re
from decimal import Decimal
from typing import IO, Any

import openpyxl
from openpyxl.cell import WriteOnlyCell

from ..table import Output, Row
from ..text import as_text, as_utf8, fits_a_float
from .copy import Original, write_copy

_MARKUP_BYTES = 80  # Around a cell's value.
_MAX_CELL_UNITS = 32_767
_NEEDS_ESCAPE = re.compile(r"[\x00-\x08\x0b-\x1f\ufffe\uffff]|_(?=x[0-9A-Fa-f]{4}_)")
_LONGEST_ESCAPE = len("_x0000_")


def write(file: IO[bytes], output: Output) -> None:
    """A text that is too long for a cell goes on in further columns, such as `answer (2)`."""
    original = output.original if isinstance(output.original, Original) else None
    first = output.first_new if original else 0
    widths, size = [1] * (len(output.columns) - first), 0
    for row in output.rows():
        for at, pieces in enumerate(map(_pieces, row[first:])):
            widths[at] = max(widths[at], len(pieces))
            size += sum(len(str(each)) + _MARKUP_BYTES for each in pieces)
    names = [
        _escape(f"{name} ({part + 1})" if part else name)
        for name, width in zip(output.columns[first:], widths, strict=True)
        for part in range(width)
    ]
    rows = (_spread(row[first:], widths) for row in output.rows())
    if original:
        write_copy(file, original, names, (list(map(_without_date, row)) for row in rows), size)
        return
    book = openpyxl.Workbook(write_only=True)
    sheet = book.create_sheet("Sheet1")
    try:
        for row in itertools.chain([names], rows):
            sheet.append([_cell(sheet, each) for each in row])
        book.save(file)
    except Exception as error:
        _abandon(sheet)
        if type(error).__name__ == "SerialisationError":  # With lxml, this is a full disk.
            raise OSError(str(error)) from None
        raise


def _without_date(cell: object) -> object:
    """A date needs a number format, and a copy has only the input's."""
    is_date = isinstance(cell, datetime.date | datetime.time | datetime.timedelta)
    return as_text(cell).removesuffix("T00:00:00") if is_date else cell


def _abandon(sheet: Any) -> None:
    """openpyxl would try to finish the sheet at exit, and print the error that was reported."""
    for unfinished in filter(None, (sheet._rows, sheet._writer)):
        with contextlib.suppress(Exception):
            unfinished.close()


def _spread(row: Row, widths: list[int]) -> Row:
    cells: Row = []
    for cell, width in zip(row, widths, strict=True):
        cells += itertools.islice(itertools.chain(_pieces(cell), itertools.repeat(None)), width)
    return cells


def _cell(sheet: Any, value: Any) -> Any:
    if not isinstance(value, str):
        return value
    cell = WriteOnlyCell(sheet, value)
    cell.data_type = "s"  # openpyxl takes "=1+1" for a formula, and "#N/A" for an error.
    return cell


def _pieces(cell: object) -> list[Any]:
    if _has_own_type(cell):
        return [None if cell != cell else cell]
    text = as_utf8(as_text(cell)).decode()
    if _fits(whole := _escape(text)):
        return [whole]
    pieces = []
    while text:
        size = _MAX_CELL_UNITS
        while not _fits(piece := _escape(text[:size])):
            size = max(size // 2, _MAX_CELL_UNITS // _LONGEST_ESCAPE)
        pieces.append(piece)
        text = text[size:]
    return pieces


def _has_own_type(cell: object) -> bool:
    """Whether a spreadsheet holds this exactly, as something other than text."""
    match cell:
        case int() | Decimal():
            return fits_a_float(cell)
        case float():
            return not math.isinf(cell)
        case datetime.date() | datetime.time():
            return getattr(cell, "tzinfo", None) is None and getattr(cell, "year", 1900) >= 1900
    return cell is None or isinstance(cell, datetime.timedelta)


def _escape(text: str) -> str:
    """Excel's own form for the characters that XML cannot hold."""
    return _NEEDS_ESCAPE.sub(lambda match: f"_x{ord(match[0]):04X}_", text)


def _fits(text: str) -> bool:
    return len(text.encode("utf-16-le")) <= 2 * _MAX_CELL_UNITS  # Excel counts an emoji as two.
