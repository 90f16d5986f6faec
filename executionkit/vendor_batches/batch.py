"""The life of one vendor batch: create it or find it, wait for its end, and collect it.

To avoid paying twice, it looks before it sends again. If a creation gets no clear answer, it lists
the account's batches. If the results lack lines that were billed, it fetches the results again.
"""

import asyncio
import contextlib
import contextvars
import copy
import functools
import itertools
import os
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, TypeVar

from .._amounts import Charge
from .._util.signal import Signal
from ..backends.http.batches import Status, StillUnknown
from ..engine.provider_info import ProviderInfo
from ..engine.retry import NotQueuedError
from ..engine.scope import Context
from ..engine.waits import BranchLimit, job_of
from ..errors import (
    JournalError,
    LLMError,
    PermanentError,
    ProviderError,
    RateLimitError,
    ResendError,
)
from ..journal.batches import StoredBatch
from ..journal.session import JournalSession
from ..observability import logger
from . import results
from .line import KeptLeases, Line
from .records import BatchRecord
from .results import Result
from .rounds import Rounds
from .state import VendorState
from .suspension import suspendable_item

T = TypeVar("T")

CANCEL_SECONDS = 4.0  # Under the time that a sync wrapper waits after Ctrl-C.
_LEAST_DOUBT_SECONDS = 2.0
_LINES_AT_ONCE = 500
_POLLS_BETWEEN_FETCHES = (1, 2, 4, 8)  # While a batch's results lack lines that were billed.
_MORE_POLLS = (8,) * 13  # While they are empty, since a longer wait then holds back no other call.


