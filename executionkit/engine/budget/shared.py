"""Reserving one attempt on its local and its shared budgets, which no lock can cover together.

The attempt takes them one by one. If one makes it wait, it gives back the others, and takes them
again afterwards. So a waiting call keeps nothing from other calls, and is not charged if its
process dies.

Calls that need the same budgets form a line, in order of arrival. Once any of them has had to wait,
only the first goes on asking, or each would keep taking the budget that another is about to need.
"""

from __future__ import annotations

import abc
import asyncio
import contextlib
import functools
import weakref
from collections import OrderedDict
from collections.abc import Awaitable, Callable, Hashable, Mapping, Sequence
from typing import NamedTuple, cast

from ..._amounts import NOTHING, ZERO
from ...cost import BudgetLease, SharedBudget
from ...errors import BudgetExhaustedError
from ...pricing.rates import WorstCase
from ...types import TokenUsage
from .reservations import Cap, Reservation, budget_error, budget_title, least_output

# Other calls may keep two budgets full by turns, for ever. A call that has reached the front of
# a queue this often therefore keeps what it gets, and takes the rest in a fixed order.
MAX_TURNS_GIVEN_UP = 4

# Waits for the rate limits. It calls its argument first if that will take a while.
Pace = Callable[[Callable[[], None]], Awaitable[None]]
# It is awaited with a budget's name before a wait for that budget.
OnWait = Callable[[str | None], Awaitable[None]]


class Claim(NamedTuple):
    """What an attempt needs, and what a history is to say of it."""

    worst: WorstCase
    model: str
    tags: Mapping[str, str]


class JointLease(abc.ABC):
    """One hold on all of a call's joint budgets in one store. Settling it again does nothing."""

    max_tokens: int
    clamped_by: Cap | None

    @abc.abstractmethod
    def settle(self, usage: TokenUsage) -> None: ...

    @abc.abstractmethod
    async def alerted(self) -> None:
        """Wait for any alert that its settlement brings, so that a script cannot end first."""


class JointBudget(abc.ABC):
    """A `SharedBudget` that is reserved in one step with the others in its store.

    Attributes:
        max_wait: For how many seconds a call under it may wait for room.
    """

    max_wait: float | None
    _store: str

    @abc.abstractmethod
    async def _reserve_all(
        self, budgets: Sequence[SharedBudget], claim: Claim, on_wait: OnWait
    ) -> JointLease: ...

    @abc.abstractmethod
    async def _use_once(self, name: str, user: str) -> bool:
        """Whether this user is the first, in any process, to use what has this name."""


def _in_groups(budgets: Sequence[SharedBudget]) -> list[list[SharedBudget]]:
    """Those that are reserved together, in an order that is the same for every call."""
    stores: dict[str, list[SharedBudget]] = {}
    for each in budgets:
        if isinstance(each, JointBudget):
            stores.setdefault(each._store, []).append(each)
    alone = [[each] for each in budgets if not isinstance(each, JointBudget)]
    return alone + [stores[each] for each in sorted(stores)]


class _Line:
    """The calls on one loop that are reserving on the same budgets.

    Attributes:
        full: The name of the budget that is in the way, once `is_waiting`.
    """

    is_waiting = False
    full: str | None = None

    def __init__(self) -> None:
        self.turns: OrderedDict[SharedReservation, asyncio.Event] = OrderedDict()

    def may_ask(self, call: SharedReservation) -> bool:
        return not self.is_waiting or next(iter(self.turns)) is call

    def leave(self, call: SharedReservation) -> None:
        del self.turns[call]
        if self.is_waiting and self.turns:
            next(iter(self.turns.values())).set()

    def let_all_ask(self) -> None:
        self.is_waiting = False
        for turn in self.turns.values():
            turn.set()


_LINES: weakref.WeakValueDictionary[Hashable, _Line] = weakref.WeakValueDictionary()


class _NotFirst(Exception):
    """Ends the wait for a budget of a call that must first wait in its line."""


