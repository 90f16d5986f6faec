"""The queue that turns this process's requests to one ledger into transactions.

It has one under way at a time, so a busy process makes few large ones. Calls that need the same
budgets form a line. A line that must wait holds up no other.
"""

import asyncio
import contextlib
import contextvars
import itertools
import math
import random
import secrets
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Hashable, Sequence
from typing import Any

from .._amounts import NOTHING, Charge
from .._store_thread import StoreThread
from .._util.callbacks import call_off_loop
from ..engine.attempt import active_attempts
from ..engine.budget.reservations import Cap, deadlock_error
from ..engine.budget.shared import Claim, JointLease, OnWait
from ..engine.scope import CONTEXT
from ..errors import BudgetExhaustedError
from ..observability import logger
from ..types import TokenUsage
from ._records import Busy, Records, Store
from ._totals import Alert, Terms, budget_addresses
from ._transaction import (
    MOST_PLACES,
    Ask,
    Hold,
    Memory,
    Transaction,
    hold_addresses,
)

THREAD = StoreThread("A ledger")

MAX_WAIT_SECONDS = 5.0  # How long a caller waits for a store that is locked or failing.

_REPLY_WAIT_SECONDS = 1.0  # How long a reply waits for a settlement that may bring an alert.
_ALERT_WAIT_SECONDS = 5.0  # How long a call waits for `on_alert`, which then goes on alone.
_STALLED_SECONDS = 300  # A circle of waits may pass through budgets that are not in this ledger.
_FIRST_POLL, _LAST_POLL, _SWEEP_SECONDS, _IDLE_SECONDS = 0.005, 0.1, 0.25, 30.0
_MOST_OF_A_LINE, _MOST_ASKS, _MOST_UPDATES = 64, 512, 1024  # In one transaction.

_ALERTS: set[asyncio.Task[None]] = set()


class _Request:
    """What a caller may wait for.

    Attributes:
        terms: The budgets that it is about.
    """

    error: Exception | None = None
    is_done = False
    _alerting: asyncio.Task[None] | None = None

    def __init__(self, terms: Sequence[Terms]) -> None:
        self.terms, self.began = terms, time.monotonic()
        self.loop, self.changed = asyncio._get_running_loop(), asyncio.Event()

    def notify(self) -> None:
        if self.loop:
            THREAD.wake(self.loop, self.changed)

    def finish(self, alerts: Sequence[tuple[Terms, Alert]] = ()) -> None:
        """`on_alert` runs on the caller's loop if it can, and under none of the caller's scopes."""

        def start() -> None:
            _ALERTS.add(task := asyncio.create_task(_call_on_alert(alerts)))
            task.add_done_callback(_ALERTS.discard)
            self._alerting = task

        if alerts and self.loop and self.loop.is_running():
            self.loop.call_soon_threadsafe(start, context=contextvars.Context())
        elif alerts:
            threading.Thread(target=asyncio.run, args=[_call_on_alert(alerts)]).start()
        self.is_done = True
        self.notify()

    async def result(self) -> None:
        if self._alerting:
            await asyncio.wait([self._alerting], timeout=_ALERT_WAIT_SECONDS)
        if self.error:
            raise self.error


async def _call_on_alert(alerts: Sequence[tuple[Terms, Alert]]) -> None:
    for terms, alert in alerts:
        try:
            assert terms.on_alert
            await call_off_loop(terms.on_alert, alert)
        except Exception:
            logger.exception("on_alert failed for this: %s", alert)


class _Update(_Request):
    """A settlement, or with no `charge`, a hold that is to be kept. It is never given up."""

    def __init__(self, id: str, terms: Sequence[Terms], charge: Charge | None) -> None:
        super().__init__(terms)
        self.id, self.charge, self.at = id, charge, time.time()
        if not any(each.on_alert for each in terms):  # Nobody waits for it.
            self.loop = None


class _Job(_Request):
    """Any other work. It sees all that this process has settled, and no dead process's holds."""

    value: Any = None

    def __init__(
        self, work: Callable[[Transaction], Awaitable[Any]], terms: Sequence[Terms], sweeps: bool
    ) -> None:
        super().__init__(terms)
        self.work, self.sweeps = work, sweeps


