"""What a provider charges, and the most that one request can cost at those rates."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

from .._amounts import ZERO, Rates, Spend
from ..types import Price


class Pricing:
    """A fixed price. `options` are a request's fields, with the provider's `extra_body`."""

    context_window: int | None = None  # The price table lists this too.

    def __init__(self, price: Price) -> None:
        self._rates = Rates.of(price)

    def served(self, tokens: int, options: Mapping[str, Any], usage: Mapping[str, Any]) -> Rates:
        """The rates for a reply that has just come, to a prompt of that many tokens."""
        return self._rates

    def possible(self, input_bound: int, options: Mapping[str, Any]) -> Iterable[Rates]:
        """All the rates that could apply to a prompt of up to that length."""
        return (self._rates,)

    def unlisted(
        self, options: Mapping[str, Any], usage: Mapping[str, Any] | None = None
    ) -> tuple[str, str] | None:
        """The field and value of an unpriced tier that a request may get, or its `usage` shows."""
        return None


class Demand(NamedTuple):
    """The most that a request can use, and which of the dearer rates it can meet.

    Attributes:
        output: Tokens that are billed on top of the output limit.
        fees: In units of money.
        runs: How many times the model may fill the output limit.
    """

    input: int
    output: int = 0
    fees: int = 0
    runs: int = 1
    writes_cache: bool = True
    writes_long_cache: bool = True
    hears: bool = False
    speaks: bool = False


class WorstCase(NamedTuple):
    """The most that an attempt can cost: `fixed`, plus `per_token` for each of `max_tokens`.

    A budget may lower `max_tokens`, but not under `least`. `margin` is the part of `fixed` that
    is there for the provider's earlier overruns.
    """

    fixed: Spend
    per_token: Spend
    max_tokens: int
    least: int = 1
    margin: Spend = ZERO

    def with_margin(self, margin: Spend) -> WorstCase:
        return (
            self if margin is ZERO else self._replace(fixed=self.fixed.plus(margin), margin=margin)
        )

    def at(self, max_tokens: int) -> Spend:
        fixed, each = self.fixed, self.per_token
        units = fixed.units + each.units * max_tokens
        unpriced = fixed.unpriced + each.unpriced * max_tokens
        output = fixed.output + each.output * max_tokens
        return Spend(fixed.calls, fixed.input, output, 0, units, unpriced)


def worst_case(possible: Iterable[Rates] | None, demand: Demand, max_tokens: int) -> WorstCase:
    if possible is None:
        fixed = Spend(1, demand.input, demand.output, unpriced=demand.input + demand.output)
        return WorstCase(fixed, Spend(output=demand.runs, unpriced=demand.runs), max_tokens)
    prompt = output = 0
    for rates in possible:
        highest = max(
            rates.input,
            rates.cached,
            rates.cache_write * demand.writes_cache,
            rates.cache_write_1h * demand.writes_long_cache,
            rates.input_audio * demand.hears,
        )
        prompt = max(prompt, rates.request + highest * demand.input)
        output = max(output, rates.output, rates.reasoning, rates.output_audio * demand.speaks)
    units = prompt + output * demand.output + demand.fees
    fixed = Spend(1, demand.input, demand.output, units=units)
    return WorstCase(fixed, Spend(output=demand.runs, units=output * demand.runs), max_tokens)
