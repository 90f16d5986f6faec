"""Finding how a recorded run trimmed a request, so that a resume sends the same one.

The window, the limits or the rules may have changed since. A journal's note `trimming DIGEST` has
the `Trimming` that a request was sent with, the `cost` of getting there, and the `limits` that
its `overflow` was found under.

Formats 1 and 2 have no such notes. Their loops dropped one message at a time, and their cut results
lost their ends.
"""

import contextlib
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

from ..._amounts import Charge
from ...engine.attempt import Call
from ...engine.place import Counts
from ...engine.scope import CONTEXT, Scope, changed_context
from ...errors import LLMError
from ...journal import queries
from ...journal.actions import NotRecorded, next_note_name, only_recorded
from ...journal.replay import charge_replay, has_reply
from ...journal.session import JournalSession, note_key
from ._record import Trimming
from ._steps import start_by_count
from ._summaries import Summarizer, summarize_some
from ._window import Transcript


class RecordedRequest:
    """One request of a loop. `call_for` gives the call that a trimming would lead to."""

    def __init__(
        self,
        journal: JournalSession,
        said: Transcript,
        call_for: Callable[[Trimming], Call],
        most: int | None,
        summarizer: Summarizer | None,
    ) -> None:
        self._journal, self._said, self._call_for = journal, said, call_for
        self._most, self._summarizer, place = most, summarizer, CONTEXT.get().place
        self._counts = journal.counts_at(place)
        details = said.checksum(len(said)), most, bool(summarizer)
        self._name = next_note_name("trimming", details, is_personal=bool(summarizer))
        self._has_missed = place.path, f"no format 2 {place.names}"

    def note(self, done: Trimming, cost: Charge, limits: str) -> None:
        if self._name:
            self._journal.write_note(self._name, trimming=asdict(done), cost=cost, limits=limits)

    async def noted(self, limits: str) -> Trimming | None:
        """The trimming of the note, if its request was answered. Its cost is then counted."""
        if (name := self._name) is None:
            return None
        row = await self._journal.read(lambda db: queries.get(db, note_key(name)))
        if row is None or not await self.has_reply(done := Trimming(**row.body["trimming"])):
            return None
        await charge_replay(row, CONTEXT.get())
        return done if row.body["limits"] == limits else replace(done, overflow=None)

    async def has_reply(self, done: Trimming) -> bool:
        return await has_reply(self._call_for(done))

    async def in_format_2(self, earlier: Sequence[Trimming]) -> Trimming | None:
        """The trimming that an earlier format's records show, if they have this request."""
        if not self._journal.store.has_format_2:
            return None
        said, summarizer = self._said, self._summarizer
        start = start_by_count(said, self._most, bool(summarizer), in_steps=False)
        if not (summarizer and start):
            found = Trimming(skipped=start, has_gap=bool(start), is_unseen=bool(start))
            return found if await self.has_reply(found) else None
        # A Kit built on its last summary, but a restored conversation was summarized afresh.
        bases = [replace(e, shortened=0) for e in earlier if e.summary and e.skipped <= start]
        paid, place = None, CONTEXT.get().place  # A run may have stopped just after a summary.
        for base in [] if self._has_missed in self._counts else [*bases, Trimming()]:
            asked: Counts = {}  # A try that fails must not use up a later turn's record.
            on_trial = self._journal.on_trial(place, asked)
            with contextlib.suppress(NotRecorded, BaseExceptionGroup, LLMError):
                with only_recorded(), changed_context(place=on_trial), Scope() as inside:
                    found = await summarize_some(summarizer, said, base, start, None)
                if await self.has_reply(found):
                    self._counts.update(asked)
                    return found
                paid = found if inside.usage.llm_calls else paid
        self._counts[self._has_missed] = True  # Each try may pay a summarizer outside the engine.
        return paid


async def is_in_format_2(journal: JournalSession, reply_key: str) -> bool:
    row = await journal.read(lambda db: queries.get(db, bytes.fromhex(reply_key)))
    return bool(row and row.is_before_format_3)


def cut_end(text: str, limit: int) -> str:
    """The form that a long result has after a reply of format 1 or 2."""
    notice = f"\n[truncated from {len(text):,} characters]"
    return text[: limit - len(notice)] + notice if limit > len(notice) else text[:limit]
