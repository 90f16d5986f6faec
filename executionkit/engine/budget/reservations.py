"""Reservations: each attempt holds its worst case on every account before it is sent.

A request that settled spend rules out is refused. One that is blocked only by calls in flight
waits, oldest first. It joins the queue of each of its caps, from the innermost to the one that
blocks it. So an outer queue holds only the first waiter of each inner scope, a full inner budget
holds up nobody outside it, and a settlement looks only at the head of a queue.

The newer of two accounts counts as the inner one, because a Kit that many requests share may be
entered inside the scope of each. That guess fails for an account whose waiters are under different
older caps. Its queue then holds only the waiters that it blocks itself.
"""

from __future__ import annotations

import asyncio
import heapq
import itertools
from collections.abc import Sequence
from datetime import datetime
from typing import NamedTuple

from ..._amounts import LOCK, MEASURES, NOTHING, ZERO, Account, Charge, Spend, limits_of, to_usd
from ..._util.callbacks import wake
from ..._util.process import Forks, is_copying_parent
from ...cost import SharedBudget
from ...errors import BudgetExhaustedError
from ...pricing.rates import WorstCase
from ...types import Budget

next_priority = itertools.count(1).__next__  # A place in the queues. Lower numbers go first.


class Window(NamedTuple):
    """One period of a shared budget that has several."""

    budget: SharedBudget
    kind: str
    resets_at: datetime | None


class Cap(NamedTuple):
    """A budget that limits an account."""

    account: Account
    budget: Budget
    name: str | None
    limits: tuple[tuple[int, int], ...]  # An index into MEASURES, and its limit.
    window: Window | None = None

    @classmethod
    def of(cls, account: Account, budget: Budget, name: str | None) -> Cap:
        if is_copying_parent():
            account.forks = None
        limits = ((at, most) for at, most in enumerate(limits_of(budget)) if most is not None)
        return cls(account, budget, name, tuple(limits))

    def has_room(self, need: Spend) -> bool:
        after = self.account.settled.total().plus(self.account.held).plus(need).measures()
        return all(after[measure] <= limit for measure, limit in self.limits)


