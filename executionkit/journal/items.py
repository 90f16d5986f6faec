"""The items of a batch in a journal: each one's branch, and which of its replies are bad."""

import re
import sqlite3
from collections.abc import Awaitable, Sequence

from ..engine.place import ItemReplay, Place
from . import queries
from .format import digest
from .session import JournalSession, note_key

_BRANCH = re.compile(r"/([0-9a-f]{32}\.\d+)(?:/|$)")  # A digest, and its number among equal ones.


def number_item(session: JournalSession, batch: int, path: str) -> Awaitable[int]:
    """How many of the batch's items have had this path before."""
    return session.read(lambda db: queries.next_number(db, f"{session.run} {path}", batch))


def count_items(session: JournalSession, path: str) -> Awaitable[int]:
    """The most items with this path that any batch of this run has begun."""
    return session.read(lambda db: queries.most_numbered(db, f"{session.run} {path}"))


def other_item(place: Place, path: str) -> tuple[ItemReplay, str] | None:
    """If `path` is in another item of a batch around `place`: our item there, and its branch."""
    for item in place.items:
        found = path.startswith(item.batch.path) and _BRANCH.match(path, len(item.batch.path))
        if found and found[1] != item.branch:
            return item, found[1]
    return None


def has_records(session: JournalSession, path: str) -> Awaitable[bool]:
    return session.read(lambda db: queries.has_rows_under(db, path))


def which_have_records(session: JournalSession, paths: Sequence[str]) -> Awaitable[list[bool]]:
    return session.read(lambda db: [queries.has_rows_under(db, each) for each in paths])


async def earlier_branch(session: JournalSession, parent: str, by_id: str, by_content: str) -> str:
    """An item's branch. One that was recorded before it had an id keeps the branch that it had."""
    name = f"item {parent}/{by_id}"

    def find(db: sqlite3.Connection) -> str:
        if note := queries.get(db, note_key(name)):
            return str(note.body["branch"])
        if queries.has_rows_under(db, f"{parent}/{by_id}"):
            return by_id
        return by_content if queries.has_rows_under(db, f"{parent}/{by_content}") else by_id

    branch: str = await session.read(find)
    if branch == by_content:
        session.write_note(name, branch=branch)
    return branch


async def should_draw_anew(session: JournalSession, place: Place, item: ItemReplay) -> bool:
    """Note that an item has failed on its replies, and say whether it is to run again.

    If it had failed on the same ones before, those after its last tool run become `stale`. Replies
    on which it once succeeded are kept, since the fault is then likely to be in new code.
    """
    name = f"failed {place.path} {digest(place.names)}"

    def find_stale(db: sqlite3.Connection) -> set[bytes]:
        note, first = queries.get(db, note_key(name)), min(n for n, _ in item.replies.values())
        if not all(is_old or (note and n < note.number) for n, is_old in item.replies.values()):
            return set()
        last_tool = max((n for n, _ in queries.tools_after(db, first, place.path)), default=0)
        return {key for key, (number, _) in item.replies.items() if number > last_tool}

    if item.replies and not (item.has_new_work or item.stale or session.replay_only):
        item.stale = await session.read(find_stale)
        if item.stale:
            return True
    session.write_note(name)
    return False
