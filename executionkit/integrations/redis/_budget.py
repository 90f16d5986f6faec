"""A budget that many processes share."""

from __future__ import annotations

import asyncio
import math
import time
from collections.abc import Awaitable, Callable, Sequence
from datetime import UTC, datetime
from typing import Any, Literal

from ..._amounts import ZERO, Account, Charge, Spend, limits_of
from ..._util.checks import check_number
from ...cost import BudgetLease, read_budget
from ...engine.attempt import active_attempts
from ...engine.budget.reservations import Cap, deadlock_error, exhausted_error
from ...engine.scope import CONTEXT
from ...errors import BudgetExhaustedError
from ...observability import logger
from ...types import Budget, TokenUsage
from ._background import REDIS_THREAD
from ._connection import Connection, address_of, key_prefix
from ._queue import EXHAUSTED, GRANTED, STUCK, RequestQueue, ScriptRequest

MAX_LEASE_SECONDS = 86_400
BATCH_LEASE_SECONDS = 2 * 86_400


class RedisBudget:
    """One ceiling over every process that uses this `url`, `name` and `period`.

    It goes wherever a `Budget` goes, and nests with local ones. It is cheap to make, connects on
    first use, needs no closing, and is safe across tasks, threads, loops and forks. If Redis
    forgets spend that this process has seen, the process writes it back, for the 100,000 budgets
    that it used last. Spend is rounded up to billionths of a dollar.

    At exit, a process takes up to five seconds to store its last costs. Before `os._exit`, call
    `read_usage` to store them.

    Args:
        url: `redis://`, `rediss://` or `unix://`, as redis-py reads it. For a cluster, any node.
        name: Any text of up to 512 characters. Budgets that nest need different names.
        budget: The ceiling: at most $1,000,000, and 10^15 of any count. Redis keeps only the
            spend, so give every process the same one.
        period: `"hour"`, `"day"` or `"month"` starts the count afresh at each such boundary in
            UTC. A call belongs to the period in which it was reserved. Past periods are not kept.
        lease_seconds: How long after a process falls silent its calls in flight become
            unconfirmed spend. A live process renews its leases, so a call may run longer.

    Raises:
        ImportError: The `redis` extra is not installed.
    """

    def __init__(
        self,
        url: str,
        name: str,
        budget: Budget | TokenUsage,
        *,
        period: Literal["hour", "day", "month"] | None = None,
        lease_seconds: float = 300,
    ) -> None:
        self._address, self._prefix = address_of(url), key_prefix("budget", name)
        ceiling = read_budget(budget, "budget")
        if not isinstance(ceiling, Budget):
            raise TypeError(f"budget must be a Budget, not {type(budget).__name__}.")
        if max(stored_limits(ceiling)) > MAX_AMOUNT:
            raise ValueError(
                f"Redis cannot count {ceiling} exactly. Keep it to $1,000,000 and 10^15 of any "
                "count, or leave that limit out."
            )
        if period not in (None, "hour", "day", "month"):
            raise ValueError(f'period must be "hour", "day", "month" or None, not {period!r}.')
        check_number("lease_seconds", lease_seconds, 0.1, MAX_LEASE_SECONDS)
        self._url, self._name, self._budget = url, name, ceiling
        self._period, self._lease_seconds = period, lease_seconds
        self._known_queue: BudgetQueue | None = None

    @property
    def name(self) -> str:
        """Names it in Redis, in errors and in events."""
        return self._name

    @property
    def budget(self) -> Budget:
        """The whole ceiling."""
        return self._budget

    @property
    def remaining(self) -> Budget:
        """What was left when this process last reached Redis; before that, the whole budget."""
        return self._queue.remaining(self._budget)

    async def read_usage(self) -> TokenUsage:
        """What all processes have spent in this period.

        Like the other reads, it first delivers this process's settlements.

        Raises:
            RedisUnavailableError: Redis cannot be reached.
        """
        return (await self._read()).to_usage()

    async def read_remaining(self) -> Budget:
        """The budget less confirmed and unconfirmed spend. Calls in flight are not taken off.

        Raises:
            RedisUnavailableError: Redis cannot be reached.
        """
        return (await self._read()).remaining(self._budget)

    async def read_reserved(self) -> TokenUsage:
        """The worst case of the calls that are now in flight, in all processes.

        Raises:
            RedisUnavailableError: Redis cannot be reached.
        """
        return (await self._read()).held.to_usage()

    async def write_off(self) -> TokenUsage:
        """Forgive this period's unconfirmed spend, for all processes, and return the amount.

        Call it once you have checked the vendor's bill. Confirmed spend and calls in flight are
        not changed. Lapsed leases are forgiven too. If one is settled later, its true cost counts.

        Raises:
            RedisUnavailableError: Redis cannot be reached. The write-off may still have been
                made, and `read_usage` shows whether it was.
        """
        await self._queue.submit(request := WriteOff())
        return request.forgiven.to_usage()

    async def reserve(
        self,
        fixed: TokenUsage,
        per_token: TokenUsage,
        max_tokens: int,
        on_wait: Callable[[], Awaitable[None]],
    ) -> BudgetLease:
        """Called by the engine before each attempt. See `SharedBudget`.

        Raises:
            BudgetExhaustedError: Settled spend leaves no room. With a `period`,
                `metadata["resets_at"]` is the `datetime` at which the next one begins.
            RedisUnavailableError: Redis cannot be reached.
        """
        self._refuse_same_name()
        lease = Lease(
            self._queue, self._budget, self._lease_seconds, (fixed, per_token, max_tokens)
        )
        await lease.queue.submit(lease, on_wait)
        return lease

    def _keep(self, receipt: Sequence[Any]) -> None:
        """Let a vendor batch's lease stand, with no renewal, for as long as the batch may take."""
        self._queue.update(id=receipt[0], keep_ms=BATCH_LEASE_SECONDS * 1000)

    def _settle_kept(self, receipt: Sequence[Any], usage: TokenUsage) -> None:
        self._queue.settle(receipt, usage)

    def _refuse_same_name(self) -> None:
        """Two would count a call twice, or be taken in different orders and so deadlock."""
        for other in CONTEXT.get().budgets.shared:
            if isinstance(other, RedisBudget) and other.name == self._name and other != self:
                raise ValueError(
                    f"{self!r} and {other!r} both apply to this call. Give them different names."
                )

    async def _read(self) -> Account:
        await self._queue.submit(ScriptRequest(urgent=True))
        return self._queue.account

    @property
    def _queue(self) -> BudgetQueue:
        if self._known_queue is None or self._known_queue.pid != REDIS_THREAD.pid:
            about = self._url, self._prefix, self._name, self._period or "all"
            self._known_queue = REDIS_THREAD.queue(about, lambda: BudgetQueue(*about))
        return self._known_queue

    def _identity(self) -> tuple[object, ...]:
        return self._url, self._name, self._budget, self._period

    def __eq__(self, other: object) -> bool:
        return isinstance(other, RedisBudget) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_known_queue": None}

    def __repr__(self) -> str:
        period = f", period={self._period!r}" if self._period else ""
        return f"RedisBudget({self._address!r}, {self._name!r}, {self._budget}{period})"


