"""`executionkit keys`."""

import re
from typing import Any

import click

from ..gateway import keys as stored
from ..planning._evaluation import as_table
from ..types import Budget
from .lasting import LEDGER_FLAG, LIMIT_FLAGS, describe_window, open_ledger, run_on_ledger
from .options import flag, read_dollars
from .progress import printable, say
from .status import BadInput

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
    if not (secret := run_on_ledger(stored.add(opened, name, caps, timezone or "UTC"))):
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
    if not run_on_ledger(stored.change(opened, name, caps, timezone)):
        raise BadInput(f"No key named {name!r} is in use in {opened._address}. Check --ledger.")
    click.echo(printable(f"Changed {name}."))


@keys.command()
@click.argument("name")
@LEDGER_FLAG
def revoke(name: str, ledger: str | None) -> None:
    """Stop a key at once, by its name or by the key itself. Its history stays."""
    opened = open_ledger(ledger, must_exist=True)
    if re.fullmatch(stored.PATTERN, name):
        found = run_on_ledger(stored.find(opened, name))
        if not found or (key := stored.Key.from_json(found)).is_revoked:
            raise BadInput(f"That key is not in use in {opened._address}.")
        name = key.name
    if not run_on_ledger(stored.revoke(opened, name)):
        raise BadInput(f"No key is named {name!r} in {opened._address}. Check --ledger.")
    click.echo(printable(f"Revoked {name}."))


@keys.command("list")
@LEDGER_FLAG
def list_keys(ledger: str | None) -> None:
    """Show each key's name, and how much of its caps is used."""
    opened, rows = open_ledger(ledger, must_exist=True), [["name", "made", *_WINDOWS, "state"]]
    for key in run_on_ledger(stored.every(opened)):
        budget, cells = key.budget_in(opened), dict.fromkeys(_WINDOWS, "-")
        for kind in () if key.is_revoked else key.caps:
            cells[kind] = run_on_ledger(describe_window(budget, kind))
        state = "revoked" if key.is_revoked else "in use"
        rows.append([" ".join(key.name.split()), key.created[:10], *cells.values(), state])
    click.echo(printable(as_table(rows)) if rows[1:] else f"{opened._address} has no keys.")


def _read_caps(limits: dict[str, Budget | None]) -> dict[str, str]:
    given = {kind: limits[name] for kind, name in _WINDOWS.items()}
    return {kind: str(each.usd) for kind, each in given.items() if each is not None}
