"""Spend as whole numbers, and the accounts that add it up.

Dollars are counted in units of 10^-18, so sums are exact and cheap. `Decimal` appears only in
the values that users see.
"""

from __future__ import annotations

import decimal
import itertools
import math
import operator
import os
import threading
from decimal import Decimal
from typing import Any, NamedTuple

from ._usage import Counts
from ._util.process import Forks
from .types import Budget, Price, TokenUsage

# One lock for all accounts, so that a call can reserve on several of them or on none.
LOCK = threading.Lock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=LOCK.acquire, after_in_parent=LOCK.release, after_in_child=LOCK.release
    )

_PLACES = 18
_EXACT = decimal.Context(prec=60)
_DOLLAR = Decimal(10**_PLACES)


def to_units(usd: Decimal) -> int:
    return math.floor(usd.scaleb(_PLACES, _EXACT))


def to_usd(units: int) -> Decimal:
    return _EXACT.divide(units, _DOLLAR)


def per_token(per_million: Decimal) -> int:
    return math.ceil(per_million.scaleb(_PLACES - 6, _EXACT))


class Spend(NamedTuple):
    calls: int = 0
    input: int = 0
    output: int = 0
    cached: int = 0
    units: int = 0
    unpriced: int = 0  # Tokens that `units` does not cover.
    reasoning: int = 0

    def plus(self, other: Spend) -> Spend:
        return Spend._make(map(operator.add, self, other))

    def minus(self, other: Spend) -> Spend:
        return Spend._make(map(operator.sub, self, other))

    def measures(self) -> tuple[int, int, int, int, int]:
        """The amounts that a budget limits, in the order of `MEASURES`."""
        return self.calls, self.input, self.output, self.input + self.output, self.units

    def to_usage(self, **parts: TokenUsage | None) -> TokenUsage:
        usd = None if self.unpriced else to_usd(self.units)
        return TokenUsage(
            self.input,
            self.output,
            self.calls,
            cached_tokens=self.cached,
            reasoning_tokens=self.reasoning,
            usd=usd,
            **parts,
        )

    @classmethod
    def of(cls, usage: TokenUsage | None) -> Spend:
        if usage is None:
            return ZERO
        units, unpriced = (0, usage.total_tokens) if usage.usd is None else (to_units(usage.usd), 0)
        tokens = usage.input_tokens, usage.output_tokens, usage.cached_tokens
        return cls(usage.llm_calls, *tokens, units, unpriced, usage.reasoning_tokens)


ZERO = Spend()
ONE_CALL = Spend(calls=1)
MEASURES = ("llm_calls", "input_tokens", "output_tokens", "total_tokens", "usd")


def limits_of(budget: Budget) -> tuple[int | None, ...]:
    """A budget in the order of `MEASURES`."""
    counts = budget.llm_calls, budget.input_tokens, budget.output_tokens, budget.total_tokens
    return *counts, None if budget.usd is None else to_units(budget.usd)


class Charge(NamedTuple):
    """What is known to have been billed, and the most that may have been billed besides."""

    confirmed: Spend = ZERO
    unconfirmed: Spend = ZERO

    def plus(self, other: Charge) -> Charge:
        if self is NOTHING:
            return other
        unconfirmed = self.unconfirmed
        if other.unconfirmed is not ZERO:
            unconfirmed = unconfirmed.plus(other.unconfirmed)
        return Charge(self.confirmed.plus(other.confirmed), unconfirmed)

    def minus(self, other: Charge) -> Charge:
        return Charge(*map(Spend.minus, self, other))

    def total(self) -> Spend:
        if self.unconfirmed is ZERO:
            return self.confirmed
        return self.confirmed.plus(self.unconfirmed)

    def to_usage(self, replayed: TokenUsage | None = None) -> TokenUsage:
        unconfirmed = self.unconfirmed.to_usage() if any(self.unconfirmed) else None
        return self.confirmed.to_usage(unconfirmed=unconfirmed, replayed=replayed)

    @classmethod
    def of(cls, usage: TokenUsage) -> Charge:
        return cls(Spend.of(usage), Spend.of(usage.unconfirmed))


