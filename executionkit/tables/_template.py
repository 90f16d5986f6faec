"""A prompt template, whose `{column}` fields are filled from a row."""

import datetime
import difflib
import re
from collections.abc import Hashable, Mapping, Sequence
from decimal import Decimal
from typing import Any

from .._attachments import Attachment, Document, Image, as_attachment
from .._util.checks import check_type
from .._util.data import change_parts, from_array, without_missing
from ..patterns._steps import text_and_files

RowPrompt = str | list[str | Image | Document]

_BRACED = re.compile(r"\{([^{}\n]{1,200})\}")
# A plain name, or a heading with a capital and punctuation, such as "Price (USD)".
_NAME = re.compile(r"(?!\d+\Z)\w(?:[\w .-]*\w)?|[A-Z][\w .?#%()'\u2019&$\u20ac\u00a3-]*(?<! )")
_FORMAT_SPEC = re.compile(r"(?:![rsa]|:[^\s\"']+)\Z")
_LATEX_COMMAND = re.compile(r"(?:\\[A-Za-z]{2,}(?:\{[^{}]*\})*|\^)\Z")
_PLAIN_TEXT = re.compile(r"""[:,"']|\A\s""")  # As in JSON, a set, or `{ spaced }`.
# A column inside an expression: `row["review"]`, `len(review)`, `review[:500]` or `review.strip()`.
_EXPRESSION = re.compile(r"""\w+(?:\[|\.get\()["']([^"']+)["'].*|\w+\((\w+)\)|(\w+)(?:\[|\.\w).*""")
_MAX_LISTED = 20
_SHORT_TEXT = 200  # Characters. Caching text as short as this would save next to nothing.
_LONGEST_ID = 64  # Bytes. A hash or a UUID inside a list or a dict is sent as base64.


class Template:
    """A template, checked against a table's column names.

    Attributes:
        used: The columns that it names, each once.
    """

    def __init__(self, text: str, columns: Sequence[Hashable], *, any_case: bool = False) -> None:
        check_type("template", text, str, optional=False)
        names = [str(column) for column in columns]
        # The longest goes first, since a name that holds a brace may begin with another name.
        known = "|".join(map(re.escape, sorted(set(names), key=len, reverse=True))) or "(?!)"
        parts = re.split(rf"\{{({known})\}}", text, flags=re.IGNORECASE if any_case else 0)
        self._texts = parts[::2]
        for each in self._texts:
            _refuse_missing_columns(each, names)
        self._fields = [columns[_position(field, names)] for field in parts[1::2]]
        self.used = tuple(dict.fromkeys(self._fields))
        if not self.used:
            raise ValueError(
                "The template names no column, so every row would get the same prompt. Put a "
                f"column's name in braces, and do not use an f-string. {_list_columns(names)}"
            )

    @property
    def shared_start(self) -> str:
        """The text before the first column, less a lead-in such as "Text:", if it is long."""
        lines, end, last = self._texts[0].rpartition("\n")
        start = lines + end if len(last) < _SHORT_TEXT else self._texts[0]
        return start if len(start.strip()) >= _SHORT_TEXT else ""

    @property
    def later_text(self) -> int:
        """How many of its own characters come after the first column, where none is cached."""
        return sum(map(len, self._texts[1:]))

    def cells_in(self, prompt: str) -> str:
        """A filled prompt without the template's own text."""
        text = prompt.removeprefix(self._texts[0]).removesuffix(self._texts[-1])
        for between in filter(str.strip, self._texts[1:-1]):
            text = text.replace(between, "\n", 1)
        return text

    def fill(self, row: Mapping[Any, object]) -> RowPrompt | None:
        """The row's prompt, or `None` if every cell that the template names is empty."""
        cells = {column: read_cell(row.get(column), column) for column in self.used}
        if not any(text.strip() or files for text, files in cells.values()):
            return None
        parts: list[Any] = [self._texts[0]]
        for column, after in zip(self._fields, self._texts[1:], strict=True):
            text, files = cells[column]
            parts[-1] += text
            parts += [*files, ""] if files else []
            parts[-1] += after
        if len(parts) == 1:
            return str(parts[0])
        # Vendors refuse a part that has only spaces.
        return [part for part in parts if not isinstance(part, str) or part.strip()]