# Lua's numbers are doubles, which are exact below 2^53. So Redis counts billionths of a dollar.
UNITS_PER_STORED = 10**9
MAX_AMOUNT = 10**15
MAX_OUTPUT_TOKENS = 10**9
MAX_WATCHED = 100_000  # How many budgets a process remembers, in case Redis forgets them.


def to_stored(spend: Spend) -> Spend:
    return spend._replace(units=-(-spend.units // UNITS_PER_STORED))  # Rounded up.


def from_stored(numbers: Sequence[int]) -> Spend:
    spend = Spend(*numbers)
    return spend._replace(units=spend.units * UNITS_PER_STORED)


def stored_limits(budget: Budget) -> list[int]:
    """In the order of `MEASURES`, with -1 for no limit."""
    *counts, units = limits_of(budget)
    limits = *counts, None if units is None else units // UNITS_PER_STORED  # Rounded down.
    return [-1 if limit is None else limit for limit in limits]


class Lease(ScriptRequest):
    """One attempt's hold, from when it is asked for. It is a `BudgetLease`."""

    def __init__(
        self,
        queue: BudgetQueue,
        budget: Budget,
        lease_seconds: float,
        worst: tuple[TokenUsage, TokenUsage, int],
    ) -> None:
        self.queue, self.budget, self.seconds = queue, budget, lease_seconds
        self.max_tokens = self.granted_at = 0
        # These leases and loops cannot go on until this attempt ends.
        around = (lease for attempt in active_attempts() for lease in attempt.leases)
        self.callers = [lease for lease in around if isinstance(lease, Lease)]
        self.blocked_loops = CONTEXT.get().waits.blocked_loops
        super().__init__(
            urgent=bool(self.callers or self.blocked_loops),
            fixed=to_stored(Spend.of(worst[0])),
            per_token=to_stored(Spend.of(worst[1])),
            max_tokens=min(worst[2], MAX_OUTPUT_TOKENS),
            limits=stored_limits(budget),
            lease_ms=math.ceil(lease_seconds * 1000),
        )

    @property
    def receipt(self) -> tuple[str, int]:
        """All that any process needs to settle it."""
        return self.id, self.granted_at

    def to_write_back(self) -> dict[str, Any]:
        """What the script needs to hold it again."""
        fixed, each, most = self.fields["fixed"], self.fields["per_token"], self.max_tokens
        return {
            "id": self.id,
            "granted": self.granted_at,
            "need": [part + per_token * most for part, per_token in zip(fixed, each, strict=True)],
            "max_tokens": most,
            "lease_ms": self.fields["lease_ms"],
        }

    def settle(self, usage: TokenUsage) -> None:
        self.queue.settle(self.receipt, usage)


class WriteOff(ScriptRequest):
    """A request to forgive unconfirmed spend. Once it is answered, `forgiven` is the amount."""

    def __init__(self) -> None:
        super().__init__(urgent=True, write_off=True)
        self.forgiven = ZERO


class BudgetQueue(RequestQueue[ScriptRequest]):
    """Its `account` is the budget's state as last seen."""

    script = "budget"
    key_names = ("totals", "leases", "deadlines", "settled", "write_offs")

    def __init__(self, url: str, prefix: str, name: str, period: str) -> None:
        super().__init__(url, f"{prefix}:{period}", f'budget "{name}"')
        self.account = Account()
        self.keys_expire = period != "all"
        self._name, self._period = name, period
        self._leases: dict[str, Lease] = {}  # Those that it renews.
        # Also those that a vendor batch keeps, and those whose settlement is on its way.
        self._unsettled: dict[str, Lease] = {}
        self._renew_at = math.inf
        self._server_ms = self._ends_ms = 0
        self._period_over_at = math.inf

    def remaining(self, budget: Budget) -> Budget:
        return (
            budget if time.monotonic() >= self._period_over_at else self.account.remaining(budget)
        )

    def settle(self, receipt: Sequence[Any], usage: TokenUsage) -> None:
        confirmed, unconfirmed = map(to_stored, Charge.of(usage))
        self.update(id=receipt[0], granted=receipt[1], confirmed=confirmed, unconfirmed=unconfirmed)

    def _script_fields(self, requests: Sequence[ScriptRequest]) -> dict[str, Any]:
        renew = {}
        if time.monotonic() >= self._renew_at:
            # Nothing will settle a lease whose loop has closed under it, so let that one lapse.
            for key in [key for key, each in self._leases.items() if each.loop.is_closed()]:
                del self._leases[key], self._unsettled[key]
            renew = {key: each.fields["lease_ms"] for key, each in self._leases.items()}
        return {"period": self._period, "renew": renew, "asks": list(map(self._fields, requests))}

    def _fields(self, request: ScriptRequest) -> dict[str, Any]:
        if not (isinstance(request, Lease) and request.urgent):
            return request.fields
        stopped: Sequence[asyncio.AbstractEventLoop] = request.blocked_loops
        stalls = [
            *request.callers,
            *(each for each in self._leases.values() if each.loop in stopped),
        ]
        return {**request.fields, "stalls": {each.id: 1 for each in stalls}}

    async def _run_script(self, connection: Connection, payload: dict[str, Any]) -> Any:
        """Each request says what this process last saw, so that the script can find a loss."""
        if seen := REDIS_THREAD.last_seen.get((self._url, self._keys[0])):
            payload["seen"] = seen
        if newest := next(reversed(self._leases.values()), None):
            payload["newest"] = {"id": newest.id, "granted": newest.granted_at}
        if reply := await super()._run_script(connection, payload):
            return reply
        payload["leases"] = [each.to_write_back() for each in self._unsettled.values()]
        reply = await super()._run_script(connection, payload)
        logger.warning(
            "Redis at %s had forgotten spend of %s, and this process has written back what it had "
            "seen. The cause is a flush or deletion, a restart without persistence, an eviction or "
            "a failover. Spend that no running process saw is lost, so run Redis with appendonly "
            "yes, appendfsync always and maxmemory-policy noeviction.",
            address_of(self._url),
            self._title,
        )
        return reply

    def _read_state(self, payload: dict[str, Any], state: Sequence[Any]) -> None:
        self._server_ms, self._ends_ms, confirmed, unconfirmed, held, *texts = state
        account = Account()  # A new one, so that no other thread sees it half changed.
        account.settled = Charge(from_stored(confirmed), from_stored(unconfirmed))
        account.held = from_stored(held)
        self.account = account
        epoch, earlier = (each.decode() if isinstance(each, bytes) else each for each in texts)
        spends = {"confirmed": confirmed, "unconfirmed": unconfirmed, "held": held}
        self._remember(epoch=epoch, earlier=earlier, **spends)
        for note in payload["notes"]:
            if "keep_ms" not in note:
                self._unsettled.pop(note["id"], None)
        if self._ends_ms:
            self._period_over_at = time.monotonic() + (self._ends_ms - self._server_ms) / 1000
        if payload["renew"] or not self._leases:
            shortest = min((each.seconds for each in self._leases.values()), default=math.inf)
            self._renew_at = time.monotonic() + shortest / 3

    def _remember(self, **totals: Any) -> None:
        last_seen, key = REDIS_THREAD.last_seen, (self._url, self._keys[0])
        last_seen[key] = {"ends": self._ends_ms, **totals}
        last_seen.move_to_end(key)
        if len(last_seen) > MAX_WATCHED:
            last_seen.popitem(last=False)

    def _read_verdict(
        self, request: ScriptRequest, verdict: int, value: Any
    ) -> int | Exception | None:
        if isinstance(request, WriteOff):
            request.forgiven = from_stored(value)
        if not isinstance(request, Lease):
            return 0
        if verdict == GRANTED:
            request.max_tokens, request.granted_at = value, self._server_ms
            self._leases[request.id] = self._unsettled[request.id] = request
            self._renew_at = min(self._renew_at, time.monotonic() + request.seconds / 3)
            return int(value)
        if verdict == EXHAUSTED:
            return self._exhausted_error(request, value)
        # A circle of waits may pass through other budgets, where the script cannot see it.
        if verdict == STUCK or (
            request.urgent and time.monotonic() - request.began > request.seconds
        ):
            return deadlock_error(Cap.of(self.account, request.budget, self._name))
        return None

    def _exhausted_error(self, lease: Lease, measure: int) -> BudgetExhaustedError:
        cap = Cap.of(self.account, lease.budget, self._name)
        least = from_stored(lease.fields["fixed"].plus(lease.fields["per_token"]))
        error = exhausted_error(cap, measure, least.measures()[measure])
        if self._ends_ms:
            error.metadata["resets_at"] = ends = datetime.fromtimestamp(self._ends_ms // 1000, UTC)
            error.args = (f"{error} It starts afresh at {ends:%Y-%m-%d %H:%M} UTC.",)
        return error

    def _undo(self, request: ScriptRequest) -> None:
        # Once its id is settled, a copy of the request that arrives late does nothing.
        if isinstance(request, Lease | WriteOff):
            self._add_update(
                {"id": request.id, "granted": 0, "confirmed": ZERO, "unconfirmed": ZERO}
            )

    def _add_update(self, update: dict[str, Any]) -> None:
        if (lease := self._leases.pop(update["id"], None)) and "keep_ms" in update:
            lease.fields["lease_ms"] = update["keep_ms"]
        super()._add_update(update)

    def _seconds_until_renewal(self) -> float:
        return self._renew_at - time.monotonic() if self._leases else math.inf
