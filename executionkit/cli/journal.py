"""`executionkit journal`."""

import contextlib
import sqlite3
from collections.abc import Iterator
from pathlib import Path
from typing import Any, Literal

import click

from .._resume import Journal
from ..errors import JournalError
from ..journal import queries
from ..journal.format import decode_charge
from ..journal.hosts import accept_host, host_of
from ..types import TokenUsage
from .files import check_export, check_size, write_table
from .files.table import Output, Row, Table
from .progress import printable
from .status import BadInput, Stopped
from .wording import amount, count

_COLUMNS = {
    "model": str,
    "reply": str,
    "tool_calls": str,
    "finish_reason": str,
    "input_tokens": int,
    "output_tokens": int,
    "usd": float,
}


def show_journal(path: Path) -> None:
    with _opened(path, "replay") as journal:
        summary, unfinished = journal.summary(), journal.unfinished_tools()
    click.echo(
        f"Calls: {summary.calls_done:,} done, {summary.calls_failed:,} failed, "
        f"{summary.calls_unconfirmed:,} unconfirmed"
    )
    if summary.tools_done or summary.tools_unfinished:
        click.echo(f"Tools: {summary.tools_done:,} done, {summary.tools_unfinished:,} unfinished")
    for each in unfinished:
        began = f", began {each.began:%Y-%m-%d %H:%M:%S} UTC" if each.began else ""
        click.echo(f"  {each.name} may have run (id {each.id}{began})")
    click.echo(f"Spend: {_describe(summary.usage)}")
    for model, usage in summary.by_model.items():
        click.echo(f"  {printable(model)}: {_describe(usage)}")
    for name, calls in summary.open_batches.items():
        click.echo(f"Open vendor batch: {printable(name)}, {count(calls, 'call')}")


def _describe(usage: TokenUsage) -> str:
    price = "no known price" if usage.usd is None else amount(usage)
    text = f"{price} for {usage.input_tokens:,} tokens in and {usage.output_tokens:,} out"
    return text + (f", up to {amount(usage.unconfirmed)} unconfirmed" if usage.unconfirmed else "")


def write_off_spend(path: Path) -> None:
    with _opened(path, "resume") as journal:
        click.echo(f"Wrote off {amount(journal.write_off())} of unconfirmed spend.")
    show_journal(path)


def accept_new_host(path: Path, address: str) -> None:
    if not (host := host_of(address.strip())):
        raise BadInput(f"--accept-host {address!r} is no host. Give the one that the error named.")
    with _opened(path, "resume") as journal:
        accept_host(journal._store, host)
    click.echo(f"The replies that are recorded so far now replay for {host}.")


def export_replies(path: Path, target: Path) -> None:
    """One row for each stored reply, oldest first. A journal holds no prompts."""
    check_export(target, list(_COLUMNS), {"the journal": path})
    with Table() as table:
        table.header = list(_COLUMNS)

        def read(db: sqlite3.Connection) -> None:
            for body in queries.bodies(db):
                if body["request"]["kind"] == "call" and "value" in body:
                    table.add(_row(body))

        with _opened(path, "replay") as journal:
            journal._store.read_now(read)
        check_size(target, "--export", len(table), len(_COLUMNS))
        try:
            write_table(target, Output(table.columns, table.__iter__, kinds=_COLUMNS))
        except OSError as error:
            raise Stopped(f"{target} could not be written ({error.strerror}).") from None
        click.echo(f"Wrote {len(table):,} {'reply' if len(table) == 1 else 'replies'} to {target}.")


def _row(body: dict[str, Any]) -> Row:
    reply, cost = body["value"], decode_charge(body["cost"]).to_usage()
    calls = [{"name": each["name"], "arguments": each["arguments"]} for each in reply["tool_calls"]]
    return [
        body["request"]["model"],
        reply["content"],
        calls or None,
        reply["finish_reason"],
        cost.input_tokens,
        cost.output_tokens,
        None if cost.usd is None else float(cost.usd),
    ]


@contextlib.contextmanager
def _opened(path: Path, mode: Literal["resume", "replay"]) -> Iterator[Journal]:
    try:
        if mode == "resume":  # That alone would make a journal of an empty file.
            Journal(path, mode="replay").close()
        with Journal(path, mode=mode) as journal:
            yield journal
    except JournalError as error:
        beside = path.with_suffix(".journal")
        hint = f"Did you mean {beside}?" if beside != path and beside.exists() else ""
        message = str(error).replace("Choose another path.", hint)
        raise BadInput(message.replace(", or choose another path", "").strip()) from None