def check_system(system: object, columns: Sequence[Hashable]) -> None:
    """A system prompt is the same for every row, so a column's name in it would not be filled."""
    names = {str(column).casefold() for column in columns}
    for found in _BRACED.finditer(system if isinstance(system, str) else ""):
        is_latex = _LATEX_COMMAND.search(found.string, 0, found.start())
        if not is_latex and names & {found[1].casefold(), _name_in_code(found[1])}:
            raise ValueError(
                f"The system prompt has {found[0]}, and only the template is filled from a row. "
                f"Move it there, or to send it as text, write {{ {found[1]} }}."
            )


def _name_in_code(text: str) -> str | None:
    code = _EXPRESSION.fullmatch(text.casefold())
    return code[code.lastindex or 0] if code else None


def _position(field: str, names: list[str]) -> int:
    found = [at for at, name in enumerate(names) if name == field] or [
        at for at, name in enumerate(names) if re.fullmatch(re.escape(name), field, re.IGNORECASE)
    ]
    if len(found) > 1:
        raise ValueError(
            f"The template has {{{field}}}, and {len(found)} columns have that name. "
            "Rename or drop all but one of them."
        )
    return found[0]


def _refuse_missing_columns(text: str, names: list[str]) -> None:
    """Raise if braces in `text` hold what was meant as a column. JSON and the like pass."""
    folded = {name.strip().casefold(): name for name in names}
    for found in _BRACED.finditer(text):
        inside = found[1]
        bare = _FORMAT_SPEC.sub("", inside).strip().casefold()
        is_name = _NAME.fullmatch(inside) or (inside.isdigit() and any(map(str.isdigit, names)))
        is_latex = _LATEX_COMMAND.search(text, 0, found.start())
        if not is_latex and (used := _name_in_code(inside)) and used in folded:
            near = [used]
        elif is_name and not is_latex:
            near = difflib.get_close_matches(bare, folded)
        elif bare in folded:
            near = [bare]
        else:
            marks = set(_PLAIN_TEXT.findall(inside))
            near = difflib.get_close_matches(bare, folded, cutoff=0.8)
            if not (near := [name for name in near if marks <= set(_PLAIN_TEXT.findall(name))]):
                continue
        guesses = " or ".join(f"{{{folded[each]}}}" for each in near)
        advice = f"Did you mean {guesses}?" if near else _list_columns(names)
        if bare not in folded:
            advice += f" To send it as text, put spaces inside the braces: {{ {inside} }}."
        raise ValueError(f"The template has {found[0]}, and the table has no such column. {advice}")


def _list_columns(names: list[str]) -> str:
    listed = ", ".join(f"{{{name}}}" for name in names[:_MAX_LISTED])
    more = f" and {len(names) - _MAX_LISTED:,} more" if len(names) > _MAX_LISTED else ""
    return f"The columns are {listed}{more}." if names else "The table has no columns."


def read_cell(value: Any, column: Hashable) -> tuple[str, Sequence[Image | Document]]:
    """A cell's text and attachments, which are the same whichever library held the table."""
    if type(value) is str:
        return value, ()
    value = _with_files(without_missing(value), column)
    if isinstance(value, Attachment):
        return "", [value]  # type: ignore[list-item]
    if type(value).__name__ in ("float16", "float32"):
        value = float(str(value))  # Converted directly, numpy's 0.1 would be 0.10000000149.
    elif (converted := from_array(value)) is not NotImplemented:
        value = _with_files(converted, column)
    if value is None or (isinstance(value, float | Decimal) and value != value):
        return "", ()
    if isinstance(value, float) and value.is_integer() and abs(value) < 1e16:
        return str(int(value)), ()  # pandas makes floats of an integer column that has a gap.
    if isinstance(value, datetime.datetime):  # pandas holds a date as its midnight.
        return value.isoformat(" ").removesuffix(" 00:00:00"), ()
    if type(value) in (bool, int, float):
        return str(value), ()
    return text_and_files(value)


def _with_files(value: Any, column: Hashable, *, is_inside: bool = False) -> Any:
    """A cell in which all bytes, at any depth, are an attachment or text."""
    if isinstance(value, dict) and value.keys() == {"bytes", "path"} and value["bytes"]:
        value = value["bytes"]  # A data set stores a file so. Its name may give the answer away.
    if not isinstance(value := as_attachment(value), bytes):
        return change_parts(value, lambda part: _with_files(part, column, is_inside=True))
    try:
        return value.decode()
    except UnicodeDecodeError:
        if is_inside and len(value) <= _LONGEST_ID:
            return value
        raise ValueError(
            f"Column {column!r} has bytes that are not an image, a PDF or UTF-8 text. "
            "Convert that cell, or empty it."
        ) from None
