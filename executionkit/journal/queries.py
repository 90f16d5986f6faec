"""The questions that are put to an open file. They run on the store's thread."""

import sqlite3
from collections.abc import Iterator, Mapping
from typing import Any

from ..engine.place import Origin
from .format import Row, seal, unseal

_UNDER = "(path = :path OR (path > :path || '/' AND path < :path || '0'))"  # "0" follows "/".


def get(db: sqlite3.Connection, key: bytes) -> Row | None:
    """The row under `key`, or the one that it refers to."""
    found = db.execute("SELECT rowid, body FROM entries WHERE key = ?", [key]).fetchone()
    if found is None:
        return None
    row = Row(key, found[0], unseal(found[1]))
    return get(db, bytes.fromhex(row.body["same_as"])) if "same_as" in row.body else row


def replace_body(db: sqlite3.Connection, key: bytes, body: Mapping[str, Any]) -> None:
    """The row keeps its number, which says what came before it."""
    db.execute("UPDATE entries SET body = ? WHERE key = ?", [seal(body), key])


def has_rows_under(db: sqlite3.Connection, path: str) -> bool:
    return bool(db.execute(f"SELECT 1 FROM entries WHERE {_UNDER}", {"path": path}).fetchone())


def has_old_row_after(db: sqlite3.Connection, number: int, path: str) -> bool:
    """Whether the next row at `path` is of format 1 or 2."""
    query = "SELECT key FROM entries WHERE path = ? AND rowid > ? ORDER BY rowid"
    found = db.execute(query, [path, number]).fetchone()
    row = get(db, found[0]) if found else None
    return bool(row and row.is_before_format_3)


def tools_after(
    db: sqlite3.Connection, number: int, path: str, origin: Origin | None = None
) -> Iterator[tuple[int, str]]:
    """The row number and path of each later tool under `path`.

    With an `origin`, only those of its tool loop, or of its caller's later turns.
    """
    query = f"SELECT rowid, path, body FROM entries WHERE {_UNDER} AND rowid > :number"
    for later, its_path, sealed in db.execute(query, {"path": path, "number": number}):
        body = unseal(sealed)
        if body["request"]["kind"] == "tool" and (origin is None or _may_follow(body, origin)):
            yield later, its_path


def _may_follow(body: dict[str, Any], origin: Origin) -> bool:
    is_same_loop = body.get("task", origin.task) == origin.task  # Format 1 does not say.
    return bool(is_same_loop or body.get("later_turn_of") == origin.caller)


def bodies(db: sqlite3.Connection, path: str | None = None) -> Iterator[dict[str, Any]]:
    """The entries at `path`, or all of them, oldest first."""
    where, values = ("", []) if path is None else ("WHERE path = ?", [path])
    rows = db.execute(f"SELECT body FROM entries {where} ORDER BY rowid", values)
    found = (unseal(sealed) for (sealed,) in rows)
    return (body for body in found if "request" in body and "same_as" not in body)


def tool_rows(db: sqlite3.Connection) -> Iterator[tuple[str, Row]]:
    """The path and the row of each tool run, oldest first."""
    query = "SELECT key, rowid, path, body FROM entries WHERE instr(body, ?) ORDER BY rowid"
    for key, number, path, sealed in db.execute(query, ['"kind":"tool"']):
        if (body := unseal(sealed)).get("request", {}).get("kind") == "tool":
            yield path, Row(key, number, body)


def is_unfinished(tool: Mapping[str, Any]) -> bool:
    """Whether a tool began, and neither the journal nor a person has said what it did."""
    if "resolution" in tool:
        return False
    return "value" not in tool or (tool["value"][1] == "timeout" and "idempotent" not in tool)


def may_have_acted(tool: Mapping[str, Any]) -> bool:
    """Not if it was refused, or if another record now stands for it."""
    was_refused = "value" in tool and tool["value"][1] == "rejected"
    return not was_refused and tool.get("resolution") != "passed on"


def rows_differ(db: sqlite3.Connection, path: str) -> bool:
    """Whether the rows at `path` differ."""
    query = "SELECT min(body) != max(body) FROM entries WHERE path = ?"
    return bool(db.execute(query, [path]).fetchone()[0])


def next_number(db: sqlite3.Connection, name: str, batch: int) -> int:
    """How many times a batch has numbered `name` before."""
    on_conflict = "ON CONFLICT (name, batch) DO UPDATE SET count = count + 1"
    db.execute(f"INSERT INTO seen VALUES (?, ?, 0) {on_conflict}", [name, batch])
    query = "SELECT count FROM seen WHERE name = ? AND batch = ?"
    return int(db.execute(query, [name, batch]).fetchone()[0])


def most_numbered(db: sqlite3.Connection, name: str) -> int:
    query = "SELECT coalesce(max(count) + 1, 0) FROM seen WHERE name = ?"
    return int(db.execute(query, [name]).fetchone()[0])
