"""A ledger's records in Redis, which many machines share. Each group is a hash."""

import re
import secrets
from collections.abc import Mapping, Sequence
from typing import Any

from ..errors import LedgerError
from ..integrations.redis._connection import Connection, address_of, unavailable
from ._records import PAGE, VERSION, Busy, Page
from ._totals import to_json

SILENT_SECONDS = 10.0  # A process that is silent for this long is taken to be dead.

# The braces put all the keys in one slot of a cluster.
_LOCK = f"executionkit:v{VERSION}:{{ledger}}:lock"
_LOCK_MS = 2000  # A process that dies in a transaction keeps the others out for this long.


class RedisStore:
    _connection: Connection | None = None
    _token = ""

    def __init__(self, url: str) -> None:
        self._url, self.title = url, f"The ledger at {address_of(url)}"
        self.renew_seconds = SILENT_SECONDS / 4

    async def begin(self, owner: str, addresses: Sequence[str]) -> dict[str, str]:
        connection = self._connection = self._connection or Connection(self._url)
        await connection.check()
        await connection.warn_of_eviction(keys_expire=False)
        self._token = f"{owner}.{secrets.token_hex(4)}"
        times = {"lock_ms": _LOCK_MS, "alive_ms": round(SILENT_SECONDS * 1000)}
        return _by_address(addresses, await self._run("begin", addresses, owner=owner, **times))

    async def read(self, addresses: Sequence[str]) -> dict[str, str]:
        return _by_address(addresses, await self._run("read", addresses))

    async def scan(self, group: str, prefix: str, cursor: str) -> Page:
        pattern = re.sub(r"[][*?\\]", r"\\\g<0>", prefix) + "*"
        more, found = await self._run("scan", [group, cursor or "0", pattern, str(PAGE)])
        texts = list(map(_as_text, found))
        return Page(texts[::2], texts[1::2], "" if _as_text(more) == "0" else _as_text(more))

    async def dead(self, owners: Sequence[str]) -> list[str]:
        return list(map(_as_text, await self._run("dead", owners))) if owners else []

    async def commit(self, changes: Mapping[str, str | None]) -> None:
        await self._run("commit", [[address, text or ""] for address, text in changes.items()])

    async def disconnect(self) -> None:
        await self.close()

    async def close(self) -> None:
        if connection := self._connection:
            self._connection = None
            await connection.close()

    async def _run(self, step: str, items: Sequence[Any], **fields: Any) -> Any:
        assert self._connection
        request = {"step": step, "token": self._token, "items": items, **fields}
        if (reply := await self._connection.run("records", [_LOCK], to_json(request))) is None:
            raise Busy
        return reply

    def explain(self, error: Exception) -> tuple[LedgerError, bool]:
        from redis.exceptions import RedisError

        if isinstance(error, Busy):
            cause = "is locked by other processes. Check that none is stuck"
        elif isinstance(error, RedisError | OSError):
            return LedgerError(str(unavailable(self._url, "the ledger", error))), True
        else:
            cause = f"is damaged ({type(error).__name__}). Restore it, or use another database"
        return LedgerError(f"{self.title} {cause}. No call is sent without it."), isinstance(
            error, Busy
        )


def _as_text(value: bytes | str) -> str:
    return value.decode() if isinstance(value, bytes) else value


def _by_address(addresses: Sequence[str], texts: Sequence[Any]) -> dict[str, str]:
    return {each: _as_text(text) for each, text in zip(addresses, texts, strict=True) if text}
