"""A journal on one scope: one run of the program, replayed from its start."""

import asyncio
import os
import sqlite3
from collections import ChainMap, defaultdict
from collections.abc import Awaitable, Generator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, Protocol, cast

from .._amounts import LOCK, Account
from ..engine.attempt import Call, CallStage
from ..engine.place import Counts, Place
from ..engine.stages import Proceed
from ..errors import JournalError
from ..types import LLMResponse
from . import queries, spend
from .format import NOTE_PATH, Row, digest, entry_key, seal_body
from .store import Query, Rows, Store, closed


class ToolRecord(NamedTuple):
    key: bytes
    path: str
    identity: str
    task: str | None
    owner: Mapping[str, Any] | None  # Format 1 has none.


class ToolClaims:
    """One run's claims.

    Attributes:
        claimed: The keys of the records that it has written or replayed.
        replayed: The keys, in hex, of the actions that it has replayed. That claims all the tool
            runs inside them.
        reported: The keys of the records whose batch item has succeeded.
        timed_out: The keys of the tool runs that it has seen time out.
    """

    def __init__(self) -> None:
        self.claimed: set[bytes] = set()
        self.replayed: set[str] = set()
        self.reported: set[bytes] = set()
        self.timed_out: set[bytes] = set()
        self._by_call: dict[tuple[str, str], list[ToolRecord]] | None = None

    def release(self, key: bytes) -> None:
        """Let a record count as unclaimed again."""
        self.claimed.discard(key)
        self._by_call = None

    def has(self, record: ToolRecord) -> bool:
        return record.key in self.claimed or not self.replayed.isdisjoint(record.path.split("/"))

    def unclaimed(self, db: sqlite3.Connection, name: str, *arguments: str) -> list[ToolRecord]:
        """The unclaimed records of a tool, with any of these digests of its arguments."""
        if (by_call := self._by_call) is None:
            by_call = self._by_call = _read_records(db)
        found: dict[bytes, ToolRecord] = {}
        for each in arguments:
            records = by_call.get((name, each), [])
            records[:] = [record for record in records if not self.has(record)]
            found |= {record.key: record for record in records}
        return list(found.values())


def _read_records(db: sqlite3.Connection) -> dict[tuple[str, str], list[ToolRecord]]:
    by_call = defaultdict(list)
    for path, (key, _, body) in queries.tool_rows(db):
        request = body["request"]
        record = ToolRecord(key, path, digest(request), body.get("task"), body.get("owner"))
        for arguments in filter(None, (request["details"], body.get("as_read"))):
            by_call[request["name"], arguments].append(record)
    return by_call


class OpenJournal(Protocol):
    """What a session reads of the user's `Journal`."""

    path: Path
    mode: Literal["resume", "replay"]
    same_callers: bool
    _store: Store
    _closed: bool
    _has_warned: bool


class JournalSession:
    """The state of one run. As the stage at `Order.JOURNAL`, it passes each call to `stage`.

    Attributes:
        run: Tells this run's notes from those of other runs.
        doubts: For a request, why it cannot be told whose its tool results are.
        refusals: For a request, why one of its recorded tool results was refused.
        named_requests: Those that named child Kits have made, and that may lead to a tool.
        unmatched: The requests or batch items that were not found. `None` once one has been.
        replays: How many records it has replayed.
        last_old_reply: By path, the number of the last reply, if that had tools and was replayed
            from format 1 or 2.
        has_listed_replies: Whether the replies that a changed batch item may reuse are listed.
    """

    def __init__(self, journal: OpenJournal, account: Account, stage: CallStage) -> None:
        if journal._closed:
            raise closed(journal.path)
        self.journal, self.store, self.run = journal, journal._store, os.urandom(8).hex()
        self.replay_only = journal.mode == "replay"
        self.account, self._stage = account, stage
        self.counts: Counts = {}
        self.doubts: dict[str, str] = {}
        self.refusals: dict[str, str] = {}
        self.named_requests: set[str] = set()
        self.replays, self.has_listed_replies = 0, False
        self.claims, self.last_old_reply = ToolClaims(), dict[str, int]()
        spent = spend.total(self.store.spent)
        self.is_resuming = bool(spent.confirmed.calls)
        self.unmatched: set[object] | None = set() if self.is_resuming else None
        task = asyncio.current_task() if asyncio._get_running_loop() else None
        with LOCK:
            self.store.sessions.add(self)
            account.settled = account.replayed = spent
            self.store.accounts[account] = dict.fromkeys(self.store.batches, True)
            for request in [key for key, asker in self.store.askers.items() if asker is task]:
                del self.store.askers[request]  # This task is starting the program again.

    def __call__(self, call: Call, proceed: Proceed[LLMResponse]) -> Awaitable[LLMResponse]:
        return self._stage(call, proceed)

    def counts_at(self, place: Place) -> Counts:
        return self.counts if place.counts is None else place.counts

    def on_trial(self, place: Place, asked: Counts) -> Place:
        """The same place, whose requests are counted in `asked`, and not yet in the run."""
        return place._replace(counts=cast(Counts, ChainMap(asked, self.counts_at(place))))

    def read(self, query: Query) -> Awaitable[Any]:
        """Queries run in the order of calling, not of awaiting."""
        if self.journal._closed:
            raise closed(self.store.path)
        return Checked(self.store.read(query))

    def change_row(self, row: Row, **fields: Any) -> Awaitable[None]:
        return self.read(lambda db: queries.replace_body(db, row.key, {**row.body, **fields}))

    async def has_note(self, name: str) -> bool:
        return await self.read_note(name) is not None

    async def read_note(self, name: str) -> dict[str, Any] | None:
        row: Row | None = await self.read(lambda db: queries.get(db, note_key(name)))
        return row.body if row else None

    def write_note(self, name: str, **fields: Any) -> None:
        """Begin to store a note. It is on disk before any later write or read has ended."""
        if not self.replay_only:
            self.store.write(note_rows(note_key(name), fields))


def note_key(name: str) -> bytes:
    return entry_key(NOTE_PATH, name, 0)


def note_rows(key: bytes, fields: dict[str, Any]) -> Rows:
    return {key: (NOTE_PATH, seal_body(fields))}


class Checked:
    """Awaits a store's promise, and raises if it holds an error."""

    def __init__(self, promise: Awaitable[Any], partial: object = None) -> None:
        self._promise, self._partial = promise, partial

    def __await__(self) -> Generator[Any, None, Any]:
        answer = yield from self._promise.__await__()
        if isinstance(answer, JournalError):
            raise JournalError(str(answer), partial=self._partial)  # A copy: many share it.
        return answer
