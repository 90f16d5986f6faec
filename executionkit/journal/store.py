"""One open journal file, and the thread that reads and writes it for every loop.

Whatever is asked for while one transaction is being committed goes into the next, together.
"""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextlib
import functools
import os
import sqlite3
import threading
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from .._amounts import LOCK, ZERO, Account, Charge, Spend
from ..errors import JournalError
from . import spend
from .database import FAULTS, connect, explain
from .format import seal, unseal
from .spend import NONE, ByModel

Query = Callable[[sqlite3.Connection], Any]
# It gives a result or a JournalError, and never raises, so it is safe to leave unawaited.
Promise = asyncio.Future[Any]
AnyPromise = Promise | concurrent.futures.Future[Any]
Rows = dict[bytes, tuple[str, str] | None]  # For each key, a path and a body, or `None` to delete.

_writers: dict[Path, Store] = {}
_opening = threading.RLock()


def open_store(path: Path, writable: bool, user: object) -> Store:
    """This process's writer for `path` if there is one, since a file has only one."""
    with _opening:
        store = _writers.get(path)
        if store and store.pid != os.getpid():
            raise _forked(path)
        if store and not (path.exists() and os.path.samestat(path.stat(), store.stat)):
            store.close()  # The file was deleted or replaced, to start afresh.
            store = None
        store = store or Store(path, writable)
        store.users.add(user)
        return store