class Lease(_Request, JointLease):
    """One attempt's hold, from when it is asked for.

    Attributes:
        full: The cap that it waits for.
        is_sent: Whether the store may have its hold or its place.
        is_in_doubt: Whether it was in a transaction whose end is not known.
        is_taken: Whether its attempt has had it.
    """

    full: Cap | None = None
    since = 0.0
    is_sent = is_in_doubt = is_taken = False
    _settlement: _Update | None = None

    def __init__(self, queue: "LedgerQueue", terms: Sequence[Terms], claim: Claim) -> None:
        super().__init__(terms)
        self.queue, self.claim, self.id = queue, claim, queue.new_id()
        # These leases and loops cannot go on until this attempt ends.
        around = (lease for attempt in active_attempts() for lease in attempt.leases)
        self.callers = [each for each in around if isinstance(each, Lease)]
        self.blocked_loops = CONTEXT.get().waits.blocked_loops
        is_urgent = self.callers or self.blocked_loops
        self.line: Hashable = self.id if is_urgent else tuple(each.name for each in terms)

    @property
    def receipt(self) -> list[str]:
        """All that any process needs to settle it."""
        return [self.id]

    def settle(self, usage: TokenUsage) -> None:
        if not self._settlement:
            self._settlement = self.queue.update(self.id, self.terms, Charge.of(usage))

    async def alerted(self) -> None:
        if self._settlement and self._settlement.loop is asyncio.get_running_loop():
            await self._settlement.changed.wait()
            await self._settlement.result()


class _Line:
    def __init__(self, is_urgent: bool) -> None:
        self.leases: dict[Lease, None] = {}
        self.full: Cap | None = None
        self.ask_at, self.pause, self.is_urgent = 0.0, _FIRST_POLL, is_urgent


