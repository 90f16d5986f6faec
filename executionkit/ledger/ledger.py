"""`Ledger`, and the budgets that it gives."""

from __future__ import annotations

import datetime
import os
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeVar, cast

from .._amounts import Account, Charge, Spend
from .._util.checks import check_callable, check_number, check_type
from ..cost import BudgetLease, SharedBudget
from ..engine.budget.reservations import Cap
from ..engine.budget.shared import Claim, JointBudget, JointLease, OnWait
from ..engine.budget.tags import AMOUNTS, GROUPS
from ..engine.scope import CONTEXT, least_of
from ..observability import logger
from ..pricing.rates import WorstCase
from ..types import Budget, TokenUsage
from ._totals import KINDS, Alert, Terms, to_json, zone_named

if TYPE_CHECKING:
    from ._queue import LedgerQueue
    from ._records import Records
    from ._transaction import Transaction

T = TypeVar("T")

_MOST_IN_NAME, _MOST_IN_MODEL = 512, 200
_REDIS = ("redis://", "rediss://", "unix://")


class Ledger:
    """Budgets that outlive a restart, and the history of what was spent under them.

    It holds amounts, names, models and tags, and no prompt or key. It is cheap to make, opens on
    first use, needs no closing, and is safe across tasks, threads, loops and forks.

    Args:
        path: A SQLite file, which any number of processes on one machine may share. It is made
            if it is missing. For several machines, give a `redis://` URL, and install the `redis`
            extra.
    """

    _known_queue: LedgerQueue | None = None

    def __init__(self, path: str | os.PathLike[str]) -> None:
        if not isinstance(path, str | os.PathLike):
            raise TypeError(
                f"path must be a file's path or a Redis URL, not {type(path).__name__}."
            )
        self._path = self._address = given = os.fspath(path)
        if given.startswith(_REDIS):
            from ..integrations.redis._connection import address_of

            self._address = address_of(given)
        elif not given or given == ":memory:" or "://" in given or given.startswith("redis:"):
            raise ValueError(
                'A ledger is a file, such as "spend.db", or a URL that begins redis://.'
            )
        else:
            self._path = self._address = os.path.realpath(os.path.expanduser(given))

    def budget(
        self,
        name: str,
        *,
        hour: Budget | None = None,
        day: Budget | None = None,
        week: Budget | None = None,
        month: Budget | None = None,
        total: Budget | None = None,
        timezone: str = "UTC",
        max_wait: float | None = None,
        alert_at: float = 0.8,
        on_alert: Callable[[Alert], object] | None = None,
    ) -> LedgerBudget:
        """A ceiling over every process that uses this ledger and name.

        A call is sent only if its worst case fits every window. The ledger keeps the spend and not
        the limits, so give every process the same ones. A limit that you add later counts what was
        already spent in its window.

        Args:
            name: Any text of up to 512 characters, such as a tenant's id.
            hour: The most to spend in each hour of the clock.
            day: The most from one midnight to the next.
            week: The most in each week, which begins on Monday.
            month: The most in each month of the calendar.
            total: The most ever. For a history with no limit, pass `Budget()`.
            timezone: The name of the zone that those are in, such as `"Europe/Paris"`.
            max_wait: A call waits while only calls in flight are in its way. After this many
                seconds, it raises `BudgetExhaustedError`.
            alert_at: The share of a limit at which `on_alert` is called.
            on_alert: A sync or async function that takes an `Alert`. It is called once for each
                window that passes `alert_at`, in one of the processes. The call that passed it
                waits for the function, for up to five seconds.
        """
        check_type("name", name, str, optional=False)
        if not 0 < len(name) <= _MOST_IN_NAME:
            raise ValueError(f"name must have 1 to {_MOST_IN_NAME} characters, not {len(name):,}.")
        limits = dict(zip(KINDS, (total, month, week, day, hour), strict=True))
        for kind, limit in limits.items():
            if not isinstance(limit, Budget | None):
                raise TypeError(
                    f"{kind} must be a Budget, such as Budget(usd=1), not {limit!r:.40}."
                )
        if not (given := {kind: each for kind, each in limits.items() if each is not None}):
            raise ValueError(
                f"The budget {name!r:.80} has no limit. Give it one, such as day=Budget(usd=1). "
                "For a history with no limit, pass total=Budget()."
            )
        check_number("max_wait", max_wait, optional=True)
        check_number("alert_at", alert_at, 0, 1, exclusive=True)
        check_callable("on_alert", on_alert)
        return LedgerBudget(self, name, given, _read_zone(timezone), max_wait, alert_at, on_alert)

    async def report(
        self,
        by: str | Iterable[str] = ("budget",),
        budget: str | LedgerBudget | None = None,
        since: datetime.date | str | None = None,
        until: datetime.date | str | None = None,
    ) -> list[dict[str, Any]]:
        """What was spent, in all processes. Calls in flight are left out.

        Args:
            by: What to group by: any of `"budget"`, `"day"`, `"month"`, `"model"` and the names of
                tags. By budget, a call that was under several is in the row of each. Otherwise it
                counts once, on its day in the zone of the first of its budgets by name. An empty
                list gives one row, with the total.
            budget: Count only the calls under the budget of this name.
            since: The first day, as a date or as `"2026-12-01"`. The history has whole days, in
                each budget's time zone, so a `datetime` stands for its date.
            until: The last day, which is included.

        Returns:
            A dict for each group, in order. It has the `by` columns as text, with `None` for a
                missing tag. It has `usd` and `unconfirmed_usd` as `Decimal`s, and the counts
                `llm_calls`, `tokens`, `input_tokens`, `output_tokens`, `unconfirmed_tokens` and
                `unpriced_tokens`. The last are those of models with no price, which `usd` lacks.

        Raises:
            LedgerError: The ledger cannot be used.
        """
        from ._history import report

        names = list(dict.fromkeys(by.split(",") if isinstance(by, str) else by))
        for each in names:
            if not isinstance(each, str) or each in AMOUNTS:
                raise ValueError(
                    f"by takes budget, day, month, model or a tag's name, not {each!r}."
                )
        name = budget.name if isinstance(budget, LedgerBudget) else budget
        check_type("budget", name, str)
        days = _read_day("since", since) or "", _read_day("until", until) or "9999"
        if days[0] > days[1]:
            raise ValueError(f"since must be on or before the last day, and {days[0]} is later.")
        await self._sweep()
        rows = await report(self._edit, names, name, *days)
        for each in names if rows and name is None and since is None and until is None else ():
            if all(row[each] is None for row in rows):
                groups = ", ".join(GROUPS)
                logger.warning("No call has the tag %r. A report also takes %s.", each, groups)
        return rows

    async def _sweep(self) -> None:
        """Deliver this process's settlements, and count the holds of any that has died."""
        await self._queue.run(_do_nothing, sweeps=True)

    async def _edit(self, work: Callable[[Records], Awaitable[T]]) -> T:
        return cast(T, await self._queue.run(lambda transaction: work(transaction.records)))

    @property
    def _queue(self) -> LedgerQueue:
        from ._queue import THREAD

        if self._known_queue is None or self._known_queue.pid != THREAD.pid:
            self._known_queue = THREAD.queue(self._path, self._new_queue)
        return self._known_queue

    def _new_queue(self) -> LedgerQueue:
        from ._queue import LedgerQueue

        if self._path.startswith(_REDIS):
            from ._redis import RedisStore

            return LedgerQueue(RedisStore(self._path))
        from ._sqlite import SqliteStore

        return LedgerQueue(SqliteStore(self._path))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known_queue": None}

    def __repr__(self) -> str:
        return f"Ledger({self._address!r})"