class Store:
    """One open file.

    Attributes:
        users: Its open `Journal`s.
        batches: The open vendor batches, by token. `watched` has those that a task is following.
        accounts: Those of the scopes that it is attached to. For each, the tokens of the open
            batches that are in its settled spend, and whether each counts as replayed there.
        askers: For each request that may lead to a tool, the last task that made it.
        sessions: The runs that use it.
        running_tools: The keys of the tool runs that are under way.
    """

    def __init__(self, path: Path, writable: bool) -> None:
        with contextlib.ExitStack() as closing:
            self._db, contents = connect(path, writable, closing)
            self._disconnect = closing.pop_all().close
        self._settled, self.old_limits, self.has_format_2, self.batches = contents
        self.watched: dict[str, Any] = {}
        self.path, self.stat, self.pid = path, path.stat(), os.getpid()
        self.users: weakref.WeakSet[Any] = weakref.WeakSet()
        self.accounts: weakref.WeakKeyDictionary[Account, dict[str, bool]]
        self.accounts = weakref.WeakKeyDictionary()
        self.askers: weakref.WeakValueDictionary[str, Any] = weakref.WeakValueDictionary()
        self.sessions: weakref.WeakSet[Any] = weakref.WeakSet()
        self.running_tools: set[bytes] = set()
        self._writable = writable
        self._in_flight = NONE
        self._ready = threading.Condition()
        self._jobs: list[tuple[AnyPromise, Query | None]] = []
        self._rows: Rows = {}
        self._saved = self.spent
        self._closing = False
        self._unsaved: JournalError | None = None
        self._thread = threading.Thread(target=self._serve, daemon=True)
        self._thread.start()
        atexit.register(self.close)
        if writable:
            _writers[path] = self

    @property
    def spent(self) -> ByModel:
        """All recorded spend, committed or about to be, with calls in flight at their worst."""
        return spend.plus(self._in_flight, self._settled)

    def read(self, query: Query) -> Promise:
        promise: Promise = asyncio.get_running_loop().create_future()
        self._submit(promise, query)
        return promise

    def read_now(self, query: Query) -> Any:
        """`read`, for sync code. It raises a `JournalError`."""
        promise: concurrent.futures.Future[Any] = concurrent.futures.Future()
        self._submit(promise, query)
        if isinstance(answer := promise.result(), JournalError):
            raise answer
        return answer

    def write(
        self, rows: Rows, begun: ByModel = NONE, ended: ByModel = NONE, cost: ByModel = NONE
    ) -> Promise:
        """Store rows, along with an attempt that has `begun`, or one that has `ended` at `cost`."""
        promise: Promise = asyncio.get_running_loop().create_future()
        if self.pid != os.getpid():
            promise.set_result(_forked(self.path))
            return promise
        with self._ready:
            if not self._closing:
                self._rows.update(rows)
                self._settled = spend.plus(self._settled, cost)  # First, so `spent` is never low.
                self._in_flight = spend.minus(spend.plus(self._in_flight, begun), ended)
            self._submit(promise, None)
        return promise

    def write_off(self) -> Spend:
        """Forgive unconfirmed spend, but for calls in flight and open batches. Returns how much."""
        self.read_now(_forgive_rows)
        with self._ready, LOCK:
            for batch in [each for each in self.batches.values() if each.is_missing]:
                if batch.token not in self.watched:
                    self._rows |= {batch.key: None, batch.lines_key: None}
                    del self.batches[batch.token]
            before = spend.total(self._settled).unconfirmed
            self._settled = {name: Charge(each.confirmed) for name, each in self._settled.items()}
            for batch in self.batches.values():
                kept = {name: Charge(ZERO, each.unconfirmed) for name, each in batch.spend.items()}
                self._settled = spend.plus(self._settled, kept)
            forgiven = before.minus(spend.total(self._settled).unconfirmed)
            for account, tokens in self.accounts.items():
                account.settled = Charge(account.settled.confirmed, self._open_spend(tokens))
                replayed = self._open_spend(filter(tokens.get, tokens))
                account.replayed = Charge(account.replayed.confirmed, replayed)
        self.read_now(lambda _: self._unsaved)
        return forgiven

    def _open_spend(self, tokens: Iterable[str]) -> Spend:
        batches = filter(None, map(self.batches.get, tokens))
        return functools.reduce(Spend.plus, (each.worst.unconfirmed for each in batches), ZERO)

    def release(self, user: object) -> None:
        with _opening:
            self.users.discard(user)
            if not self.users:
                self.close()

    def close(self) -> None:
        if self.pid != os.getpid() or self._closing:
            return
        with self._ready:
            self._closing = True
            self._ready.notify()
        self._thread.join()
        atexit.unregister(self.close)
        if self._writable:
            del _writers[self.path]
        if self._unsaved:
            raise self._unsaved

    def _submit(self, promise: AnyPromise, query: Query | None) -> None:
        if self.pid != os.getpid():
            promise.set_result(_forked(self.path))
            return
        with self._ready:
            if self._closing:
                promise.set_result(closed(self.path))
            else:
                self._jobs.append((promise, query))
                self._ready.notify()

    def _serve(self) -> None:
        closing = False
        while not closing:
            with self._ready:
                self._ready.wait_for(lambda: self._jobs or self._closing)
                jobs, rows, spent, closing = self._jobs, self._rows, self.spent, self._closing
                self._jobs, self._rows = [], {}
            self._commit(rows, spent)
            answers = defaultdict(list)
            for promise, query in jobs:
                answer = self._ask(query) if query else self._unsaved
                if isinstance(promise, concurrent.futures.Future):
                    promise.set_result(answer)
                else:
                    answers[promise.get_loop()].append((promise, answer))
            for loop, group in answers.items():
                with contextlib.suppress(RuntimeError):  # That loop has closed.
                    loop.call_soon_threadsafe(_fulfil, group)
        self._disconnect()

    def _commit(self, rows: Rows, spent: ByModel) -> None:
        self._unsaved = None
        if not rows and spent == self._saved:
            return
        try:
            with self._db as db:
                db.execute("BEGIN")
                kept = [(key, *row) for key, row in rows.items() if row]
                db.executemany("INSERT OR REPLACE INTO entries VALUES (?, ?, ?)", kept)
                gone = [(key,) for key, row in rows.items() if not row]
                db.executemany("DELETE FROM entries WHERE key = ?", gone)
                db.execute("UPDATE spend SET total = ?", [seal(spent)])
            self._saved = spent
        except FAULTS as error:
            self._unsaved = explain(self.path, error)
            with self._ready:
                self._rows = rows | self._rows  # They are paid for, so try them again next time.

    def _ask(self, query: Query) -> Any:
        try:
            return query(self._db)
        except Exception as error:
            return explain(self.path, error)


def _forgive_rows(db: sqlite3.Connection) -> None:
    """A replay charges a row's cost to the patterns inside, so that must be forgiven too."""
    changed = []
    for number, sealed in db.execute("SELECT rowid, body FROM entries"):
        if "cost" in (body := unseal(sealed)) and any(body["cost"][1]):
            changed.append((seal({**body, "cost": Charge(body["cost"][0])}), number))
    with db:
        db.execute("BEGIN")
        db.executemany("UPDATE entries SET body = ? WHERE rowid = ?", changed)


def _fulfil(group: list[tuple[Promise, Any]]) -> None:
    for promise, answer in group:
        if not promise.done():
            promise.set_result(answer)


def closed(path: Path) -> JournalError:
    return JournalError(f"The journal {path} is closed. Keep it open until the run has ended.")


def _forked(path: Path) -> JournalError:
    return JournalError(
        f"The journal {path} is in use by the process that this one was forked from. "
        "Give each process a journal of its own."
    )