class Reservation:
    """One attempt's hold on its accounts. Always `settle` it, whether or not it was granted.

    Once settled, it may be acquired again, and has its old place in the queues.

    Args:
        caps: Newest account first.
        blocked: The reservations and event loops that cannot go on until this attempt ends.
        priority: From `next_priority`, or 0 to take the next place.

    Attributes:
        max_tokens: The output limit granted, lowered to fit what settled spend leaves.
        clamped_by: The cap that lowered it, if one did.
    """

    clamped_by: Cap | None = None
    held = ZERO
    _is_waiting_elsewhere = False
    _queues: Sequence[Account] = ()
    _woken: asyncio.Future[None] | None = None
    _refusal: BudgetExhaustedError | None = None

    def __init__(
        self,
        worst: WorstCase,
        accounts: Sequence[Account],
        caps: Sequence[Cap],
        loop: asyncio.AbstractEventLoop,
        blocked: Sequence[object],
        priority: int,
    ) -> None:
        self._worst, self._accounts, self.caps = worst, accounts, caps
        self._loop, self._blocked = loop, blocked
        self.max_tokens, self._need = worst.max_tokens, worst.at(worst.max_tokens)
        number = next_priority()
        # An attempt that blocks others goes first, since the waiters may be waiting for those.
        self._priority = (0, -number) if blocked else (priority or number, number)

    @property
    def blocks_others(self) -> bool:
        return bool(self._blocked)

    def try_acquire(self) -> Cap | None:
        """Reserve now, or return the cap that has no room yet. Raises if it never will have."""
        for cap in self.caps:
            if cap.account.forks != Forks.count and cap.limits:
                raise _copied_error(cap)
        with LOCK:
            if (index := self._first_full_cap()) is not None:
                return self.caps[index]
            self._hold()
            return None

    async def acquire(self) -> None:
        """Wait in turn, and reserve. Raises `BudgetExhaustedError` if the budget is spent first."""
        self._woken = self._loop.create_future()
        with LOCK:
            _serve_queues(self._find_shared_accounts())
            _serve_queues(self._grant_or_queue())
        await self._woken
        if self._refusal:
            raise self._refusal

    def set_waiting_elsewhere(self, is_waiting: bool) -> None:
        """While it waits for a shared budget, it may be waiting for a nested call's caller."""
        with LOCK:
            self._is_waiting_elsewhere = is_waiting
            _serve_queues([account for account in self._accounts if is_waiting and account.queue])

    def settle(self, charge: Charge) -> None:
        """Replace the hold with what the attempt cost, and let waiters go on."""
        with LOCK:
            changed = self._leave_queues()
            if self.held is not ZERO:
                self._release(charge)
                changed = [account for account in self._accounts if account.queue]
            if changed:
                _serve_queues(changed)

    def _find_shared_accounts(self) -> list[Account]:
        """Mark and return the accounts on which an earlier waiter was under other older caps."""
        accounts, found = tuple(cap.account for cap in self.caps), []
        for index, account in enumerate(accounts):
            older = accounts[index + 1 :]
            if account.older is None:
                account.older = older
            elif account.older != older and not account.is_shared:
                account.is_shared = True
                found.append(account)
        return found

    def _hold(self) -> None:
        self.held = self._need
        for account in self._accounts:
            account.held = account.held.plus(self.held) if account.holders else self.held
            account.holders[self] = None

    def _release(self, charge: Charge) -> None:
        for account in self._accounts:
            account.settled = account.settled.plus(charge)
            del account.holders[self]
            account.held = account.held.minus(self.held) if account.holders else ZERO
        self.held = ZERO

    def _first_full_cap(self) -> int | None:
        """The index of the innermost cap that is in the way, or `None` if the attempt fits now."""
        for cap in self.caps:
            if cap.account.queue or self.clamped_by or not cap.has_room(self._need):
                break
        else:
            return None
        self.max_tokens, self.clamped_by = clamp(self._worst, self.caps)
        self._need = self._worst.at(self.max_tokens)
        for index, cap in enumerate(self.caps):
            first = _first_waiter(cap.account)
            if first is None or first._priority >= self._priority:
                if cap.has_room(self._need):
                    continue
                if self._blocked:
                    self._refuse_deadlock(cap)
            return index
        return None

    def _refuse_deadlock(self, cap: Cap) -> None:
        blocked = set(self._blocked)
        for _, waiter in cap.account.queue:
            if cap.account in waiter._queues:
                blocked.update(waiter._blocked)
        if all(
            holder._is_waiting_elsewhere or holder in blocked or holder._loop in blocked
            for holder in cap.account.holders
        ):
            raise deadlock_error(cap)

    def _grant_or_queue(self) -> Sequence[Account]:
        """Grant, refuse or queue this waiter. Returns the accounts whose queues it has left."""
        assert self._woken is not None
        try:
            index = self._first_full_cap()
        except BudgetExhaustedError as refusal:
            self._refusal = refusal
            wake(self._woken)
            return self._leave_queues()
        if index is None:
            self._hold()
            if not wake(self._woken):
                self._release(NOTHING)  # Its loop has closed, so it will never be sent.
            return self._leave_queues()
        inner = (cap.account for cap in self.caps[:index] if not cap.account.is_shared)
        wanted = [*inner, self.caps[index].account]
        for account in wanted:
            if account not in self._queues:
                heapq.heappush(account.queue, (self._priority, self))
        left = [account for account in self._queues if account not in wanted]
        self._queues = wanted
        return left

    def _leave_queues(self) -> Sequence[Account]:
        left, self._queues = self._queues, ()
        return left


def clamp(worst: WorstCase, caps: Sequence[Cap]) -> tuple[int, Cap | None]:
    """The `max_tokens` that fits, and the cap that lowered it. Raises if none fits.

    Only settled spend counts, since what others hold will mostly come back.
    """
    fixed, per_token = worst.fixed.measures(), worst.per_token.measures()
    max_tokens, clamped_by = worst.max_tokens, None
    for cap in caps:
        used = cap.account.settled.total().measures()
        for measure, limit in cap.limits:
            room, each = limit - used[measure] - fixed[measure], per_token[measure]
            if room < each * worst.least:
                need = fixed[measure] + each * worst.least
                raise exhausted_error(cap, measure, need, worst.least if any(per_token) else 0)
            if each and room // each < max_tokens:
                max_tokens, clamped_by = room // each, cap
    return max_tokens, clamped_by