class LedgerBudget(JointBudget):
    """Made by `Ledger.budget`. It goes wherever a `Budget` goes, and nests with any others.

    When it refuses a call, the `metadata` of the `BudgetExhaustedError` has the `window` that is
    full, and the `datetime` at which that `resets_at`.
    """

    def __init__(
        self,
        ledger: Ledger,
        name: str,
        limits: dict[str, Budget],
        zone: str,
        max_wait: float | None,
        alert_at: float,
        on_alert: Callable[[Alert], object] | None,
    ) -> None:
        self._ledger, self._store, self.max_wait = ledger, ledger._path, max_wait
        self._limits, self._least = limits, least_of(limits.values())
        caps = {kind: Cap.of(Account(), each, name) for kind, each in limits.items()}
        self._terms = Terms(self, name, zone, caps, alert_at, on_alert)
        self._identity = self._store, name, zone, max_wait, *limits.items(), alert_at, on_alert
        self._hash = hash(self._identity[:-1])

    @property
    def name(self) -> str:
        """Names it in the ledger, in errors and in events."""
        return self._terms.name

    @property
    def budget(self) -> Budget:
        """The least of its limits."""
        return self._least

    @property
    def remaining(self) -> Budget:
        """The least that any window had left, when this process last used it."""
        if not (seen := self._ledger._queue.memory.budgets.get(self.name)):
            return self._least
        (totals := seen[1].copy()).advance(time.time())
        return least_of(cap.account.remaining(cap.budget) for cap in totals.caps(self._terms))

    async def read_remaining(self) -> Budget:
        """The least that any window has left now. Calls in flight are not taken off."""
        await self.read_usage()
        return self.remaining

    async def read_usage(self, window: str | None = None) -> TokenUsage:
        """What all processes have spent in a window. The default is the shortest with a limit."""
        if window is not None and window not in KINDS:
            raise ValueError(f"window must be one of {', '.join(KINDS)}, not {window!r:.40}.")

        async def read(transaction: Transaction) -> Charge:
            return transaction.totals(self._terms).periods[window or [*self._limits][-1]].spent

        return (await self._run(read)).to_usage()

    async def read_reserved(self) -> TokenUsage:
        """The worst case of the calls that are now in flight, in all processes."""

        async def read(transaction: Transaction) -> Spend:
            return transaction.totals(self._terms).held

        return (await self._run(read)).to_usage()

    async def write_off(self) -> TokenUsage:
        """Forgive all of this budget's unconfirmed spend, and return the amount.

        Call it once you have checked the vendor's bill. This budget's reports then leave that spend
        out too. Other budgets that the same calls were under are not changed.
        """

        async def forgive(transaction: Transaction) -> Spend:
            return transaction.totals(self._terms).write_off()

        return (await self._run(forgive)).to_usage()

    async def reserve(
        self,
        fixed: TokenUsage,
        per_token: TokenUsage,
        max_tokens: int,
        on_wait: Callable[[], Awaitable[None]],
    ) -> BudgetLease:
        """For a `SharedBudget` of your own that wraps this one. Its history has no model."""
        worst = WorstCase(Spend.of(fixed), Spend.of(per_token), max_tokens)
        claim = Claim(worst, "", CONTEXT.get().budgets.tags)
        return await self._reserve_all([self], claim, lambda _: on_wait())

    async def _reserve_all(
        self, budgets: Sequence[SharedBudget], claim: Claim, on_wait: OnWait
    ) -> JointLease:
        terms = [cast(LedgerBudget, each)._terms for each in budgets]
        if len(claim.model) > _MOST_IN_MODEL:
            claim = claim._replace(model=claim.model[:_MOST_IN_MODEL])
        return await self._ledger._queue.reserve(terms, claim, on_wait)

    async def _use_once(self, name: str, user: str) -> bool:
        async def use(records: Records) -> bool:
            await records.load([address := f"used\t{to_json(name)}"])
            records.set(address, records.get(address) or to_json(user))
            return records.get(address) == to_json(user)

        return await self._ledger._edit(use)

    def _keep(self, receipt: Sequence[str]) -> None:
        self._ledger._queue.update(receipt[0], (), None)

    def _settle_kept(self, receipt: Sequence[str], usage: TokenUsage) -> None:
        self._ledger._queue.update(receipt[0], [self._terms], Charge.of(usage))

    async def _run(self, work: Callable[[Transaction], Awaitable[T]]) -> T:
        return cast(T, await self._ledger._queue.run(work, [self._terms], sweeps=True))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, LedgerBudget) and self._identity == other._identity

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[Any, ...]:
        _, name, zone, _, alert_at, on_alert = self._terms
        return type(self), (
            self._ledger,
            name,
            self._limits,
            zone,
            self.max_wait,
            alert_at,
            on_alert,
        )

    def __repr__(self) -> str:
        limits = "".join(f", {kind}={each}" for kind, each in self._limits.items())
        return f"{self._ledger!r}.budget({self.name!r}{limits})"


async def _do_nothing(transaction: Transaction) -> None:
    pass


def _read_zone(timezone: object) -> str:
    name = "UTC" if timezone is datetime.UTC else getattr(timezone, "key", timezone)
    try:
        zone_named(name)
    except (KeyError, ValueError, TypeError, OSError):
        raise ValueError(
            f'timezone must name a zone, such as "UTC" or "America/New_York", not {timezone!r:.80}.'
        ) from None
    return str(name)


def _read_day(name: str, day: object) -> str | None:
    try:
        day = datetime.datetime.fromisoformat(day) if isinstance(day, str) else day
        return None if day is None else datetime.date.isoformat(cast(datetime.date, day))
    except (TypeError, ValueError):
        raise ValueError(f'{name} must be a date, such as "2026-12-01", not {day!r:.40}.') from None
