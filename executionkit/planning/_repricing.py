"""What a pilot's calls would cost in the job, which is not always what they cost in the pilot.

A replayed call may have been paid for at another price. A shared system prompt misses the cache
once, and not once in every fifty items. In a vendor batch, any line may miss the cache.
"""

import copy
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Sequence
from typing import Any, NamedTuple

from .._amounts import Rates, Spend, spend_of
from .._attachments import text_of
from .._usage import Counts
from ..engine.provider_info import ProviderInfo
from ..engine.scope import Scope
from ..observability import TraceEvent
from ..pricing.bounds import size_of
from ..types import Outcome, PatternResult

BATCH_DISCOUNT = 2  # Both vendors halve every rate, those for the cache too.


class Change(NamedTuple):
    """What to add to an item's cost, in units of money: as expected, at least and at most.

    Attributes:
        live: What to add for its cost in live calls.
        all_hits: The same in a vendor batch, if every line reads the cache.
        no_hits: The same if none does.
    """

    expected: int = 0
    low: int = 0
    high: int = 0
    live: int = 0
    all_hits: int = 0
    no_hits: int = 0


class _Call(NamedTuple):
    info: ProviderInfo
    counts: Counts
    rates: Rates
    paid: int
    system: str


class _Events(list[TraceEvent]):
    """A listener that keeps the events of calls."""

    include_content = True

    def __call__(self, event: TraceEvent) -> None:
        if event.kind in ("llm_call_start", "llm_call_end"):
            self.append(event)


class Repricer:
    """Give `batch` its `step`, and then ask it for the `changes`."""

    def __init__(
        self, step: Callable[[Any, Any], Awaitable[PatternResult[Any]]], infos: list[ProviderInfo]
    ) -> None:
        self._step, self._infos = step, infos
        self._runs: defaultdict[int, list[_Events]] = defaultdict(list)  # By the prompt's id.

    async def step(self, one_or_several: Any, prompt: Any) -> PatternResult[Any]:
        self._runs[id(prompt)].append(events := _Events())
        with Scope(trace=events):
            return await self._step(one_or_several, prompt)

    def changes(self, outcomes: Sequence[Outcome[Any]]) -> list[Change]:
        runs = (self._runs[id(each.prompt)] for each in outcomes)
        items = [list(self._calls(each.pop(0))) if each else [] for each in runs]
        shared = _shared_tokens(items)
        each_call = ([_change(call, shared.get(call.system, 0)) for call in it] for it in items)
        return [Change(*map(sum, zip(*each, strict=True))) for each in each_call]

    def _calls(self, events: _Events) -> Iterator[_Call]:
        """Without those that cannot be priced again, such as a tool's to another model."""
        starts = {each.span_id: each.payload for each in events if each.kind == "llm_call_start"}
        for event in (each for each in events if each.kind == "llm_call_end"):
            about, response = event.payload, event.payload["response"]
            found = [info for info in self._infos if info.describe().items() <= about.items()]
            counts: Counts = response._counts
            if len(found) != 1 or not (counts.is_complete and (info := found[0]).state.pricing):
                continue
            usage = {name: each for name, each in response.usage.items() if each != "batch"}
            # A copy, since a price table takes what it is asked about for the account's own tier.
            rates = copy.copy(info.state.pricing).served(counts.input, info.extra_body or {}, usage)
            paid = Spend.of(about["cost"]) if about["replayed"] else spend_of(counts, rates)
            first = starts[event.span_id]["messages"][:1]
            system = "".join(text_of(each) for each in first if each["role"] == "system")
            yield _Call(info, counts, rates, paid.units, system)


def _shared_tokens(items: Sequence[Sequence[_Call]]) -> dict[str, int]:
    """For each system prompt, the tokens that one item read from the cache and another wrote."""
    read: defaultdict[str, list[int]] = defaultdict(list)
    for calls in items:
        for system, call in {each.system: each for each in reversed(calls)}.items():
            read[system] += [call.counts.cached] if call.counts.cached else []
    # If few items read it, those may have repeated a whole prompt, and read more than all share.
    return {
        system: min(each if 2 * len(each) > len(items) else [*each, size_of(system) // 3])
        for system, each in read.items()
        if each
    }


def _change(call: _Call, shared: int) -> Change:
    counts, rules = call.counts, call.info.cache_rules()
    prefix = counts.cached + counts.cache_write

    def cost(read: int, of: int = prefix) -> int:
        written = max(of - read, 0) if rules and rules.takes_marks else counts.cache_write
        long = min(counts.cache_write_1h, written)
        changed = counts._replace(cached=read, cache_write=written, cache_write_1h=long)
        return spend_of(changed, call.rates).units

    is_shared = rules and max(rules.min_tokens, counts.cached) <= shared <= counts.input
    if call.info.is_batched:
        best = cost(max(prefix, shared if is_shared else 0))
        costs = cost(counts.cached), cost(prefix), cost(0), best * BATCH_DISCOUNT, best, cost(0)
    else:
        live = cost(read := shared if is_shared else counts.cached)
        missed = cost(0, max(prefix, read))
        costs = live, live, live, live, live // BATCH_DISCOUNT, missed // BATCH_DISCOUNT
    return Change(*(each - call.paid for each in costs))