class LedgerQueue:
    """`reserve`, `update` and `run` may be called anywhere. All else happens on its thread."""

    def __init__(self, store: Store) -> None:
        self.pid, self.memory = THREAD.pid, Memory(secrets.token_hex(6))
        self.updates: list[_Update] = []
        self._store, self._numbers = store, itertools.count()
        self._lines: dict[Hashable, _Line] = {}
        self._granted: dict[str, Lease] = {}
        self._jobs: list[_Job] = []
        self._freed: set[str | None] = set()  # The budgets that may have more room than they had.
        self._timer: asyncio.TimerHandle | None = None
        self._is_running = self._is_open = False
        self._sweep_at = self._last_used = self._idle_at = 0.0
        self._failing_since: float | None = None
        self._has_warned = False

    def new_id(self) -> str:
        return f"{self.memory.owner}.{next(self._numbers)}"

    async def reserve(self, terms: Sequence[Terms], claim: Claim, on_wait: OnWait) -> Lease:
        lease, is_waiting = Lease(self, terms, claim), False
        THREAD.post(self._add, lease)
        try:
            while True:
                await lease.changed.wait()
                lease.changed.clear()
                if lease.is_done:
                    await lease.result()
                    lease.is_taken = True
                    return lease
                if lease.full and not is_waiting:
                    is_waiting = True
                    await on_wait(lease.full.name)
        except BaseException:
            if self.pid == THREAD.pid:
                THREAD.post(self._withdraw, lease)
            raise

    def update(self, id: str, terms: Sequence[Terms], charge: Charge | None) -> _Update | None:
        if self.pid != THREAD.pid:  # A call that was in flight at a fork is the parent's.
            return None
        THREAD.post(self._add_update, update := _Update(id, terms, charge))
        return update

    async def run(
        self,
        work: Callable[[Transaction], Awaitable[Any]],
        terms: Sequence[Terms] = (),
        *,
        sweeps: bool = False,
    ) -> Any:
        """Run `work` in a transaction. If the store's answer is lost, it runs again."""
        THREAD.post(self._add_job, job := _Job(work, terms, sweeps))
        await job.changed.wait()
        # So a script that ends with a report does not cut short the alert of an earlier call.
        alerts = [each for each in list(_ALERTS) if each.get_loop() is job.loop]
        if sweeps and alerts and asyncio.current_task() not in alerts:
            await asyncio.wait(alerts, timeout=_ALERT_WAIT_SECONDS)
        await job.result()
        return job.value

    async def close(self) -> None:
        await self._store.close()

    def _add(self, lease: Lease) -> None:
        line = self._lines.get(lease.line) or self._lines.setdefault(
            lease.line, _Line(lease.line == lease.id)
        )
        line.leases[lease] = None
        if line.full:
            self._tell_wait(lease, line.full)
        self._wake()

    def _add_update(self, update: _Update) -> None:
        self.updates.append(update)
        self._wake()

    def _add_job(self, job: _Job) -> None:
        self._jobs.append(job)
        self._wake()

    def _withdraw(self, lease: Lease) -> None:
        self._remove(lease)
        if lease.is_sent:
            lease.is_sent = False
            self._add_update(_Update(lease.id, lease.terms, NOTHING))

    def _remove(self, lease: Lease) -> None:
        if (line := self._lines.get(lease.line)) and lease in line.leases:
            if next(iter(line.leases)) is lease:
                line.full, line.ask_at, line.pause = None, 0.0, _FIRST_POLL
            del line.leases[lease]
            if not line.leases:
                del self._lines[lease.line]

    def _tell_wait(self, lease: Lease, full: Cap) -> None:
        if not lease.full:
            lease.full = full
            lease.notify()

    def _wake(self) -> None:
        if not self._is_running:
            self._is_running = True
            THREAD.spawn(self._serve())

    async def _serve(self) -> None:
        """It runs while there is work, and leaves a timer for the next that is foreseen."""
        while True:
            now, due_at = time.monotonic(), self._due_at()
            if self.updates or self._jobs or self._freed or due_at <= now:
                try:
                    await self._exchange(now)
                except Exception as error:
                    await asyncio.sleep(await self._fail(error))
                if self.updates or self._jobs or self._freed or self._lines:
                    await asyncio.sleep(0)
            elif self._is_open and not (self.memory.holds or self._lines or now < self._idle_at):
                self._is_open = False
                await self._store.close()
            else:
                break
        self._is_running = False
        at = min(due_at, self._idle_at if self._is_open and now < self._idle_at else math.inf)
        if at < math.inf and not (self._timer and now < self._timer.when() <= at + 0.001):
            if self._timer:
                self._timer.cancel()
            self._timer = asyncio.get_running_loop().call_at(at + 0.001, self._wake)

    def _due_at(self) -> float:
        renew_at = self._last_used + self._store.renew_seconds if self.memory.holds else math.inf
        return min([renew_at, *(each.ask_at for each in self._lines.values())])

    async def _exchange(self, now: float) -> None:
        """Make one transaction. Nobody is told of its results until it is committed."""
        self._is_open, self._idle_at = True, now + _IDLE_SECONDS
        updates = self.updates[:_MOST_UPDATES]
        # A request must see this process's own settlements.
        jobs = self._jobs[:] if len(updates) == len(self.updates) else []
        if now >= self._sweep_at:
            self._settle_abandoned()
        self._freed.update(terms.name for each in updates for terms in each.terms)
        lines, work = self._lines_to_ask(now), Transaction(Records(self._store), self.memory)
        in_doubt = [lease for line in lines for lease in line if lease.is_in_doubt]
        requests = [*updates, *jobs, *(each[0] for each in lines)]
        ids = [each.id for each in updates] + [each.id for each in in_doubt]
        await work.records.begin(
            self.memory.owner,
            [
                work.own_address,
                *budget_addresses({terms.name for each in requests for terms in each.terms}),
                *(each for id in ids for each in hold_addresses(id)),
            ],
        )
        work.now = time.time()
        work.zones = {terms.name: terms.zone for line in lines for terms in line[0].terms}
        await work.check_own_holds()
        for lease in in_doubt:
            work.settle(lease.id, NOTHING, work.now)
        for update in updates:
            if update.charge is None:
                work.keep(update.id)
            else:
                work.settle(update.id, update.charge, update.at)
            work.leave_lines(update.id, update.terms)
        is_swept = now >= self._sweep_at or any(each.sweeps for each in jobs)
        has_more = is_swept and await work.sweep()
        await work.apply()
        jobs = [each for each in jobs if not (has_more and each.sweeps)]
        values = [await each.work(work) for each in jobs]
        answers = [answer for line in lines for answer in self._ask(work, line)]
        refused = [lease for lease, hold, _ in answers if isinstance(hold, Exception)]
        alerts = {each: work.alerts(each.terms) for each in (*updates, *refused, *jobs)}
        await work.commit()

        self._last_used, self._failing_since, self._has_warned = now, None, False
        self._sweep_at = now + _SWEEP_SECONDS if is_swept and not has_more else self._sweep_at
        if work.restored:
            logger.warning(
                "%s had lost spend of the budget %r, and this process has written back what it "
                "had seen. Its history, and spend that no running process saw, are lost.",
                *(self._store.title, work.restored[0]),
            )
        del self.updates[: len(updates)]
        self._freed.clear()
        for update in updates:
            self._granted.pop(update.id, None)
            update.finish(alerts[update])
        for job, value in zip(jobs, values, strict=True):
            job.value = value
            self._jobs.remove(job)
            job.finish(alerts[job])
        for lease, hold, cap in answers:
            self._answer(lease, hold, cap, alerts.get(lease, ()))

    def _settle_abandoned(self) -> None:
        """Nothing else will settle a lease whose loop has closed under it."""
        for id, lease in list(self._granted.items()):
            if lease.loop and lease.loop.is_closed() and (hold := self.memory.holds.get(id)):
                charge = hold.unconfirmed if lease.is_taken else NOTHING
                lease.settle(charge.to_usage())

    def _lines_to_ask(self, now: float) -> list[list[Lease]]:
        """The first leases of each line that is due. Only a few ask for one full budget."""
        due, waiting = [], Counter[str | None]()
        for line in sorted(self._lines.values(), key=lambda each: next(iter(each.leases)).began):
            name = line.full and line.full.name
            waiting[name] += 1
            if name and waiting[name] > MOST_PLACES and not line.is_urgent:
                line.ask_at = now + _LAST_POLL
            elif line.ask_at <= now or name in self._freed:
                due.append(line)
        share = min(max(_MOST_ASKS // (len(due) or 1), 1), _MOST_OF_A_LINE)
        return [list(itertools.islice(each.leases, share)) for each in due]

    def _ask(
        self, work: Transaction, leases: list[Lease]
    ) -> list[tuple[Lease, Hold | Exception | None, Cap | None]]:
        answers: list[tuple[Lease, Hold | Exception | None, Cap | None]] = []
        for lease in filter(self._is_wanted, leases):
            lease.is_sent = lease.is_in_doubt = True
            lease.since = lease.since or work.now
            stalls = self._stalls_of(lease) if lease.callers or lease.blocked_loops else {}
            try:
                hold, cap = work.reserve(
                    Ask(lease.id, lease.terms, lease.claim, lease.since, stalls)
                )
                if cap and not hold and stalls and work.now > lease.since + _STALLED_SECONDS:
                    raise deadlock_error(cap)
            except BudgetExhaustedError as error:
                answers.append((lease, error, None))
                continue
            answers.append((lease, hold, cap))
            if not hold:
                break
        return answers

    def _is_wanted(self, lease: Lease) -> bool:
        return lease.line in self._lines and lease in self._lines[lease.line].leases

    def _stalls_of(self, lease: Lease) -> dict[str, Hold]:
        loops = [each for each in lease.blocked_loops if not each.is_closed()]
        stopped = (each for each in self._granted.values() if each.loop in loops)
        ids, holds = (each.id for each in (*lease.callers, *stopped)), self.memory.holds
        return {id: holds[id] for id in ids if id in holds}

    def _answer(
        self,
        lease: Lease,
        hold: Hold | Exception | None,
        cap: Cap | None,
        alerts: Sequence[tuple[Terms, Alert]],
    ) -> None:
        lease.is_in_doubt = False
        if hold is None:
            if cap and self._is_wanted(lease):
                line = self._lines[lease.line]
                for each in () if line.full else line.leases:
                    self._tell_wait(each, cap)
                line.full, line.pause = cap, min(line.pause * 1.5, _LAST_POLL)
                line.ask_at = time.monotonic() + line.pause
            return
        self._remove(lease)
        if lease.full and len(self._lines) >= MOST_PLACES:
            self._freed.add(lease.full.name)  # It is now the turn of other lines.
        if isinstance(hold, Exception):
            lease.error, lease.is_sent = hold, False
        else:
            lease.max_tokens, lease.clamped_by = hold.max_tokens, cap
            self._granted[lease.id] = lease
        lease.finish(alerts)
        if lease.loop and lease.loop.is_closed():
            self._withdraw(lease)

    async def _fail(self, error: Exception) -> float:
        """Refuse the requests that have waited too long. Returns the seconds to the next try."""
        if not isinstance(error, Busy):
            with contextlib.suppress(Exception):  # The first error is the one to tell.
                await self._store.disconnect()
        self._freed.clear()
        now = time.monotonic()
        since = self._failing_since = self._failing_since or now
        if isinstance(error, Busy) and now - since < _REPLY_WAIT_SECONDS:
            return random.uniform(0.0005, 0.002)
        refusal, may_pass = self._store.explain(error)
        for update in self.updates:
            if not (update.is_done or (may_pass and now - update.began < _REPLY_WAIT_SECONDS)):
                update.finish()
                if not self._has_warned:
                    self._has_warned = True
                    logger.warning("A call's cost is not stored yet. %s", refusal)
        leases = [lease for line in self._lines.values() for lease in line.leases]
        for request in [*self._jobs, *leases]:
            if not may_pass or now - max(since, request.began) >= MAX_WAIT_SECONDS:
                if isinstance(request, Lease):
                    self._withdraw(request)
                elif isinstance(request, _Job):
                    self._jobs.remove(request)
                request.error = self._store.explain(error)[0]
                request.finish()
        return random.uniform(0.002, 0.01) if isinstance(error, Busy) else _LAST_POLL
