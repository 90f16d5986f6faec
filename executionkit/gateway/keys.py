"""The gateway's keys, in a ledger. Only their hashes are stored, with each one's caps."""

import datetime
import hashlib
import json
import secrets
from decimal import Decimal
from typing import NamedTuple, Self

from ..ledger._records import Records
from ..ledger._totals import to_json
from ..ledger.ledger import Ledger, LedgerBudget
from ..types import Budget

PREFIX = "ek-"
PATTERN = rf"{PREFIX}[0-9a-f]{{48}}"


class Key(NamedTuple):
    """It spends the ledger's budget of its name. The order of these fields is a stored format.

    Attributes:
        caps: The dollars for each kind of window, as text.
    """

    name: str
    caps: dict[str, str]
    timezone: str
    created: str
    is_revoked: bool = False

    @classmethod
    def from_json(cls, text: str) -> Self:
        return cls(*json.loads(text))

    def budget_in(self, ledger: Ledger) -> LedgerBudget:
        day, month, total = (
            Budget(usd=Decimal(self.caps[each])) if each in self.caps else None
            for each in ("day", "month", "total")
        )
        return ledger.budget(self.name, day=day, month=month, total=total, timezone=self.timezone)


def new_secret() -> str:
    return PREFIX + secrets.token_hex(24)


def _address(secret: str) -> str:
    """A key is long and random, so a quick hash is enough."""
    return f"keys\t{hashlib.sha256(secret.encode(errors='replace')).hexdigest()}"


async def find(ledger: Ledger, secret: str) -> str | None:
    """A key as JSON. It reads the ledger each time, so that a revoked key stops at once."""

    async def read(records: Records) -> str | None:
        await records.load([address := _address(secret)])
        return records.get(address)

    return await ledger._edit(read)


async def every(ledger: Ledger) -> list[Key]:
    texts = await ledger._edit(lambda records: records.scan("keys"))
    return sorted(map(Key.from_json, texts.values()), key=lambda each: (each.name, each.created))


async def add(ledger: Ledger, name: str, caps: dict[str, str], timezone: str) -> str | None:
    """The new key's secret, or `None` if a key of that name is in use."""
    now = datetime.datetime.now(datetime.UTC).isoformat(timespec="seconds")
    key, secret = Key(name, caps, timezone, now), new_secret()
    key.budget_in(ledger)

    async def write(records: Records) -> str | None:
        found = await _in_use(records, name)
        if found and found[0] != _address(secret):
            return None
        records.set(_address(secret), to_json(key))
        return secret

    return await ledger._edit(write)


async def change(ledger: Ledger, name: str, caps: dict[str, str], timezone: str | None) -> bool:
    """Caps that are not given stay. False if no key of that name is in use."""
    Key(name, caps or {"total": "0"}, timezone or "UTC", "").budget_in(ledger)

    async def write(records: Records) -> bool:
        if found := await _in_use(records, name):
            address, key = found
            key = key._replace(caps=key.caps | caps, timezone=timezone or key.timezone)
            records.set(address, to_json(key))
        return bool(found)

    return await ledger._edit(write)


async def revoke(ledger: Ledger, name: str) -> bool:
    """False if no key has ever had that name."""

    async def write(records: Records) -> None:
        if found := await _in_use(records, name):
            records.set(found[0], to_json(found[1]._replace(is_revoked=True)))

    await ledger._edit(write)
    return any(each.name == name for each in await every(ledger))


async def _in_use(records: Records, name: str) -> tuple[str, Key] | None:
    keys = {f"keys\t{at}": Key.from_json(text) for at, text in (await records.scan("keys")).items()}
    return next(((at, e) for at, e in keys.items() if e.name == name and not e.is_revoked), None)
