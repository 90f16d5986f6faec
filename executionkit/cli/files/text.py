"""Reading the lines of a text file, and giving any cell as text."""

import base64
import codecs
import datetime
import io
import json
import re
from collections.abc import Callable, Generator, Mapping
from decimal import Decimal
from pathlib import Path

from ..status import BadInput, WrongEncoding
from .limits import ROW, VALUES
from .table import Table

_STARTS_OF_VALUES = ",;|\t[{"
_QUOTED = re.compile(r'"[^"\\]*+(?:\\.[^"\\]*+)*+"')


def read_lines(path: Path, encoding: str, table: Table) -> Generator[str, None, None]:
    """Each line with its own end, which is that of Unix, Windows or an old Mac."""
    count = 0
    try:
        with path.open("rb") as data, io.TextIOWrapper(data, encoding, newline="") as file:
            # Excel takes a CSV with no mark to be in the machine's own encoding.
            is_utf8 = codecs.lookup(encoding).name in ("utf-8", "utf-8-sig", "ascii")
            table.needs_bom = not is_utf8 or data.peek().startswith(codecs.BOM_UTF8)
            while line := file.readline(ROW.most + 1):
                if len(line) > VALUES.most:
                    _check_long_line(line, f"Line {count + 1:,} of {path}")
                yield line if count else line.removeprefix("\ufeff")
                count += 1
    except LookupError:
        raise BadInput(
            f"--encoding {encoding} is not a text encoding. Some are utf-8, cp1252 and utf-16."
        ) from None
    except UnicodeError as error:
        where = ""
        if isinstance(error, UnicodeDecodeError):  # Its bytes begin in the line being read.
            count += error.object[: error.start].count(b"\n")
            where = f": line {count + 1:,} has the byte 0x{error.object[error.start]:02x}"
        raise WrongEncoding(f"{path} is not {encoding.removesuffix('-sig')} text{where}.") from None


def _check_long_line(line: str, where: str) -> None:
    """Parsed, a line of many short values would take far more memory than its text does."""
    if len(line) > ROW.most:
        raise ROW.error(where)
    if sum(map(line.count, _STARTS_OF_VALUES)) > VALUES.most:
        bare, texts = _QUOTED.subn("", line, 2 * VALUES.most)  # A value may have a name.
        if texts == 2 * VALUES.most or sum(map(bare.count, _STARTS_OF_VALUES)) > VALUES.most:
            raise VALUES.error(where)


def as_text(cell: object) -> str:
    match cell:
        case None:
            return ""
        case str():
            return cell
        case bool() | list() | tuple() | Mapping():
            return as_json(cell)
        case bytes():
            return base64.b64encode(cell).decode()
        case datetime.date() | datetime.time():
            return cell.isoformat()
        case datetime.timedelta():
            return _as_hours(cell)
        case float() | Decimal() if "e-" in (text := str(cell).lower()):
            number = Decimal(text)  # Its own text for 0.00000012 is 1.2E-7.
            return f"{number:f}" if number.adjusted() > -40 else str(cell)
    return str(cell)


def _as_hours(duration: datetime.timedelta) -> str:
    """Such as 26:30:00, which a spreadsheet reads as a duration."""
    hours, rest = divmod(abs(duration), datetime.timedelta(hours=1))
    minutes_and_seconds = str(rest).rpartition(" ")[2].partition(":")[2]
    return f"{'-' * (duration.days < 0)}{hours}:{minutes_and_seconds}"


def as_json(cell: object, decimal: Callable[[Decimal], str] = as_text) -> str:
    """Unlike `json.dumps`, this writes a `Decimal` as a number with all its digits."""
    match cell:
        case Mapping():
            pairs = (f"{as_json(str(k))}: {as_json(value, decimal)}" for k, value in cell.items())
            return f"{{{', '.join(pairs)}}}"
        case list() | tuple():
            return f"[{', '.join([as_json(each, decimal) for each in cell])}]"
        case Decimal():
            return decimal(cell)
        case float() if cell - cell != 0:  # JSON has no NaN and no infinity.
            return "null" if cell != cell else f'"{cell}"'
        case None | str() | int() | float():
            return json.dumps(cell, ensure_ascii=False)
    return as_json(as_text(cell))


def as_utf8(text: str) -> bytes:
    """Half of a surrogate pair has no UTF-8 form, so it is written as its JSON escape."""
    return text.encode(errors="backslashreplace")


def fits_a_float(number: int | Decimal) -> bool:
    """Whether it keeps every digit as a float. A spreadsheet keeps 15."""
    return Decimal(f"{float(Decimal(number)):.15g}") == number