class VendorBatch:
    """Its task belongs to no call, since many wait for it. Use `start` or `resume`, once.

    Attributes:
        is_uploaded: Set once the lines' bodies are no longer needed.
        error: Why it is no longer watched, though it may be open.
        is_brief: Whether it is only collected if it has ended, and otherwise left open.
    """

    error: BaseException | None = None
    lines: Sequence[Line] = ()
    _record: BatchRecord | None = None
    _creating: asyncio.Future[str] | None = None
    _state, _size, _callers = "being sent", 0, 0
    is_brief = _is_own = _is_checked = _is_taken = _is_refused = _is_collected = False

    def __init__(
        self,
        vendor: VendorState,
        info: ProviderInfo,
        journal: JournalSession | None,
        budgets: Mapping[str, Any],
    ) -> None:
        self._vendor, self._info, self._journal = vendor, info, journal
        self._leases, self._loop = KeptLeases(budgets), asyncio.get_running_loop()
        self._changed = Signal()
        self._shown_in: list[dict[object, None]] = []
        self._by_key: dict[str, Line] = {}
        self._jobs: set[BranchLimit | None] = set()
        self.is_uploaded = asyncio.Event()

    def __str__(self) -> str:
        return f"{self._stored.count:,} calls {self._state}"

    def start(self, path: str, lines: Sequence[Line], size: int) -> None:
        for line in lines:
            line.holder = self
            self._show_in(line.rounds)
            self._jobs.add(line.job)
        worst = functools.reduce(Charge.plus, (line.unconfirmed for line in lines))
        token = f"ek{os.urandom(10).hex()}"
        self.lines, self._callers, self._size, self._is_own = lines, len(lines), size, True
        self._vendor.open_bytes += size
        self._watch(StoredBatch(token, self._info.name, path, len(lines), time.time(), worst))

    def resume(self, stored: StoredBatch, is_brief: bool) -> None:
        self._state, self.is_brief = "from an earlier run", is_brief
        self._watch(stored)
        assert self._record
        self._record.take_over()

    async def checked(self) -> None:
        """Return once an earlier run's batch has been seen to be open, or has been collected."""
        if not self._is_own:
            await self._changed.wait_until(lambda: self._is_checked or self._task.done())
        if self.error and not self.lines:
            raise copy.copy(self.error)

    def line_for(self, key: str) -> Line | None:
        """The line that will record its reply under a journal's key."""
        self._by_key = self._by_key or {each.stored["key"]: each for each in self.lines}
        return self._by_key.get(key)

    async def wait(self, context: Context) -> None:
        """For a call that did not send its line. Returns once the lines have ended."""
        self._callers += 1
        self._leases.budgets.update((each.name, each) for each in context.budgets.shared)
        if self._task.done():
            return
        if item := suspendable_item(context):
            self._show_in(item.rounds)
        self._jobs.add(job_of(context.waits.permits))
        try:
            await self._changed.wait_until(self._task.done)
        except asyncio.CancelledError:
            await self.leave()
            raise

    async def leave(self, line: Line | None = None) -> None:
        """The last call to leave stops the watching, and waits until the spend is settled."""
        self._callers -= 1
        if not self._callers and self._loop is asyncio.get_running_loop():
            await asyncio.sleep(0)  # A task that is cancelled before its first step never runs.
            self._task.cancel()
            await asyncio.wait([self._task])

    def _show_in(self, rounds: Rounds | None) -> None:
        if rounds and self not in rounds.vendor_batches:
            rounds.vendor_batches[self] = None
            self._shown_in.append(rounds.vendor_batches)

    def _watch(self, stored: StoredBatch) -> None:
        self._stored = stored
        if self._journal:
            self._record = BatchRecord(self._journal, stored)
            self._journal.store.watched[stored.token] = self
        self._task = self._loop.create_task(self._run(), context=contextvars.Context())
        self._task.add_done_callback(self._on_end)

    def _on_end(self, _: object) -> None:
        self._vendor.on_end(self._size)
        self.is_uploaded.set()
        for shown in self._shown_in:
            shown.pop(self, None)
        for line in self.lines:
            line.wake()
        self._changed.notify()

    async def _run(self) -> None:
        try:
            await self._close(await self._outcomes())
            if self._is_refused:
                await self._discard()
        except (Exception, asyncio.CancelledError) as error:
            if not self._is_collected:
                await self._stop(error)
        finally:
            if self._journal:
                self._journal.store.watched.pop(self._stored.token, None)

    async def _outcomes(self) -> list[Result]:
        stored, count = self._stored, self._stored.count
        failure: Exception = ResendError("An earlier run did not create this call's batch.")
        if self._is_own:
            try:
                await self._create()
            except LLMError as error:
                failure = error
                if isinstance(error, PermanentError | RateLimitError):
                    is_later = self._vendor.may_take_later(error, self.lines, self._size)
                    self._is_refused = True
                    return results.not_sent(
                        NotQueuedError(str(error)) if is_later else error, count
                    )
        elif self._record:
            self.lines = await self._record.read_lines()
        if not (stored.id or await self._find()):
            return results.not_sent(failure, count)
        status = await self._wait_for_end()
        if status.faults:
            self._is_refused = True
            return results.refused(self._vendor, stored, self.lines, status, self._size)
        self._note_taken()
        return await self._collect(status)

    async def _collect(self, status: Status) -> list[Result]:
        """Lines that were billed are asked for again, since another batch would pay twice."""
        download = results.Download(self._vendor, self._info, self._stored, self.lines)
        self._state, pauses = "being collected", [*_POLLS_BETWEEN_FETCHES, *_MORE_POLLS]
        for number in itertools.count(1):
            is_late = number > len(_POLLS_BETWEEN_FETCHES)
            try:
                await self._patiently(functools.partial(download.fetch, status))
            except PermanentError as error:
                if error.status != 404 or is_late:
                    raise
            else:
                if download.is_whole(status) or (
                    is_late and (download.replies or not status.billed)
                ):
                    break
                if (is_late and download.is_damaged) or not pauses:
                    raise _missing(self._stored)  # A journal keeps the batch, for a later run.
            if number == 3:
                logger.warning("The results of the vendor batch %s are late.", self._stored.id)
            await self._pause(pauses.pop(0))
            status = await self._wait_for_end()
        return download.results(status, is_kept=bool(self._record))

    async def _discard(self) -> None:
        """A full queue may refuse the same lines many times, and each time leaves a file."""
        try:
            async with asyncio.timeout(CANCEL_SECONDS):
                await self._vendor.api.discard(self._stored)
        except (LLMError, TimeoutError) as error:
            logger.info("The file of a refused batch stays with the vendor. %s", error)

    async def _create(self) -> None:
        stored, api = self._stored, self._vendor.api
        if self._record:
            await self._record.begin(self.lines)
            await self._leases.keep(self.lines)
        encoded = [
            api.line(f"{stored.token}-{index}", stored.path, line.take_body())
            for index, line in enumerate(self.lines)
        ]
        try:
            stored.prepared = await api.prepare(encoded)
            await self._update()
            # Without a journal, a batch that is being created must be waited for, to be cancelled.
            self._creating = asyncio.ensure_future(api.create(stored, encoded))
            stored.id = await asyncio.shield(self._creating)
        finally:
            self.is_uploaded.set()
        logger.info("The vendor batch %s has %d calls.", stored.id, stored.count)
        await self._update()

    async def _find(self) -> bool:
        """After a doubt. A request that is on its way may yet create it, so this looks twice."""
        stored, pause = self._stored, max(self._vendor.poll_seconds, _LEAST_DOUBT_SECONDS)
        for is_last in False, True:
            if stored.prepared is not None:
                stored.id = await self._patiently(lambda: self._vendor.api.find(stored))
            if stored.id or is_last or (stored.prepared is None and not self._is_own):
                break
            await asyncio.sleep(self._vendor.poll_seconds if stored.prepared is None else pause)
        if stored.id:
            await self._update()
        return bool(stored.id)

    async def _wait_for_end(self) -> Status:
        while not (status := await self._patiently(self._poll)).has_ended:
            if status.state != "validating":
                self._note_taken()
            self._state = status.state.replace("_", " ")
            self._state += f", {status.billed:,} done" if status.billed else ""
            await self._pause()
        return status

    async def _poll(self) -> Status:
        """A cancellation stops the jobs that wait for it, before their other calls can be sent."""
        status = await self._vendor.api.status(str(self._stored.id))
        if self._stored.numbers:  # The run that first collected it has been stopped.
            return status._replace(is_cancelled=False)
        if status.is_cancelled:
            for job in filter(None, list(self._jobs)):
                job.stopped_by = results.cancelled(self._stored)
        return status

    def _note_taken(self) -> None:
        if self._is_own and not self._is_taken:
            self._is_taken = True
            self._vendor.on_taken()

    async def _patiently(self, ask: Callable[[], Awaitable[T]]) -> T:
        """For requests that change nothing. The batch is paid for, so an outage is waited out."""
        failures = 0
        while True:
            try:
                return await ask()
            except StillUnknown:
                self._state = "unconfirmed"
            except (ProviderError, RateLimitError) as error:
                if (failures := failures + 1) == 3:
                    logger.warning("A vendor batch cannot be read, and is waited for. %s", error)
            await self._pause()

    async def _pause(self, polls: int = 1) -> None:
        if self.is_brief:
            raise ProviderError("The vendor batch is still open.")
        if not self._is_checked:
            self._is_checked = True
            self._changed.notify()
        await asyncio.sleep(polls * self._vendor.poll_seconds)
        if self._journal and self._journal.journal._closed:
            raise JournalError("The journal was closed while a vendor batch was open.")

    async def _update(self) -> None:
        if self._record:
            await self._record.update()

    async def _close(self, outcomes: Sequence[Result]) -> None:
        """Shared budgets are told first, since only the journal makes a later run do that."""
        rows, lost = {}, {}
        for index, (line, result) in enumerate(zip(self.lines, outcomes, strict=True)):
            if self._record:
                rows.update(self._record.rows_for(line, *result))
                self._leases.settle(line, result.charge)
                if isinstance(result.outcome, results.LostLineError):
                    lost[self._stored.number_of(index)] = line
            if index % _LINES_AT_ONCE == _LINES_AT_ONCE - 1:
                await asyncio.sleep(0)
        if self._record:
            await self._leases.deliver()
        self._is_collected = True
        charges = [each.charge for each in outcomes]
        written = self._record and self._record.close(rows, charges, lost, self._is_own)
        for line, result in zip(self.lines, outcomes, strict=True):
            line.end(*result)
        try:
            await (written or asyncio.sleep(0))
        except JournalError as error:
            self.error = error
            for line in self.lines:
                line.outcome = JournalError(str(error), partial=line.outcome)

    async def _stop(self, error: BaseException) -> None:
        """With a journal it is left for a later run. Without one, nobody could collect it."""
        stored = self._stored
        if isinstance(error, asyncio.CancelledError):
            error = ProviderError("The wait for a vendor batch was cancelled.")
        if self._is_own and self._creating is None:
            await self._close(results.not_sent(error, stored.count))  # type: ignore[arg-type]
            return
        is_missing = isinstance(error, PermanentError) and error.status == 404
        if is_missing and self._record and not self.is_brief:
            stored.is_missing, error = True, _missing(stored)
            self._record.update()
        self.error = error
        for line in self.lines:
            line.end(copy.copy(error), line.unconfirmed)
        if self._record:
            self._record.leave_open(self._is_own)
        with contextlib.suppress(LLMError, TimeoutError):
            async with asyncio.timeout(CANCEL_SECONDS):
                if self._creating and not stored.id:
                    stored.id = await self._creating
                    await self._update()
                if stored.id and not self._record:
                    await self._vendor.api.cancel(stored.id)
                return
        if not self._record:
            logger.warning("A vendor batch could not be cancelled: %s.", stored.id or stored.token)


def _missing(stored: StoredBatch) -> PermanentError:
    return PermanentError(
        f"The vendor does not have the batch {stored.id}, or readable results for it. Run again "
        "with the key and the base_url that created it. If it was deleted or is too old, "
        "journal.write_off() gives it up, and its calls are then sent again.",
        status=404,
    )
