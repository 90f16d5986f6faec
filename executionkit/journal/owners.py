"""Deciding whether a recorded tool result or approval belongs to the caller that asks for it.

Equal requests are told apart by their order. Where that order may differ between runs, a note says
so. Once another run has acted on such a request, no caller gets a result or runs the tool.
"""

import asyncio
import sqlite3
from collections.abc import Mapping
from typing import Any

from .._amounts import LOCK
from ..engine.place import Origin
from ..errors import JournalError
from . import queries
from .entries import Entry
from .format import Row, digest, seal_body
from .session import note_key

_NAME_EACH = "Give each user a kit.child(name=user_id); their work is then new, and runs again"
_IF_CHANGING = (
    "If only a value such as a token or a time has changed, have the tool fetch that itself, and "
    "go on with same_callers=True. If this is another user, give each a kit.child(name=user_id), "
    "under which the tool runs again"
)
_DOUBTS = {
    "unnamed": f"it was asked for under a child Kit that has no name. {_NAME_EACH}",
    "concurrent": "two tasks made the same request at once. Run one caller's tasks with batch or "
    f"fan_out. {_NAME_EACH}",
    "format 1": "it was recorded in format 1, which does not say for whom. In a new journal, "
    "everything runs again, tools too",
    "scopes": "it was recorded under a Kit or scope of another name. Use that name again, or "
    "give each user a kit.child(name=user_id) or a journal of their own",
    "bound": f"it was recorded with other values bound to the tool by partial. {_IF_CHANGING}",
    "closure": f"the tool's closure or object held other values at that time. {_IF_CHANGING}",
    "mixed": f"callers with no name made this request, and got different results. {_NAME_EACH}",
    "moved": "this child Kit made the request from another position of a fan_out. Put the "
    "branches back in their order",
}


def note_asker(entry: Entry) -> None:
    """Note who makes a request that may lead to a tool, and any doubt that this raises."""
    session, place = entry.session, entry.place
    request, task = _name(entry, entry.path, entry.identity), asyncio.current_task()
    counts = session.counts_at(place)
    with LOCK:
        last, session.store.askers[request] = session.store.askers.get(request), task
        children = hash(place.unnamed)
        is_shared = place.parts and counts.setdefault((request, ""), children) != children
    if place.names:
        session.named_requests.add(request)
    if request in session.doubts:
        return
    if place.in_unnamed_child or is_shared:
        doubt = "unnamed"
    elif last is not None and last is not task and not last.done():
        doubt = "concurrent"
    else:
        return
    session.doubts[request] = doubt
    session.write_note(f"doubt {request}", doubt=doubt)


class Ownership:
    """The owner of one tool run or approval.

    Attributes:
        owner: What is stored of it. The names of child Kits are in the entry's key.
    """

    def __init__(self, entry: Entry, origin: Origin) -> None:
        self._entry, self._session = entry, entry.session
        self._request = _name(entry, origin.path, origin.identity)
        self._acted_note = f"acted {_name(entry, origin.home, origin.identity)}"
        self._for_anyone = f"{origin.path} {origin.identity}"
        place = entry.place
        self.owner: dict[str, Any] = {"scopes": digest(place.scope_names), "bound": place.bound}
        self.owner |= {"closure": place.closure} if place.closure else {}
        # Callers that only their order tells apart note their results under one path.
        self._results_path = None
        if origin.task and not (place.names or place.items):
            shared = [place.shared_path, origin.identity, entry.identity, self.owner]
            self._results_path = f"#results {digest(shared)}"

    async def check(self, row: Row | None) -> None:
        """Raise unless `row`, if there is one, may be replayed, or else the action may be taken."""

        def read_notes(db: sqlite3.Connection) -> list[Any]:
            names = self._acted_note, f"doubt {self._request}"
            is_mixed = row and self._results_path and queries.rows_differ(db, self._results_path)
            return [*(queries.get(db, note_key(name)) for name in names), is_mixed]

        session, request = self._session, self._entry.request
        self._acted, noted, is_mixed = await session.read(read_notes)
        doubt = noted.body["doubt"] if noted else session.doubts.get(self._request)
        doubt = doubt or ("mixed" if is_mixed else None)
        if not session.journal.same_callers and (reason := self._reason_to_refuse(row, doubt)):
            # This caller has taken another's turn, so the other's record would no longer be found.
            session.refusals[self._for_anyone if reason == "format 1" else self._request] = reason
            raise JournalError(
                f"The journal {session.store.path} cannot tell whose the {request['kind']} "
                f"{request['name']!r} is, so that was neither replayed nor run: {_DOUBTS[reason]}. "
                "Only for a script with the same callers as before, in the same order, open it "
                "with same_callers=True."
            )

    def note_action(self) -> None:
        if not self._acted:
            self._session.write_note(self._acted_note, run=self._session.run, on=self._request)

    def note_result(self, value: object) -> None:
        if self._results_path:
            note = self._results_path, seal_body({"result": digest(value)})
            self._session.store.write({note_key(f"result {self._entry.key.hex()}"): note})

    def _reason_to_refuse(self, row: Row | None, doubt: str | None) -> str | None:
        if row is None:
            if self._acted and self._acted.body["run"] != self._session.run:
                on = self._acted.body["on"]
                if doubt or (on != self._request and on not in self._session.named_requests):
                    return doubt or "moved"
            refusals = self._session.refusals
            return refusals.get(self._request) or refusals.get(self._for_anyone)
        if row.is_format_1:
            return "format 1" if self._entry.place.in_child else doubt
        return doubt or difference(row.body["owner"], self.owner)


def difference(recorded: Mapping[str, Any], owner: Mapping[str, Any]) -> str | None:
    """The part in which two owners differ. A variable that only one closure has does not count."""
    then, now = recorded.get("closure", {}), owner.get("closure", {})
    parts = [part for part in ("scopes", "bound") if recorded[part] != owner[part]]
    parts += ["closure" for name in then.keys() & now.keys() if then[name] != now[name]]
    return next(iter(parts), None)


def _name(entry: Entry, path: str, identity: str) -> str:
    return digest([path, identity, entry.place.names])