class SharedReservation:
    """What one attempt holds on its shared budgets. The attempt settles `leases` and `local`.

    Args:
        budgets: In order of name.
    """

    _timer: asyncio.Timeout | None = None
    _seconds_left = 0.0

    def __init__(
        self, claim: Claim, local: Reservation, budgets: Sequence[SharedBudget], on_wait: OnWait
    ) -> None:
        self._claim, self._local, self._budgets, self._tell_wait = claim, local, budgets, on_wait
        self._groups = _in_groups(budgets)
        self._leases: dict[int, BudgetLease] = {}  # By the group's index.
        self._waits = 0

    @property
    def leases(self) -> list[BudgetLease]:
        """One for each budget, in their order, once it holds them all."""
        held = {id(each): self._leases[at] for at in self._leases for each in self._groups[at]}
        return [held[id(each)] for each in self._budgets if id(each) in held]

    async def alerted(self) -> None:
        for lease in self._leases.values():
            if isinstance(lease, JointLease):
                await lease.alerted()

    def output_limit(self) -> tuple[int, Cap | SharedBudget | None]:
        """The `max_tokens` that all that is held has room for, and the budget that lowered it."""
        most = self._local.max_tokens
        lowered_by: Cap | SharedBudget | None = self._local.clamped_by
        for index, lease in self._leases.items():
            if lease.max_tokens < most:
                is_joint = isinstance(lease, JointLease)
                lowered_by = (
                    cast(JointLease, lease).clamped_by if is_joint else self._groups[index][0]
                )
                most = lease.max_tokens
        return most, lowered_by

    async def acquire(self, provider: Hashable, pace: Pace | None) -> None:
        """Hold every budget. Calls to another `provider` are paced apart, so they queue apart."""
        joint = [e for e in self._budgets if isinstance(e, JointBudget) and e.max_wait is not None]
        if not joint:
            return await self._acquire(provider, pace)
        strictest = min(joint, key=lambda each: each.max_wait or 0)
        self._seconds_left = max_wait = strictest.max_wait or 0
        try:
            async with asyncio.timeout(None) as self._timer:
                return await self._acquire(provider, pace)
        except TimeoutError:
            if not (self._timer and self._timer.expired()):
                raise
        error = budget_error(
            strictest,
            f"{budget_title(self._line.full)} is held by calls in flight. This request waited "
            f"{max_wait:g} seconds for room, and was not sent. Try it again, or raise "
            "max_wait.",
        )
        error.metadata["waited"] = max_wait
        raise error

    async def _on_wait(self, name: str | None) -> None:
        """Under `max_wait`, the time runs from a wait for room until all is held."""
        if self._timer and self._timer.when() is None:
            self._timer.reschedule(asyncio.get_running_loop().time() + self._seconds_left)
        await self._tell_wait(name)

    def _stop_timer(self) -> None:
        if self._timer and not self._timer.expired() and (deadline := self._timer.when()):
            self._seconds_left = deadline - asyncio.get_running_loop().time()
            self._timer.reschedule(None)

    async def _acquire(self, provider: Hashable, pace: Pace | None) -> None:
        self._line = line = self._find_line(provider)
        line.turns[self] = turn = asyncio.Event()
        try:
            if not line.may_ask(self):
                await self._on_wait(line.full)
            while not self._holds_all:
                while not line.may_ask(self):
                    turn.clear()
                    await turn.wait()
                with contextlib.suppress(_NotFirst):
                    await self._take_missing()
                if pace and self._holds_all:
                    self._stop_timer()
                    await pace(self._before_pace_wait)
        except Exception as error:
            if not isinstance(error, BudgetExhaustedError):
                line.let_all_ask()  # Or they would wait out a failing server one after another.
            raise
        finally:
            line.leave(self)

    def _find_line(self, provider: Hashable) -> _Line:
        if self._local.blocks_others:
            return _Line()  # The calls ahead of it could be waiting for those that it blocks.
        if self._timer:
            return _Line()  # A wait in a line is not always one for room, so it cannot be timed.
        budgets = (each if isinstance(each, Hashable) else id(each) for each in self._budgets)
        accounts = (cap.account for cap in self._local.caps)
        key = asyncio.get_running_loop(), provider, *budgets, *accounts
        return _LINES.get(key) or _LINES.setdefault(key, _Line())

    @property
    def _holds_all(self) -> bool:
        return self._local.held is not ZERO and len(self._leases) == len(self._groups)

    async def _take_missing(self) -> None:
        if self._local.held is ZERO and (full := self._local.try_acquire()):
            await self._before_budget_wait(full.name, -1)
            await self._local.acquire()
        for index, group in enumerate(self._groups):
            if index not in self._leases:
                await self._take_lease(index, group)

    async def _take_lease(self, index: int, group: Sequence[SharedBudget]) -> None:
        budget, worst = group[0], self._claim.worst._replace(max_tokens=self.output_limit()[0])
        on_wait = functools.partial(self._before_budget_wait, index=index)
        lease: BudgetLease
        if isinstance(budget, JointBudget):
            lease = await budget._reserve_all(group, self._claim._replace(worst=worst), on_wait)
        else:
            try:
                need = worst.fixed.to_usage(), worst.per_token.to_usage(), worst.max_tokens
                lease = await budget.reserve(*need, functools.partial(on_wait, budget.name))
            except BudgetExhaustedError as error:
                error.budget, error.metadata["budget"] = budget, budget.name
                raise
        self._leases[index] = lease
        self._local.set_waiting_elsewhere(False)
        if lease.max_tokens < worst.least:
            raise budget_error(
                budget,
                f"{budget_title(budget.name)} has no room for {least_output(worst.least)}, "
                "so this request was not sent. Raise the budget.",
            )

    async def _before_budget_wait(self, name: str | None, index: int) -> None:
        """`index` is that of the group, or -1 for the local ones, which come first."""
        self._line.is_waiting, self._line.full = True, name
        is_first = self._line.may_ask(self)
        self._waits += is_first
        keeps_earlier = is_first and self._waits > MAX_TURNS_GIVEN_UP
        self._give_back(index + 1 if keeps_earlier else -1)
        if keeps_earlier and index >= 0:
            self._local.set_waiting_elsewhere(True)
        await self._on_wait(name)
        if not is_first:
            raise _NotFirst

    def _before_pace_wait(self) -> None:
        self._waits += 1
        if self._waits <= MAX_TURNS_GIVEN_UP:
            self._give_back(-1)

    def _give_back(self, start: int) -> None:
        """Give back the holds from that index on."""
        if start < 0:
            self._local.settle(NOTHING)
        for index in [each for each in self._leases if each >= start]:
            self._leases.pop(index).settle(TokenUsage())
