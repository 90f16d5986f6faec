"""What a store must do, and the reads and writes of one transaction on it.

A record has a group, a key and a text. Its *address* is the first two, with a tab between them.
docs/ledger.md describes them all, since they are a stored format.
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
