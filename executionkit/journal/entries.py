"""Finding and storing one call, tool run or approval.

An entry's key is its branch's path, a digest of what was asked and of the child Kits' names, and
how many times that was asked before in that branch. None of these depends on timing.
"""

import sqlite3
from collections.abc import Awaitable, Mapping
from typing import Any, NamedTuple

from .._amounts import LOCK
from ..engine.place import Place
from . import format_1, queries
from .format import Row, digest, entry_key, seal, seal_body
from .session import Checked, JournalSession, note_rows
from .spend import ByModel
from .store import Rows


class _Keys(NamedTuple):
    """An entry's own key, and the two by which `same_callers` finds it under another name or none.

    Attributes:
        named: The digest that its own key is made of, with its path and `number`.
    """

    own: bytes
    nameless: bytes
    unnamed: bytes
    named: str
    number: int


class Entry:
    """The place in the journal of one thing that the program asks for.

    Attributes:
        identity: A digest of the request alone, in its earliest form.
    """

    def __init__(
        self,
        session: JournalSession,
        place: Place,
        request: Mapping[str, Any],
        *earlier: Mapping[str, Any],
    ) -> None:
        """`earlier` is the same request as an earlier release may have recorded it."""
        self.session, self.place, self.request, self.path = session, place, request, place.path
        self._counts = session.counts_at(place)
        identities = [digest(each) for each in (request, *earlier)]
        self._unused = self.path, f"unused {identities[0]} {place.names}"
        with LOCK:
            unused = self._counts.get(self._unused)
            keys: list[_Keys] = unused.pop(0) if unused else []
        self._keys = keys or [self._keys_for(each) for each in identities]
        self.identity, (self.key, self._second_key, *_) = identities[-1], self._keys[0]

    def _keys_for(self, identity: str) -> _Keys:
        named, nameless = digest([identity, self.place.names]), f"{identity} for anyone"
        number, for_anyone = self._count(named), self._count(nameless)
        unnamed = digest([identity, ()]) if self.place.names else named
        second, third = (entry_key(self.path, each, for_anyone) for each in (nameless, unnamed))
        return _Keys(entry_key(self.path, named, number), second, third, named, number)

    def key_at(self, path: str) -> bytes:
        """The key that it would have in another branch."""
        return entry_key(path, self._keys[0].named, self._keys[0].number)

    def look_up(self, as_format_1: Mapping[str, Any] | None) -> Awaitable[list[Row]]:
        """The rows that record this entry, best first."""
        count = 3 if self.session.journal.same_callers else 1
        keys = [key for each in self._keys for key in each[:3][:count]]

        def find(db: sqlite3.Connection) -> list[Row]:
            rows = [queries.get(db, key) for key in keys]
            if as_format_1:
                limits = self.session.store.old_limits or ()
                rows.append(format_1.find(db, as_format_1, limits, self._next_key, self._count))
            return [row for row in rows if row]

        return self.session.read(find)

    def write(
        self, body: Mapping[str, Any] | None, keep: object = None, **spent: ByModel
    ) -> Awaitable[None]:
        """Begin to store `body`, if any, and `spent`. If that fails, the error holds `keep`."""
        address = self.begin_work()
        rows = {} if body is None else rows_at(address, body)
        return Checked(self.session.store.write(rows, **spent), keep)

    def begin_work(self) -> dict[str, Any]:
        """Returns, as JSON data, all that `rows_at` needs to store its outcome."""
        for item in self.place.items:
            item.has_new_work = True
        second = {"second_key": self._second_key.hex()} if self.place.names else {}
        return {"key": self.key.hex(), "path": self.path, "request": self.request, **second}

    def give_back(self) -> None:
        """Let the next equal request take its place, where a later run will then find that."""
        with LOCK:
            self._counts.setdefault(self._unused, []).append(self._keys)

    def restore(self, row: Row | None) -> None:
        """Put back what was there before it was written."""
        self.session.store.write({self.key: row and (self.path, seal(row.body))})

    def _count(self, identity: str) -> int:
        with LOCK:
            count = self._counts[self.path, identity] = self._next_count(identity)
        return count

    def _next_key(self, identity: str) -> bytes:
        return entry_key(self.path, identity, self._next_count(identity))

    def _next_count(self, identity: str) -> int:
        return int(self._counts.get((self.path, identity), -1)) + 1


def rows_at(address: Mapping[str, Any], body: Mapping[str, Any]) -> Rows:
    second, key = address.get("second_key"), address["key"]
    rows = note_rows(bytes.fromhex(second), {"same_as": key}) if second else {}
    rows[bytes.fromhex(key)] = address["path"], seal_body({"request": address["request"], **body})
    return rows
