"""`executionkit spend`."""

from collections.abc import Sequence
from decimal import Decimal
from pathlib import Path
from typing import Any

import click

from ..engine.budget.tags import AMOUNTS
from ..errors import LedgerError
from ..ledger.ledger import Ledger
from ..planning._evaluation import as_table
from ..sync import run_sync
from ..types import Budget, TokenUsage
from .files import check_export, check_size, write_table
from .files.table import Output
from .lasting import open_ledger, run_on_ledger
from .progress import say
from .status import BadInput, Stopped
from .wording import amount, count, describe_error, dollars


def show_spend(
    path: str | None, by: Sequence[str], export: Path | None, **filters: str | None
) -> None:
    ledger = open_ledger(path, must_exist=True)
    names = list(dict.fromkeys(each.strip() for each in ",".join(by).split(",") if each.strip()))
    if filters["budget"] is not None:
        _check_budget(ledger, filters["budget"])
    if export:
        check_export(export, AMOUNTS, {"the ledger": Path(ledger._address)})
    rows, [total] = (run_on_ledger(ledger.report(each, **filters)) for each in (names, []))
    if export:
        _export(export, [*names, *AMOUNTS], rows)
    elif not rows:
        click.echo("No call is in the ledger" + " for those flags" * any(filters.values()) + ".")
    else:
        click.echo(_describe(names, rows if names else [], total))
    if sum(row["llm_calls"] for row in rows) > total["llm_calls"]:
        say("A call that was under several budgets is in the row of each, and in the total once.")
    if total["unpriced_tokens"]:
        say(f"The dollars leave out {count(total['unpriced_tokens'], 'token')} that had no price.")


def write_off_budget(path: str | None, name: str) -> None:
    ledger = open_ledger(path, must_exist=True)
    _check_budget(ledger, name)
    try:
        forgiven = run_sync(ledger.budget(name, total=Budget()).write_off())
    except LedgerError as error:
        raise Stopped(describe_error(error)) from None
    click.echo(f"Wrote off {amount(forgiven)} of unconfirmed spend.")


def _check_budget(ledger: Ledger, name: str) -> None:
    async def read() -> TokenUsage:  # Making the budget checks its name.
        return await ledger.budget(name, total=Budget()).read_usage()

    usage = run_on_ledger(read())
    if not usage.llm_calls:
        raise BadInput(
            f"{ledger._address} has no call under the name {name!r}. Check the ledger and the name."
        )


def _describe(names: list[str], rows: Sequence[dict[str, Any]], total: dict[str, Any]) -> str:
    def amounts(row: dict[str, Any]) -> list[str]:
        money = (dollars(row[each]) for each in ("usd", "unconfirmed_usd"))
        return [f"{row['llm_calls']:,}", f"{row['tokens']:,}", *money]

    groups = [[_on_one_line(row[name] or "-") for name in names] for row in rows]
    groups = [names, *groups, ["Total", *[""] * (len(names) - 1)]] if names else [[""], ["Total"]]
    widths = [max(map(len, column)) for column in zip(*groups, strict=True)]
    firsts = ("  ".join(map(str.ljust, each, widths)) for each in groups)
    others = [["calls", "tokens", "dollars", "unconfirmed"], *map(amounts, [*rows, total])]
    return as_table([[first, *rest] for first, rest in zip(firsts, others, strict=True)])


def _on_one_line(text: str) -> str:
    return " ".join("".join(e if e.isprintable() else " " for e in text).split())


def _export(path: Path, columns: list[str], rows: Sequence[dict[str, Any]]) -> None:
    cells = [[float(e) if isinstance(e, Decimal) else e for e in row.values()] for row in rows]
    check_size(path, "--export", len(rows), len(columns))
    try:
        write_table(path, Output(columns, cells.__iter__))
    except OSError as error:
        raise Stopped(f"{path} could not be written ({error.strerror}).") from None
    click.echo(f"Wrote {count(len(rows), 'row')} to {path}.")