NOTHING = Charge()


class Rates(NamedTuple):
    """Prices in units for each token. `request` and `search` are fees for each one."""

    input: int
    output: int
    cached: int
    cache_write: int
    cache_write_1h: int
    reasoning: int
    input_audio: int
    output_audio: int
    request: int = 0
    search: int = 10**16  # A cent, which is OpenAI's and Anthropic's fee.

    @classmethod
    def of(cls, price: Price) -> Rates:
        input_, output = per_token(price.input), per_token(price.output)
        cached = input_ if price.cached_input is None else per_token(price.cached_input)
        write = input_ if price.cache_write is None else per_token(price.cache_write)
        return cls(input_, output, cached, write, write, output, input_, output)


def spend_of(counts: Counts, rates: Rates | None) -> Spend:
    """The cost of one call that reported `counts`."""
    tokens = counts.input, counts.output, counts.cached
    if rates is None:
        return Spend(1, *tokens, 0, counts.input + counts.output, counts.reasoning)
    units = (
        rates.request
        + rates.search * counts.searches
        + rates.input * (counts.input - counts.cached - counts.cache_write - counts.input_audio)
        + rates.cached * counts.cached
        + rates.cache_write * (counts.cache_write - counts.cache_write_1h)
        + rates.cache_write_1h * counts.cache_write_1h
        + rates.input_audio * counts.input_audio
        + rates.output * (counts.output - counts.reasoning - counts.output_audio)
        + rates.reasoning * counts.reasoning
        + rates.output_audio * counts.output_audio
    )
    return Spend(1, *tokens, units, 0, counts.reasoning)


_serials = itertools.count()


class Account:
    """The spend of one tracker or scope. Change it only under `LOCK`.

    Attributes:
        forks: `Forks.count` in the process that made it, or `None` in a copy.
        older: The older capped accounts that its first waiter was also under.
        is_shared: Whether a later waiter was under different ones.
    """

    __slots__ = (
        "__weakref__",
        "forks",
        "held",
        "holders",
        "is_shared",
        "older",
        "queue",
        "replayed",
        "serial",
        "settled",
    )

    def __init__(self) -> None:
        self.serial = next(_serials)
        self.forks: int | None = Forks.count
        self.settled = NOTHING
        self.replayed = NOTHING  # The part of `settled` that came from a journal.
        # The engine's reservations: their sum, those granted, and a heap of those waiting.
        self.held = ZERO
        self.holders: dict[Any, None] = {}
        self.queue: list[tuple[tuple[int, int], Any]] = []
        self.older: tuple[Account, ...] | None = None
        self.is_shared = False

    def __reduce__(self) -> tuple[Any, ...]:
        slots = {"settled": self.settled, "replayed": self.replayed, "forks": None}
        return Account, (), (None, slots)

    def to_usage(self) -> TokenUsage:
        with LOCK:
            settled, replayed = self.settled, self.replayed
        return settled.to_usage(None if replayed == NOTHING else replayed.to_usage())

    def remaining(self, budget: Budget) -> Budget:
        """What `budget` has left after settled spend."""
        used = self.settled.total().measures()
        left: dict[str, Any] = {
            name: max(0, limit - amount)
            for name, limit, amount in zip(MEASURES, limits_of(budget), used, strict=True)
            if limit is not None
        }
        if "usd" in left:
            left["usd"] = to_usd(left["usd"])
        return Budget(**left)


def format_usd(usd: float) -> str:
    """Cents for a large amount, and three significant digits for a small one."""
    places = max(2, 2 - int(f"{usd:.2e}".partition("e")[2]))
    return f"${usd:,.{places}f}"
