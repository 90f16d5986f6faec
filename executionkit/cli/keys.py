"""`executionkit keys`."""

import re
from collections.abc import Awaitable
from typing import Any, TypeVar

import click

from ..errors import LedgerError
from ..gateway import keys as stored
from ..planning._evaluation import as_table
from ..sync import run_sync
from ..types import Budget
from .lasting import LEDGER_FLAG, LIMIT_FLAGS, open_ledger
from .options import flag, read_dollars
from .progress import printable, say
from .status import BadInput
from .wording import describe_error, dollars

T = TypeVar("T")

_TOTAL_FLAG = flag("--usd", "CAP", "The most that it may ever spend.", type=read_dollars)
_WINDOWS = {"day": "usd_per_day", "month": "usd_per_month", "total": "usd"}


@click.group()
def keys() -> None:
    """Manage the keys that `serve` takes. Each has its own caps and history."""


@keys.command()
@click.argument("name")
@_TOTAL_FLAG
@LIMIT_FLAGS
def add(name: str, ledger: str | None, timezone: str | None, **limits: Any) -> None:
    """Make a key, and print it. It is not stored, so it cannot be shown again."""
    if not (caps := _read_caps(limits)):
        raise BadInput("Give the key a cap: --usd-per-day, --usd-per-month or --usd.")
    opened = open_ledger(ledger)
    if not (secret := _run(stored.add(opened, name, caps, timezone or "UTC"))):
        raise BadInput(
            f"A key named {name!r} is in use. Change its caps with `keys change`, or replace it "
            "after `keys revoke`."
        )
    click.echo(secret)
    say(f"It works on a gateway that serves {opened._address}. Keep it: it cannot be shown again.")


@keys.command()
@click.argument("name")
@_TOTAL_FLAG
@LIMIT_FLAGS
def change(name: str, ledger: str | None, timezone: str | None, **limits: Any) -> None:
    """Change some of a key's caps, at once. What it has spent still counts."""
    if not ((caps := _read_caps(limits)) or timezone):
        raise BadInput("Give what to change: --usd-per-day, --usd-per-month, --usd or --timezone.")
    opened = open_ledger(ledger, must_exist=True)
    if not _run(stored.change(opened, name, caps, timezone)):
        raise BadInput(f"No key named {name!r} is in use in {opened._address}. Check --ledger.")
    click.echo(printable(f"Changed {name}."))


@keys.command()
@click.argument("name")
@LEDGER_FLAG
def revoke(name: str, ledger: str | None) -> None:
    """Stop a key at once, by its name or by the key itself. Its history stays."""
    opened = open_ledger(ledger, must_exist=True)
    if re.fullmatch(stored.PATTERN, name):
        found = _run(stored.find(opened, name))
        if not found or (key := stored.Key.from_json(found)).is_revoked:
            raise BadInput(f"That key is not in use in {opened._address}.")
        name = key.name
    if not _run(stored.revoke(opened, name)):
        raise BadInput(f"No key is named {name!r} in {opened._address}. Check --ledger.")
    click.echo(printable(f"Revoked {name}."))


@keys.command("list")
@LEDGER_FLAG
def list_keys(ledger: str | None) -> None:
    """Show each key's name, and how much of its caps is used."""
    opened, rows = open_ledger(ledger, must_exist=True), [["name", "made", *_WINDOWS, "state"]]
    for key in _run(stored.every(opened)):
        budget, cells = key.budget_in(opened), dict.fromkeys(_WINDOWS, "-")
        for kind, limit in {}.items() if key.is_revoked else budget._limits.items():
            usage = _run(budget.read_usage(kind))
            used = (usage.usd or 0) + ((usage.unconfirmed and usage.unconfirmed.usd) or 0)
            cells[kind] = f"{dollars(used)} of {dollars(limit.usd or 0)}"
        state = "revoked" if key.is_revoked else "in use"
        rows.append([" ".join(key.name.split()), key.created[:10], *cells.values(), state])
    click.echo(printable(as_table(rows)) if rows[1:] else f"{opened._address} has no keys.")


def _read_caps(limits: dict[str, Budget | None]) -> dict[str, str]:
    given = {kind: limits[name] for kind, name in _WINDOWS.items()}
    return {kind: str(each.usd) for kind, each in given.items() if each is not None}


def _run(work: Awaitable[T]) -> T:
    try:
        return run_sync(work)
    except (ValueError, LedgerError) as error:
        raise BadInput(describe_error(error)) from None
