"""`Journal`, and how a run goes on from one: open vendor batches first, then its records."""

from __future__ import annotations

import os
import weakref
from collections.abc import Awaitable, Sequence
from typing import TYPE_CHECKING, Literal, Self

from ._amounts import Account
from ._util.checks import check_type
from .engine.attempt import Call
from .engine.call import load_prices
from .engine.provider_info import ProviderInfo
from .engine.scope import CONTEXT, BaseJournal, Context, JournalStage
from .engine.stages import Order, Proceed
from .errors import JournalError
from .journal import journal_in
from .types import LLMResponse, TokenUsage

if TYPE_CHECKING:
    from .journal.summary import JournalSummary
    from .journal.unfinished import UnfinishedTool

OPEN_JOURNALS: weakref.WeakSet[Journal] = weakref.WeakSet()


class Journal(BaseJournal):
    """A file of finished calls, tool runs and approvals. Attach it to a `Kit` or a `scope`.

    Run the same program again, and what finished is replayed at no cost. The scope that it is
    attached to is charged all its recorded spend, so a budget there holds across restarts. Close
    it with `close` or `with`; otherwise it is closed at exit. Opening it checks the whole file, and
    blocks meanwhile.

    A replayed reply has no `raw`, and a replayed stream comes in one piece. The API key, the API,
    `max_tokens`, cache marks and the service tier play no part in finding a reply. An approval that
    gave no decision is asked for again, unless its conversation went on to run tools.

    Args:
        path: The SQLite file. A new one is private to its owner.
        mode: `"resume"` replays what it can and sends the rest. `"replay"` never sends or
            writes, and raises `JournalError` at a request that was not recorded. It may
            open a file that another process is writing.
        same_callers: Promises that this run has the same callers as the last, in the same order.
            Names of Kits and scopes are then ignored, and a tool result whose owner is uncertain
            is replayed. Never set it in a server.

    Raises:
        JournalError: Another process is writing the file, or it is of a newer format, is
            corrupt, is no journal, or cannot be written. It is left as it was.
    """

    def __init__(
        self,
        path: str | os.PathLike[str],
        *,
        mode: Literal["resume", "replay"] = "resume",
        same_callers: bool = False,
    ) -> None:
        from pathlib import Path

        from .journal.store import open_store

        if mode not in ("resume", "replay"):
            raise ValueError(f'mode must be "resume" or "replay", not {mode!r}.')
        check_type("same_callers", same_callers, bool, optional=False)
        self.path = Path(path).expanduser().resolve()
        self.mode, self.same_callers = mode, same_callers
        self._closed = self._has_warned = False
        self._store = open_store(self.path, mode == "resume", self)
        OPEN_JOURNALS.add(self)

    def summary(self) -> JournalSummary:
        """The spend by model, and the calls and tools that the file holds now.

        It works after `close` too. To watch another process's journal, open it with
        `mode="replay"`. You can `print` the result, or read its fields:

        - `usage`: All recorded spend. Calls that are in flight count as unconfirmed.
        - `by_model`: The same spend, for each model.
        - `calls_done`: The number of replies that are stored.
        - `calls_failed`: The number of calls whose last attempt failed.
        - `calls_unconfirmed`: The number of attempts whose usage has not come.
        - `tools_done`: The number of tool results that are stored.
        - `tools_unfinished`: The number of tools that may have run, as `unfinished_tools` lists.
        - `open_batches`: The number of calls in each vendor batch that is not collected, by its id.
        """
        from .journal.summary import summarize

        with Journal(self.path, mode="replay") as current:
            return summarize(current._store)

    def unfinished_tools(self) -> list[UnfinishedTool]:
        """The tool runs that timed out, were cancelled or were killed, oldest first.

        Each may have taken effect, so an equal call is refused until you `resolve` it, unless the
        tool is idempotent. It works after `close` too. Each has these fields:

        - `id`: What to give to `resolve`.
        - `name`: The tool's name.
        - `arguments`: What the model sent, or `None` if the journal does not have its reply.
        - `began`: A `datetime` in UTC, or `None` if the record does not say.
        """
        from .journal.unfinished import list_unfinished

        with Journal(self.path, mode="replay") as current:
            return list_unfinished(current._store)

    def resolve(self, id: str, result: object = None, *, ran: bool | None = None) -> None:
        """Record what became of a tool run, once you have found out. Then run the program again.

        Args:
            id: From `unfinished_tools`, or from `metadata["id"]` of the `JournalError`.
            result: Says that the tool ran. The model is shown this as its result.
            ran: `False` lets the tool run. `True` with no `result` keeps the recorded one, and if
                there is none, tells the model that it was lost.

        Raises:
            JournalError: There is no such tool run, or it is under way. Or the journal is closed,
                is in replay mode, or cannot be written.
        """
        from .journal.unfinished import resolve

        check_type("id", id, str, optional=False)
        check_type("ran", ran, bool)
        if (result is None and ran is None) or (result is not None and ran is False):
            raise ValueError("Give result=... if the tool ran, or else ran=False.")
        self._check_writable("resolve a tool run")
        resolve(self._store, id, result, ran is not False)

    def write_off(self) -> TokenUsage:
        """Forgive the recorded unconfirmed spend, and return the amount.

        Call it once you have checked the vendor's bill. The scopes and Kits that hold this journal
        can then spend that much again. Calls in flight and open vendor batches are not forgiven.

        Raises:
            JournalError: The journal is closed, is in replay mode, or cannot be written.
        """
        self._check_writable("write off")
        return self._store.write_off().to_usage()

    def _start(self, account: Account) -> JournalStage:
        from .journal.session import JournalSession

        return JournalSession(self, account, _journal_stage)

    def _check_writable(self, purpose: str) -> None:
        if self._closed or self.mode == "replay":
            raise JournalError(f'To {purpose}, {self.path} must be open with mode="resume".')

    def close(self) -> None:
        """Finish writing, and release the file.

        Raises:
            JournalError: Some results could not be stored.
        """
        self._closed = True
        OPEN_JOURNALS.discard(self)
        self._store.release(self)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exc_info: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"Journal({str(self.path)!r}, mode={self.mode!r})"


def _journal_stage(call: Call, proceed: Proceed[LLMResponse]) -> Awaitable[LLMResponse]:
    if _has_open_batches(call.context):
        from .vendor_batches.resume import collect_then_replay

        return collect_then_replay(call, proceed)
    from .journal.replay import replay_or_record

    return replay_or_record(call, proceed)


async def prepare_providers(providers: Sequence[ProviderInfo]) -> None:
    """Before a job starts, load its prices, and take over the vendor batches that it left open."""
    await load_prices(providers, context := CONTEXT.get())
    if _has_open_batches(context):
        from .vendor_batches.resume import take_over

        await take_over(providers, context)


def _has_open_batches(context: Context) -> bool:
    journal = journal_in(context)
    may_collect = journal and not (journal.replay_only or Order.DRY_RUN in context.stages)
    return bool(journal and may_collect and journal.store.batches)
