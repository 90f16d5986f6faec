"""A ledger's records in a SQLite file, which the processes of one machine share."""

import contextlib
import json
import math
import os
import sqlite3
import sys
import threading
import weakref
from collections.abc import Mapping, Sequence
from pathlib import Path

from ..errors import LedgerError
from ._records import PAGE, VERSION, Busy, Page
from ._totals import to_json

APPLICATION_ID = 0x454B4C47  # "EKLG"

_LIST = "SELECT value FROM json_each(?)"
# Python gives up its global lock at each row, and a busy thread may keep it for milliseconds. So
# each statement takes and gives its rows as one JSON text, and the file is soon unlocked again.
_READ = f"SELECT json_group_object(address, text) FROM records WHERE address IN ({_LIST})"
_WRITE = "REPLACE INTO records SELECT key, value FROM json_each(?)"
_DELETE = f"DELETE FROM records WHERE address IN ({_LIST})"
_SCAN = """
SELECT group_concat(substr(address, ?), char(10)), group_concat(text, char(10)), max(address)
FROM (SELECT * FROM records WHERE address > ? AND address < ? ORDER BY address LIMIT ?)"""


class _Refused(Exception):
    """Its message follows the file's name."""


class SqliteStore:
    """No method awaits, so a transaction runs from `begin` to its end with no pause.

    A process shows that it is alive by locking one byte of a second file. The system drops that
    lock when the process dies.
    """

    renew_seconds = math.inf
    _db: sqlite3.Connection | None = None
    _file: int | None = None  # Closing it would drop SQLite's locks, so it outlasts `_db`.
    _locks: int | None = None
    _is_checked = _is_in_use = False

    def __init__(self, path: str) -> None:
        self._path, self.title = path, f"The ledger {path}"
        _STORES.add(self)

    async def begin(self, owner: str, addresses: Sequence[str]) -> dict[str, str]:
        _IN_USE.acquire()
        self._is_in_use = True
        try:
            if self._file is not None and self._is_replaced(self._file):
                self._disconnect()
                self._unlock()
                self._is_checked = False
            self._check_header()
            (self._db or self._connect()).execute("BEGIN IMMEDIATE")
        except sqlite3.OperationalError as error:
            if not error.sqlite_errorname.startswith(("SQLITE_BUSY", "SQLITE_PROTOCOL")):
                raise
            self._end()
            raise Busy from None
        if self._locks is None:
            self._locks = _open(f"{self._path}-lock")
            _lock(self._locks, owner, wanted=True)
        return await self.read(addresses)

    async def read(self, addresses: Sequence[str]) -> dict[str, str]:
        return dict(json.loads(self._run(_READ, to_json(addresses)).fetchall()[0][0]))

    async def scan(self, group: str, prefix: str, cursor: str) -> Page:
        start = f"{group}\t{prefix}"  # A key is ASCII, and longer than a prefix.
        found = self._run(_SCAN, len(group) + 2, cursor or start, f"{start}\x7f", PAGE)
        keys, texts, last = found.fetchall()[0]
        if keys is None:
            return Page([], [], "")
        return Page(keys := keys.split("\n"), texts.split("\n"), last * (len(keys) == PAGE))

    async def dead(self, owners: Sequence[str]) -> list[str]:
        assert self._locks is not None
        dead = []
        for owner in owners:
            with contextlib.suppress(BlockingIOError, PermissionError):
                _lock(self._locks, owner, wanted=True)
                _lock(self._locks, owner, wanted=False)
                dead.append(owner)
        return dead

    async def commit(self, changes: Mapping[str, str | None]) -> None:
        if new := {address: text for address, text in changes.items() if text}:
            self._run(_WRITE, to_json(new))
        if len(new) < len(changes):
            self._run(_DELETE, to_json([each for each in changes if each not in new]))
        self._run("COMMIT")
        self._end()

    async def disconnect(self) -> None:
        self._end()
        with _IN_USE:
            self._disconnect()

    async def close(self) -> None:
        await self.disconnect()
        self._unlock()

    def _unlock(self) -> None:
        locks, self._locks = self._locks, None
        if locks is not None:
            os.close(locks)

    def _run(self, statement: str, *values: object) -> sqlite3.Cursor:
        assert self._db
        return self._db.execute(statement, values)

    def _end(self) -> None:
        if self._is_in_use:
            self._is_in_use = False
            _IN_USE.release()

    def _disconnect(self) -> None:
        db, file, self._db, self._file = self._db, self._file, None, None
        if db:
            db.close()
        if file is not None:
            os.close(file)

    def _is_replaced(self, file: int) -> bool:
        try:
            return not os.path.samestat(os.fstat(file), os.stat(self._path))
        except FileNotFoundError:
            return True

    def _check_header(self) -> None:
        """Look before SQLite does: merely opening a stranger's database can change it."""
        if self._file is None:
            logs = [Path(f"{self._path}-{each}") for each in ("wal", "shm")]
            if any(each.exists() for each in logs) and not os.path.exists(self._path):
                for each in logs:  # They are those of a file that was deleted.
                    each.unlink(missing_ok=True)
            self._file = _open(self._path)
        os.lseek(self._file, 0, os.SEEK_SET)
        if not (header := os.read(self._file, 100)) and not self._db:
            return
        if header[:16] != b"SQLite format 3\0" or int.from_bytes(header[68:72]) != APPLICATION_ID:
            raise _Refused(
                "is damaged or is another kind of file, and was left as it is. Restore a copy, or "
                "name another ledger."
            )
        if (version := int.from_bytes(header[60:64])) > VERSION:
            raise _Refused(
                f"has the newer format {version}, and this release reads up to {VERSION}. Upgrade "
                "executionkit."
            )

    def _connect(self) -> sqlite3.Connection:
        db = sqlite3.connect(self._path, timeout=0, isolation_level=None, check_same_thread=False)
        with contextlib.ExitStack() as on_failure:
            on_failure.callback(db.close)
            db.execute("PRAGMA trusted_schema = OFF")
            if db.execute("PRAGMA journal_mode").fetchone()[0] != "wal":
                db.execute("BEGIN EXCLUSIVE")
                db.execute(f"PRAGMA application_id = {APPLICATION_ID}")
                db.execute(f"PRAGMA user_version = {VERSION}")
                columns = "address TEXT PRIMARY KEY, text TEXT NOT NULL"
                db.execute(f"CREATE TABLE IF NOT EXISTS records ({columns}) WITHOUT ROWID")
                db.execute("COMMIT")
                db.execute("PRAGMA journal_mode = WAL")
            # Each commit waits for the disk, so that a power cut cannot undo the record of a call.
            db.execute("PRAGMA synchronous = FULL")
            if not self._is_checked:
                if (verdict := db.execute("PRAGMA quick_check(1)").fetchone()[0]) != "ok":
                    raise ValueError(verdict.splitlines()[-1])
                self._is_checked = True
            on_failure.pop_all()
        self._db = db
        return db

    def explain(self, error: Exception) -> tuple[LedgerError, bool]:
        code = getattr(error, "sqlite_errorname", "")
        reason = getattr(error, "strerror", None) or error
        if isinstance(error, _Refused):
            cause = str(error)
        elif isinstance(error, Busy):
            cause = "is locked by another program. Close the one that has it open for writing."
        elif code.startswith(("SQLITE_FULL", "SQLITE_IOERR")):
            cause = f"cannot be written ({reason}). The disk may be full, so free some space."
        elif isinstance(error, PermissionError) or code.startswith("SQLITE_READONLY"):
            cause = f"is read-only ({reason}). Let this user write to it and to its folder."
        elif isinstance(error, IsADirectoryError):
            cause = "is a folder. Name a file, such as spend.db."
        elif isinstance(error, OSError) or code.startswith("SQLITE_CANTOPEN"):
            cause = f"cannot be opened ({reason}). Check that its folder exists and can be written."
        elif isinstance(error, sqlite3.DatabaseError | ValueError | TypeError | LookupError):
            cause = f"is damaged ({reason}). Restore a copy, or name another ledger."
        else:
            cause = f"could not be used, because of {error!r}."
        message = f"{self.title} {cause} No call is sent without it."
        return LedgerError(message), isinstance(error, Busy)


def _open(path: str) -> int:
    return os.open(path, os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0), 0o600)


def _lock(file: int, owner: str, *, wanted: bool) -> None:
    """Lock or unlock the byte that an owner's id names. Raises if another process has it."""
    if sys.platform == "win32":
        import msvcrt

        os.lseek(file, int(owner, 16), os.SEEK_SET)
        msvcrt.locking(file, msvcrt.LK_NBLCK if wanted else msvcrt.LK_UNLCK, 1)
    else:
        import fcntl

        fcntl.lockf(
            file, fcntl.LOCK_EX | fcntl.LOCK_NB if wanted else fcntl.LOCK_UN, 1, int(owner, 16)
        )


def _before_fork() -> None:
    """A child that inherited a connection would think that it had its parent's locks."""
    _IN_USE.acquire()
    for store in list(_STORES):
        store._disconnect()


_IN_USE = threading.Lock()
_STORES: weakref.WeakSet[SqliteStore] = weakref.WeakSet()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_before_fork, after_in_parent=_IN_USE.release, after_in_child=_IN_USE.release
    )
