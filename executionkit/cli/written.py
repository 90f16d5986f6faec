"""What a run wrote in its output, kept in the journal so that the next run can see what changed.

This is a stored format, version 1. For each name of an output, a note lists its last two
`Layout`s, newest first. Each has its `Line`s in notes of their own. A row's own cells are there
only as hashes. For a command that keeps no edits, a note is named by the whole file's digest.
"""

import hashlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import JournalError
from ..journal import journal_in
from ..journal.session import JournalSession
from ..sync import run_sync
from .files.header import plain_name
from .files.resaved import plain_text, rough_text
from .files.table import Row
from .flags import ModelFlags
from .status import BadInput

VERSION = 1
KNOWN, CORRECTED, GUESSED = 1, 2, 3

_LATEST = "command: latest output"
_LINES_IN_A_NOTE = 5_000
_LONG_ANSWER = 60  # Characters. No spreadsheet takes a longer text for a number or a date.
_HASHED = "\0"


class Layout(NamedTuple):
    """The columns of an output, by name, and facts about the whole of it.

    Attributes:
        in_prompt: Those of `inputs` that the prompt named.
        id: The other input that tells rows apart best.
        others: The agreement, the dollars and the error, after the source if there is one.
        labels: A hash of the labels.
        digest: That of the whole file.
        answered: How many rows have an answer.
        has_work: Whether it holds a correction or an added column.
        slot: 0 or 1. It is part of the names of the notes that hold the lines.
    """

    inputs: list[str]
    in_prompt: list[str]
    id: str | None
    answers: list[str]
    others: list[str]
    explode: str | None
    labels: int
    digest: str = ""
    answered: int = 0
    has_work: bool = False
    name: str = ""
    slot: int = 0
    notes: int = 0


class Identity(NamedTuple):
    """Hashes of a row's input cells, and of the `rough_text` of all, its prompt's and its id."""

    exact: int
    rough: int
    prompt: int
    id: int


class Line(NamedTuple):
    """A row of the output.

    Attributes:
        row: The position of the input's row. Under `--explode`, several lines have the same.
        state: `KNOWN`, `CORRECTED`, `GUESSED` or 0.
        answers: As `stored_form` gives them.
    """

    row: int
    identity: Sequence[int]
    state: int
    usd: float | None
    answers: list[str]


def hash_of(texts: Iterable[str]) -> int:
    data = "\0".join(texts).encode(errors="backslashreplace")
    return int.from_bytes(hashlib.blake2b(data, digest_size=7).digest())


def stored_form(cell: object) -> str:
    text = plain_text(cell).removeprefix("'")
    return text if len(text) <= _LONG_ANSWER else f"{_HASHED}{hash_of([text])}"


def is_hashed(stored: str) -> bool:
    return stored.startswith(_HASHED)


def positions(columns: Sequence[str], names: Iterable[str | None]) -> list[int | None]:
    """Where each name is, if anywhere. Case and spaces count only where two columns need them."""
    exact = {name: at for at, name in enumerate(columns)}
    plain = {plain_name(name): at for name, at in exact.items()}
    return [None if n is None else exact.get(n, plain.get(plain_name(n))) for n in names]


def identifier(layout: Layout, columns: Sequence[str]) -> Callable[[Row], Identity]:
    """Gives the identity of a row that has these columns."""
    places = positions(columns, layout.inputs)
    in_prompt = [layout.inputs.index(name) for name in layout.in_prompt]
    ids = [layout.inputs.index(layout.id)] if layout.id else []

    def identify(row: Row) -> Identity:
        exact = ["" if at is None else plain_text(row[at]) for at in places]
        texts = list(map(rough_text, exact))
        parts = (hash_of(texts[at] for at in each) for each in (in_prompt, ids))
        return Identity(hash_of(exact), hash_of(texts), *parts)

    return identify


def digest_of(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def note_whole_file(command: str, path: Path, **facts: Any) -> None:
    write_note(f"command: {command} wrote {digest_of(path)}", **facts)


def refuse_other_file(command: str, flags: ModelFlags, *, is_journal_open: bool) -> dict[str, Any]:
    """Raise unless `--out` may be replaced. Returns the facts that were noted about it."""
    path = flags.out
    if not (path and flags.journal and path.exists() and path.stat().st_size):
        return {}
    note = read_note(f"command: {command} wrote {digest_of(path)}") if is_journal_open else None
    if note is None and not flags.overwrite and (is_journal_open or not flags.journal.exists()):
        raise BadInput(
            f"--out {path} is there already, and is not as {command} wrote it. Rename it, or "
            "pass --overwrite to replace it. Another --out has another journal, and pays again."
        )
    return note or {}


def layouts_of(name: str) -> list[Layout]:
    """Newest first. A name that no run has written has those of the latest output."""
    note = read_note(f"command: output {name}")
    if note is None and (latest := read_note(_LATEST)):
        note = read_note(f"command: output {latest['output']}")
    if note and note["version"] > VERSION:
        raise JournalError("A newer release of executionkit wrote --out. Upgrade, and run again.")
    return [Layout(**each) for each in note["layouts"]] if note else []


def lines_of(layout: Layout) -> Iterator[Line]:
    for number in range(layout.notes):
        note = read_note(f"command: lines {layout.slot} {number} {layout.name}")
        yield from itertools.starmap(Line, note["lines"] if note else ())


def store_lines(name: str, layout: Layout, lines: Iterator[Line]) -> Layout:
    """They count once the layout that this returns is given to `store_layout`."""
    own = [each for each in layouts_of(name) if each.name == name]
    slot, number = 1 - own[0].slot if own else 0, 0
    if own:  # The lines of the older layout are about to be replaced.
        _store_layouts(name, own[:1])
    while some := list(itertools.islice(lines, _LINES_IN_A_NOTE)):
        write_note(f"command: lines {slot} {number} {name}", lines=some)
        number += 1
    return layout._replace(name=name, slot=slot, notes=number)


def store_layout(layout: Layout) -> None:
    own = [each for each in layouts_of(layout.name) if each.name == layout.name]
    _store_layouts(layout.name, [layout, *own[:1]])
    write_note(_LATEST, output=layout.name)


def _store_layouts(name: str, layouts: list[Layout]) -> None:
    write_note(f"command: output {name}", version=VERSION, layouts=[e._asdict() for e in layouts])


def read_note(name: str) -> dict[str, Any] | None:
    async def read() -> dict[str, Any] | None:
        return await _session().read_note(name)

    return run_sync(read())


def write_note(note: str, /, **fields: Any) -> None:
    async def write() -> None:
        _session().write_note(note, **fields)
        await _session().read(lambda db: None)  # It ends once the note is on disk.

    run_sync(write())


def _session() -> JournalSession:
    session = journal_in()
    assert session
    return session
