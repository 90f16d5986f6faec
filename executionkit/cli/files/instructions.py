"""Reading the files that hold a prompt, a system prompt or the labels."""

import csv
import io
import json
import re
from pathlib import Path
from typing import Any
from unicodedata import normalize

from ..progress import say
from ..status import BadInput
from . import read_table
from .header import extent, plain_name
from .text import as_text

_MOST_BYTES = 10_000_000
_ALWAYS_NAMED = (".parquet", ".jsonl", ".ndjson")
_TABLES = (".xlsx", ".xlsm", *_ALWAYS_NAMED)
_LABEL_HEADING = re.compile(r"(?:label|intent|categor(?:y|ie)|classe?|topic)s?(?:[ _]names?)?")
_MEANING_HEADING = re.compile(
    r"(?:\w+[ _])?(?:desc|description|definition|example|meaning)s?|what it means"
)
_EXAMPLE = "Save it as .csv, with the header label,description."


def read_instructions(path: Path, flag: str) -> str:
    """The text, without the line end that closes a file."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MOST_BYTES + 1)
    except OSError as error:
        raise BadInput(f"{flag} {path} cannot be read ({error.strerror}).") from None
    except UnicodeError:
        text = "\0"
    if "\0" in text or text.startswith("{\\rtf"):
        raise BadInput(f"{flag} {path} is not plain UTF-8 text. Save it again as that.")
    if not text.strip() or len(text) > _MOST_BYTES:
        raise BadInput(f"{flag} {path} must have from 1 to {_MOST_BYTES:,} characters of text.")
    return text.rstrip("\n")


def read_labels(path: Path, flag: str) -> dict[str, str | None]:
    """Each label, with its description if it has one."""
    rows = [
        [normalize("NFC", as_text(cell)).strip() for cell in row] for row in _read_rows(path, flag)
    ]
    rows = [row for row in rows if any(row)]
    margin = min((next(at for at, cell in enumerate(row) if cell) for row in rows), default=0)
    top = rows[0][margin:] if rows and path.suffix.lower() != ".json" else []
    named = [each for each in top if _LABEL_HEADING.fullmatch(plain_name(each))]
    if named and top[0] not in named:
        raise BadInput(
            f"{flag} {path} must have the labels in its first column, and any descriptions in "
            f"its second. Move the column {named[0]!r} there."
        )
    pairs = [(*row[margin:], "")[:2] for row in rows]
    is_named = path.suffix.lower() in _ALWAYS_NAMED
    header = pairs.pop(0) if top and (is_named or _is_header(pairs, f"{flag} {path}")) else ()
    labels: dict[str, str | None] = {}
    for name, meaning in pairs:
        is_heading = _LABEL_HEADING.fullmatch(plain_name(name))
        if name.startswith("```") or (
            is_heading and _MEANING_HEADING.fullmatch(plain_name(meaning))
        ):
            raise BadInput(
                f"{flag} {path} would have the label {name!r}. Delete any title, note or code "
                "fence, so that it has only the labels, below at most one header."
            )
        if not name or labels.setdefault(name, meaning or None) != (meaning or None):
            fault = f"describes {name!r} twice" if name else f"has {meaning!r:.80} with no label"
            raise BadInput(f"{flag} {path} {fault}. Give each label one row, in the first column.")
    if len(labels) < 2:
        raise BadInput(f"{flag} {path} must have two or more labels, each on a line of its own.")
    first, *_, last = labels
    described = f", {sum(map(bool, labels.values()))} with a description" * any(labels.values())
    heading = f" Its header is {', '.join(filter(None, header))}." * bool(header)
    say(f"{path} has {len(labels):,} labels, from {first!r} to {last!r}{described}.{heading}")
    return labels


def _read_rows(path: Path, flag: str) -> list[list[Any]]:
    kind = path.suffix.lower()
    if kind in _TABLES:
        with read_table(path, ["column_1"], "utf-8-sig") as table:
            for note in table.notes:
                say(note)
            return [[e if e in table.header else None for e in table.columns], *table]
    text = read_instructions(path, flag)
    if kind == ".json":
        return _read_json(text, f"{flag} {path}")
    lines = [line for line in text.split("\n") if line.strip()]
    if kind in (".csv", ".tsv") or "\t" in lines[0].strip():
        return _read_delimited(text, f"{flag} {path}")
    if (
        len(lines) > 1
        and sum(bool(re.search(r"[:,;=] ?\S+ | - ", e)) for e in lines) > len(lines) / 2
    ):
        raise BadInput(
            f"Each line of {flag} {path} would be one label, and they seem to have descriptions "
            f"too, as in {lines[-1]!r:.80}. {_EXAMPLE}"
        )
    return [[line] for line in lines]


def _read_json(text: str, where: str) -> list[list[Any]]:
    try:
        data = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} cannot be read as JSON ({error}). Correct it.") from None
    pairs = data.items() if isinstance(data, dict) else ()
    rows = [[each] for each in data] if isinstance(data, list) else list(map(list, pairs))
    if any(isinstance(cell, list | dict) for row in rows for cell in row):
        raise BadInput(f'{where} should look like ["yes", "no"] or {{"yes": "It agrees", ...}}.')
    return rows


def _read_delimited(text: str, where: str) -> list[list[Any]]:
    """The separator is the first that follows a label, since a description may hold any."""
    text = re.sub(r"\Asep=.\n", "", text.lstrip("\n"))
    found = re.search(r'^(?:"[^"]*"|[^",;|\t\n]*)([,;|\t])', text, re.MULTILINE)
    reader = csv.reader(
        io.StringIO(text), delimiter=found[1] if found else ",", skipinitialspace=True, strict=True
    )
    remedy = "Put a cell that holds the separator in quotes, and double each quote inside it."
    try:
        rows = [row for row in reader if extent(row)]
    except csv.Error as error:
        raise BadInput(f"Line {reader.line_num:,} of {where}: {error}. {remedy}") from None
    if wider := [row for row in rows if extent(row) > max(len(rows[0]), 2)]:
        raise BadInput(
            f"{where} has more cells for {wider[0][0]!r} than in its first row. {remedy}"
        )
    return rows


def _is_header(pairs: list[tuple[str, ...]], where: str) -> bool:
    """Whether the first row names the columns. Raises if that cannot be told."""
    name, meaning = map(plain_name, pairs[0])
    is_short = len(meaning.split()) <= 1
    if _MEANING_HEADING.fullmatch(meaning) or (is_short and _LABEL_HEADING.fullmatch(name)):
        return True
    others = [each for _, each in pairs[1:] if each]
    if meaning and is_short and 2 * sum(" " in each for each in others) > len(others):
        raise BadInput(
            f"The first row of {where} is {', '.join(pairs[0])}, which may be a header or a label. "
            "Give the file the header label,description."
        )
    return False
