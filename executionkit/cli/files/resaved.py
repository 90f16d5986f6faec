"""Telling what a person changed in a cell from what a spreadsheet does to it when it saves."""

import contextlib
import datetime
import json
import re
import warnings
from decimal import Decimal
from typing import Any, get_origin

from .text import as_text

_COMPARED = 10_000  # Characters. A spreadsheet cuts a long text.
_DATE = re.compile(r"(\d{1,4})[-/.](\d\d?)[-/.](\d{1,4})(?:[ T](\d\d?):(\d\d).{,30})?")
_NUMBER = re.compile(r"[-+]?(?:\d+\.?\d*|\.\d+)(?:[eE][-+]?\d{1,3})?")
_RANGE = re.compile(r"\d{1,4}[-/]\d{1,4}")
_AROUND_NUMBER = re.compile(r"[\s$\xa3\xa5\u20a0-\u20c0%]")
_MAY_BE_DATE = re.compile(r"(?=.*\d)(?=.*\w[-/.: ]\w)[\w:/., +-]{3,40}")
_SHOWN_DIGITS = 9  # A spreadsheet leaves at least this many of a fraction, and 15 of an id.
_LEAP_YEAR = datetime.datetime(2000, 1, 1)


def plain_text(cell: object) -> str:
    text = "" if cell != cell else " ".join(as_text(cell).split())
    return text.lower() if text in ("TRUE", "True", "FALSE", "False") else text


def rough_text(text: str) -> str:
    """A form of `plain_text` that saving seldom changes. It is too rough to compare answers."""
    text = text[:_COMPARED]
    if found := _DATE.fullmatch(text):
        *day, hour, minute = (int(each or 0) for each in found.groups())
        return f"{sorted(each % 100 for each in day)} {hour % 12}:{minute}"
    if len(text) < 40 and _NUMBER.fullmatch(text):
        number = float(text)
        digits = 6 if abs(number) >= 1e11 else 11 if number.is_integer() else 8
        return f"{number:.{digits}g}"
    return text


def is_unchanged(written: str, found: str, *, day_first: bool) -> bool:
    """Whether saving alone may have made one `plain_text` of the other."""
    if written.removeprefix("'") == found.removeprefix("'"):
        return True
    if re.match(r"0\d+\Z", found):  # A spreadsheet drops the zeros before a number, and adds none.
        return False
    if (before := _numbers(written)) and (after := _numbers(found)):
        digits = len(after[0].normalize().as_tuple().digits)
        is_rounded = "e" in found.lower() or digits >= (_SHOWN_DIGITS if "." in found else 14)
        return any(a == b or (is_rounded and _rounds_to(a, b)) for a in before for b in after)
    if not (_MAY_BE_DATE.fullmatch(written) and _MAY_BE_DATE.fullmatch(found)):
        return False
    first, second = _date(written, day_first), _date(found, day_first)
    if _RANGE.fullmatch(written):  # Such as 1-5 or 11-50, which is made a date.
        parts = {int(each) % 100 for each in re.findall(r"\d+", written)}
        made = {second.year % 100, second.month, second.day} if second else set()
        return parts <= made and not _RANGE.fullmatch(found)
    return bool(first and second and second in (first, first.replace(second=0, microsecond=0)))


def may_be_same_amount(written: float | None, found: str) -> bool:
    """Whether a cell may be that number in some format. An emptied cell may."""
    if not written or not (numbers := _numbers(found)):
        return True
    return any(_rounds_to(Decimal(repr(written)), each, as_shown=True) for each in numbers)


def _numbers(text: str) -> list[Decimal]:
    """What a text may mean, since a comma may part thousands or decimals."""
    bare, scale = _AROUND_NUMBER.sub("", text[:100]), -2 * text.endswith("%")
    is_grouped = not re.search(r",(?!\d{3}(?!\d))|^[-+]?0,", bare)
    forms = [bare.replace(",", "")] * is_grouped + [bare.replace(",", ".")]
    return [Decimal(each).scaleb(scale) for each in forms if _NUMBER.fullmatch(each)]


def _rounds_to(whole: Decimal, rounded: Decimal, *, as_shown: bool = False) -> bool:
    last_place = int((rounded if as_shown else rounded.normalize()).as_tuple().exponent)
    noise = abs(whole) / 10**14 if as_shown else 0  # A program may have read it as a float.
    return abs(whole - rounded) < max(Decimal(10) ** last_place, noise)


def _date(text: str, day_first: bool) -> datetime.datetime | None:
    from dateutil import parser

    # The parser would read 2024-03-05 as the third of May.
    day_first = day_first and not text[:4].isdigit()
    with contextlib.suppress(ValueError, OverflowError), warnings.catch_warnings(action="ignore"):
        return parser.parse(text, default=_LEAP_YEAR, dayfirst=day_first)
    return None


def with_type(cell: object, kind: Any) -> object:
    """A cell that was read as text, as a value of its column's type if it spells one."""
    if kind is str or not isinstance(cell, str):
        return cell
    with contextlib.suppress(ValueError, RecursionError):
        value = json.loads(cell if cell.startswith(("[", "{")) else plain_text(cell))
        wanted = {float: (int, float), object: (list, dict)}.get(kind, (get_origin(kind) or kind,))
        if type(value) in wanted:
            return value
    return cell
