"""Working data in the temporary folder, so that memory does not grow with the table."""

import contextlib
import pickle
import sqlite3
from collections.abc import Iterator
from typing import Any

from .status import Stopped


def _no_room(error: sqlite3.Error) -> Stopped:
    return Stopped(
        f"The temporary folder cannot take the run's working data ({error}). Make room in it, or "
        "name another in TMPDIR."
    )


@contextlib.contextmanager
def temporary_database() -> Iterator[sqlite3.Connection]:
    with contextlib.closing(
        sqlite3.connect("", isolation_level=None, check_same_thread=False)
    ) as db:
        try:
            db.execute("PRAGMA journal_mode = MEMORY")
            yield db
        except sqlite3.OperationalError as error:
            raise _no_room(error) from None


class DiskDict(contextlib.ExitStack):
    """Use it with `with`. A key is a number or bytes."""

    def __init__(self) -> None:
        super().__init__()
        self._db = self.enter_context(temporary_database())
        self._db.execute("CREATE TABLE pairs (key PRIMARY KEY, value BLOB)")

    def get(self, key: int | bytes, default: Any, /) -> Any:
        found = self._run("SELECT value FROM pairs WHERE key = ?", key)
        return pickle.loads(found[0]) if found else default

    def __setitem__(self, key: int | bytes, value: Any, /) -> None:
        self._run("REPLACE INTO pairs VALUES (?, ?)", key, pickle.dumps(value))

    def _run(self, statement: str, *values: object) -> Any:
        try:
            return self._db.execute(statement, values).fetchone()
        except sqlite3.OperationalError as error:
            raise _no_room(error) from None