def has_waiter(account: Account) -> bool:
    with LOCK:
        return _first_waiter(account) is not None


def _first_waiter(account: Account) -> Reservation | None:
    """The head of a queue. A waiter that has left is removed only when it reaches the head."""
    while account.queue:
        waiter: Reservation = account.queue[0][1]
        if account in waiter._queues:
            return waiter
        heapq.heappop(account.queue)
    return None


def _serve_queues(accounts: Sequence[Account]) -> None:
    """Look again at the first waiter of each account, inner ones first, until none can move."""
    stack = [*reversed(accounts)]
    while stack:
        if waiter := _first_waiter(stack.pop()):
            stack += reversed(waiter._grant_or_queue())


def budget_title(name: str | None) -> str:
    return f'Budget "{name}"' if name else "The budget"


def budget_error(limit: Cap | SharedBudget, message: str) -> BudgetExhaustedError:
    budget = limit.budget if isinstance(limit, Cap) else limit
    metadata: dict[str, object] = {"budget": limit.name}
    if isinstance(limit, Cap) and limit.window:
        budget, metadata["window"], metadata["resets_at"] = limit.window
        if resets_at := limit.window.resets_at:
            message += f" Its {limit.window.kind} resets at {resets_at:%Y-%m-%d %H:%M %Z}."
    return BudgetExhaustedError(message, budget=budget, metadata=metadata)


def name_of_limit(limit: Cap | SharedBudget) -> str:
    """What a user must raise."""
    window = limit.window if isinstance(limit, Cap) else None
    return f"its {window.kind} limit" if window else "max_cost"


def deadlock_error(cap: Cap) -> BudgetExhaustedError:
    return budget_error(
        cap,
        f"{budget_title(cap.name)} is reserved by calls that cannot end before this one does, so "
        f"this request was not sent. Lower max_tokens or raise {name_of_limit(cap)}.",
    )


def _copied_error(cap: Cap) -> BudgetExhaustedError:
    return budget_error(
        cap,
        f"{budget_title(cap.name)} was copied, by a fork, a pickle or the start of a worker "
        "process. Each copy could spend the whole cap, so this request was not sent. To share one "
        "cap, use a Ledger or a RedisBudget. For a cap on each worker, make the Kit or scope in "
        "the worker.",
    )


def least_output(tokens: int) -> str:
    if tokens == 1:
        return "even one output token"
    return f"the {tokens:,} output tokens that its API or its thinking budget needs at least"


def exhausted_error(cap: Cap, measure: int, need: int, tokens: int = 1) -> BudgetExhaustedError:
    """The error for a request that needs `need` of `MEASURES[measure]`, for `tokens` of output."""
    name, limit, settled = MEASURES[measure], dict(cap.limits)[measure], cap.account.settled
    used, unconfirmed = settled.total().measures()[measure], settled.unconfirmed.measures()[measure]

    def show(amount: int) -> str:
        return f"${to_usd(amount):f}" if name == "usd" else f"{amount:,}"

    unit = {"usd": "", "llm_calls": " calls"}.get(name, " " + name.replace("_", " "))
    text = f"{budget_title(cap.name)} has used {show(used)} of {show(limit)}{unit}"
    if cap.window:
        text += " in total" if cap.window.kind == "total" else f" for the {cap.window.kind}"
    if unconfirmed:
        text += f" ({show(unconfirmed)} unconfirmed, held for calls whose usage never came)"
    if used < limit:
        text += f", and this request may need {show(need)}"
        text += f" with {least_output(tokens)}" if tokens else ""
    remedy = name_of_limit(cap) if cap.window else f"{name} in max_cost"
    text += f", so this request was not sent. Raise {remedy}."
    if unconfirmed and cap.window:
        text += (
            " Once you have checked the vendor's bill, its write_off() forgives that part. With a "
            "lower max_tokens, a lost call counts for less."
        )
    elif unconfirmed:
        text += (
            " Unconfirmed spend is a worst case. Once you have checked the vendor's bill, "
            "write_off() on the journal or the RedisBudget forgives it. If it grows with every "
            "call, either replies do not count fees that extra_cost allows for, or the server "
            "is not reporting usage: set a low max_tokens."
        )
    return budget_error(cap, text)
