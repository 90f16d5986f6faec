"""What a store must do, and the reads and writes of one transaction on it.

This is version 1 of a stored format. A record has a group, a key and a JSON text. Its *address*
is the group and the key, with a tab between them. SQLite has one table, `records(address, text)`.
In Redis, a group is the hash `executionkit:v1:{ledger}:GROUP`.

A *spend* is a list: calls, input tokens, output tokens, cached tokens, dollars in units of 10^-18,
tokens with no price, and reasoning tokens. An empty list is zero. A text with several fields is a
list of them, in order. The groups are:

- `budgets`: The key is a budget's name as JSON, and the text is its `Totals`. The windows go from
  total to hour, and each is a `Period` with its two charges written as four spends.
- `holds OWNER`, `kept OWNER` and `lapsed`: The key is an id, and the text is the `Hold` of a call
  that is in flight, is in a vendor batch, or belonged to a dead process.
- `owners`: The key is a process's id. The text has its number of commits, and the time until which
  its vendor batches stay reserved.
- `days`: The key is a date that has a history, and the text is 1.
- `history DATE`: The key lists the budget, whether that is the call's first budget, the model and
  the tags. The text has calls, input tokens, output tokens, dollars, tokens with no price,
  unconfirmed dollars, unconfirmed tokens, and the budget's number of write-offs at the last change.
- `keys`: The key is the SHA-256 of a gateway's key, and the text is its `gateway.keys.Key`.
- `used`: The key names a paused state, and the text says who resumed it.
"""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple, Protocol

from ..errors import LedgerError

VERSION = 1
PAGE = 2000  # Records. No scan keeps other processes out for long.


class Busy(Exception):
    """Another process is changing the store."""


class Page(NamedTuple):
    """Some records of a group. A `cursor` that is not empty leads to more, and some repeats."""

    keys: list[str]
    texts: list[str]
    cursor: str


class Store(Protocol):
    """Used only on the ledger thread's loop, for one transaction at a time.

    Attributes:
        renew_seconds: A process that holds anything must begin a transaction this often.
    """

    title: str
    renew_seconds: float

    async def begin(self, owner: str, addresses: Sequence[str]) -> dict[str, str]:
        """Keep other processes out, show that `owner` is alive, and read. May raise `Busy`."""

    async def read(self, addresses: Sequence[str]) -> dict[str, str]:
        """The texts of those that exist."""

    async def scan(self, group: str, prefix: str, cursor: str) -> Page: ...

    async def dead(self, owners: Sequence[str]) -> list[str]: ...

    async def commit(self, changes: Mapping[str, str | None]) -> None:
        """Make all of the changes, or none. `None` deletes."""

    async def disconnect(self) -> None:
        """After a failure, drop the connection and any transaction."""

    async def close(self) -> None:
        """Once the process holds nothing, drop all that is open. The store can be used again."""

    def explain(self, error: Exception) -> tuple[LedgerError, bool]:
        """The error for a user, and whether it may pass in a few seconds."""


class Records:
    """A record must be loaded before it is read."""

    def __init__(self, store: Store) -> None:
        self.store = store
        self.changes: dict[str, str | None] = {}
        self._texts: dict[str, str | None] = {}

    async def begin(self, owner: str, addresses: Iterable[str]) -> None:
        self._texts = dict.fromkeys(addresses)
        self._texts.update(await self.store.begin(owner, list(self._texts)))

    async def load(self, addresses: Iterable[str]) -> None:
        if new := dict.fromkeys(each for each in addresses if each not in self._texts):
            self._texts.update(new | await self.store.read(list(new)))

    async def scan(self, group: str, enough: float = math.inf) -> dict[str, str]:
        """A group's records, less those that this transaction has deleted."""
        found, cursor = dict[str, str](), ""
        while True:
            keys, texts, cursor = await self.store.scan(group, "", cursor)
            for key, text in zip(keys, texts, strict=True):
                if now := self._texts.setdefault(f"{group}\t{key}", text):
                    found[key] = now
            if not cursor or len(found) >= enough:
                return found

    def get(self, address: str) -> str | None:
        return self._texts[address]

    def set(self, address: str, text: str | None) -> None:
        if address not in self._texts or self._texts[address] != text:
            self._texts[address] = self.changes[address] = text
