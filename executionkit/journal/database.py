"""Opening a journal's SQLite file. A file that is refused is left as it was."""

import contextlib
import os
import sqlite3
import sys
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ..errors import JournalError
from . import spend
from .batches import StoredBatch, read_batches
from .format import APPLICATION_ID, SCHEMA, UPGRADE, VERSION, decode_charge, seal, unseal, verify
from .format_1 import OldRows

FAULTS = (sqlite3.Error, OSError, ValueError)


class Contents(NamedTuple):
    """What opening a file has found.

    Attributes:
        old_limits: The commonest `max_tokens` in its format 1 rows, which are found by that too.
            `None` if it has no such rows.
        has_format_2: Whether any row is of format 2 or 1.
    """

    spent: spend.ByModel
    old_limits: list[int] | None
    has_format_2: bool
    batches: dict[str, StoredBatch]


def connect(
    path: Path, writable: bool, closing: contextlib.ExitStack
) -> tuple[sqlite3.Connection, Contents]:
    """A checked connection. A file has one writer at a time, and any number of readers."""
    try:
        _check_header(path, writable)
        if writable:
            closing.enter_context(_locked(path))
        uri = f"{path.as_uri()}?mode={'rw' if writable else 'ro'}"
        db = sqlite3.connect(uri, isolation_level=None, check_same_thread=False, uri=True)
        closing.callback(db.close)
        contents = _prepare(db, path, writable)
        if writable:
            closing.callback(_fold_log, db)
        return db, contents
    except FAULTS as error:
        raise explain(path, error) from error


def _fold_log(db: sqlite3.Connection) -> None:
    """Leave one file. If that fails the log stays, and is read next time."""
    with contextlib.suppress(sqlite3.Error):
        db.execute("PRAGMA journal_mode = DELETE")


@contextlib.contextmanager
def _locked(path: Path) -> Iterator[None]:
    """Keep other writers out for the whole run. SQLite's own lock would keep readers out too."""
    if sys.platform != "linux":  # There, a lock on the file itself would clash with SQLite's.
        lock = sqlite3.connect(f"{path}-lock", timeout=0, check_same_thread=False)
        with contextlib.closing(lock):
            lock.execute("BEGIN EXCLUSIVE")
            yield
        return
    import fcntl

    with path.open("rb") as file:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        owner = os.getpid()
        try:
            yield
        finally:
            if os.getpid() == owner:  # A forked child shares the lock, and would keep it alive.
                fcntl.flock(file, fcntl.LOCK_UN)


def _check_header(path: Path, writable: bool) -> None:
    """Look before SQLite does: merely opening a stranger's database can change it."""
    if not writable and not path.exists():
        raise JournalError(f'There is no journal at {path}. Record one first, with mode="resume".')
    flags = os.O_RDWR | os.O_CREAT if writable else os.O_RDONLY
    with open(os.open(path, flags | getattr(os, "O_BINARY", 0), 0o600), "rb") as file:
        header = file.read(100)
    if writable and not header:
        path.chmod(0o600)
    elif header[:16] != b"SQLite format 3\0" or int.from_bytes(header[68:72]) != APPLICATION_ID:
        raise JournalError(f"{path} is not a journal, and was left as it is. Choose another path.")
    else:
        _check_version(path, int.from_bytes(header[60:64]))


def _check_version(path: Path, version: int) -> None:
    if version > VERSION:
        raise JournalError(
            f"{path} has the newer format {version}, and this release reads up to {VERSION}. "
            "Upgrade executionkit."
        )


def _prepare(db: sqlite3.Connection, path: Path, writable: bool) -> Contents:
    db.execute("PRAGMA trusted_schema = OFF")
    if writable:
        db.execute("PRAGMA synchronous = FULL")  # An intent must outlast a power cut.
    db.execute("BEGIN IMMEDIATE" if writable else "BEGIN")
    if not db.execute("PRAGMA application_id").fetchone()[0]:
        db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
        for statement in SCHEMA:
            db.execute(statement)
        db.execute("INSERT INTO spend VALUES (?)", [seal({})])
    _check_version(path, db.execute("PRAGMA user_version").fetchone()[0])
    if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
        raise ValueError(verdict.splitlines()[-1])
    contents = _check_rows(db)
    for statement in UPGRADE if writable else ():
        db.execute(statement)
    db.execute("COMMIT")
    if writable:
        db.execute("PRAGMA journal_mode = WAL")
        # Each commit is copied to the file itself, since that is all that a person may keep.
        db.execute("PRAGMA wal_autocheckpoint = 1")
    # Numbers equal batch items, on disk so that memory stays constant. It is not stored.
    columns = "name TEXT, batch INT, count INT, PRIMARY KEY (name, batch)"
    db.execute(f"CREATE TEMP TABLE seen ({columns}) WITHOUT ROWID")
    return contents


def _check_rows(db: sqlite3.Connection) -> Contents:
    rows = db.execute("SELECT body FROM entries")
    old = OldRows(unseal(each) for (each,) in rows if not verify(each).startswith('{"v":'))
    stored = unseal(db.execute("SELECT max(total) FROM spend").fetchone()[0])
    if isinstance(stored, Mapping):
        spent: spend.ByModel = {model: decode_charge(each) for model, each in stored.items()}
    else:
        spent = old.spend_by_model(stored)
    has_format_2 = db.execute("""SELECT 1 FROM entries WHERE substr(body, 9, 6) = '{"v":2'""")
    return Contents(
        spent, old.limits, bool(old.limits or has_format_2.fetchone()), read_batches(db)
    )


def explain(path: Path, error: Exception) -> JournalError:
    code = getattr(error, "sqlite_errorname", "")
    if isinstance(error, BlockingIOError) or code.startswith(("SQLITE_BUSY", "SQLITE_LOCKED")):
        cause = "is in use by another process. Wait for it to end, or choose another path."
    elif code.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
        cause = f"cannot be written ({error}); the disk may be full. Free space and run again."
    elif isinstance(error, OSError) or code.startswith(("SQLITE_CANTOPEN", "SQLITE_READONLY")):
        reason = getattr(error, "strerror", None) or error
        cause = f"cannot be opened ({reason}). Check its folder and its permissions."
    else:
        cause = f"is corrupt ({error}). Restore a copy, or start afresh at another path."
    return JournalError(f"The journal {path} {cause}")
