"""What a batch will cost, from a pilot."""

import asyncio
import dataclasses
import functools
import sys
from collections.abc import Awaitable, Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from decimal import Decimal
from typing import Any, NoReturn, Unpack, cast

from .._amounts import ZERO, Charge, Spend, format_usd, to_usd
from .._resume import prepare_providers
from .._util.checks import check_callable, check_int, check_many
from .._util.frozen import Frozen
from ..backends.http.provider import HTTPProvider
from ..engine.attempt import Call
from ..engine.provider_info import ProviderInfo, read_providers
from ..engine.scope import CONTEXT, Scope, changed_context, changed_trace
from ..engine.stages import Order
from ..engine.tasks import keep_partial
from ..patterns._binding import Step
from ..patterns._run import CommonOptions, F, PatternRun, lists_options
from ..patterns._steps import only_step
from ..patterns.batch import batch
from ..patterns.batch._runner import Prompts, Providers, check_step_takes, each_provider
from ..patterns.complete import complete
from ..provider import LLMProvider
from ..types import Budget, PatternResult, TokenUsage
from ._pilot import (
    Outcomes,
    choose,
    read_all,
    read_table,
    refuse_table_arguments,
    run_pilot,
)
from ._repricing import BATCH_DISCOUNT, Change, Repricer

_COMPLETE: Step[Any] = complete


@dataclass(frozen=True)
class Quote(Frozen):
    """What a whole job is expected to cost, its pilot included. `str()` says it in words.

    With no pilot, `usd`, `high` and `usage` are the most that each item's first request can cost,
    and `low` is 0. Where a price is unknown, the three amounts are `None`.

    Attributes:
        items: How many items the job has.
        usd: The expected cost. As in a budget, unconfirmed spend counts.
        low: The low end of the 95% interval. Unconfirmed spend does not count here.
        high: The high end. It is `None` after a pilot of one or two items, which shows no spread.
        usage: The expected calls and tokens.
        pilot: How many of the items were run.
        failed: How many of those failed. What they cost is counted.
        live_usd: The expected cost in live calls. It is `None` unless there was a pilot, and the
            provider could use vendor batches.
        batch_low: The expected cost in vendor batches, if every line reads the prompt cache.
        batch_high: The same if none does. Vendors promise no share of either.
        is_full_price: Whether the job has `agreement`, and so may well cost less than this.
    """

    items: int
    usd: Decimal | None
    low: Decimal | None
    high: Decimal | None
    usage: TokenUsage
    _: KW_ONLY
    pilot: int = 0
    failed: int = 0
    live_usd: Decimal | None = None
    batch_low: Decimal | None = None
    batch_high: Decimal | None = None
    is_full_price: bool = False

    def __str__(self) -> str:
        sentences = [self._describe_cost()]
        if self.usd is None:
            sentences.append("No price is known. For dollars, give the provider a price.")
        if self.is_full_price:
            sentences.append(
                "That is the full price, and the most that the job can cost. How much the "
                "classifier saves shows only as it runs."
            )
        if self.failed:
            sentences.append(f"Of {self.pilot or self.items:,} items, {self.failed:,} failed.")
        if self.usage.unconfirmed:
            sentences.append("Calls that reported no usage are counted at their worst case.")
        return " ".join(sentences) + self._compare_ways()

    def _compare_ways(self) -> str:
        if not (self.live_usd and self.batch_low and self.batch_high):
            return ""
        live, low, high = map(float, (self.live_usd, self.batch_low, self.batch_high))
        amounts = " to ".join(dict.fromkeys(map(format_usd, (low, high))))
        text = f"\nLive: about {format_usd(live)}. In vendor batches: about {amounts}."
        if high < live:
            return f"{text} Vendor batches cost less."
        if live <= low or (hits := (high - live) / (high - low)) > 0.99:
            return f"{text} Live calls cost less."
        share = f"{hits:.0%} of a batch reads the prompt cache"
        return f"{text} Live calls cost less, unless over {share}."

    def _describe_cost(self) -> str:
        job, usage = f"{self.items:,} item{'s' * (self.items != 1)}", Charge.of(self.usage).total()
        tokens = f"{usage.input:,} tokens in and {usage.output:,} out"
        cost = tokens if self.usd is None else format_usd(float(self.usd))
        if self.pilot == self.items:
            return f"{job}: exactly {cost}, since the pilot ran every item."
        if not self.pilot:
            return (
                f"{job}: at most {cost} for the first request of each. With no pilot, that is all "
                "that is known: further samples, repairs, tool rounds and retries are not counted."
            )
        interval = ""
        if self.low is not None and self.high is not None:
            low, high = format_usd(float(self.low)), format_usd(float(self.high))
            interval = f" (95% interval {low} to {high})"
        return f"{job}: about {cost}{interval}, from a pilot of {self.pilot:,}."


def _takes_template_third(pattern: F) -> F:
    """`batch` has its step third and `map_rows` its template, and `quote` is called like either."""

    @functools.wraps(pattern)
    async def either(*given: Any, **keywords: Any) -> Any:
        if len(given) > 2 and isinstance(given[2], str):
            return await pattern(*given[:2], *given[3:], template=given[2], **keywords)
        return await pattern(*given, **keywords)

    return cast("F", either)


@_takes_template_third
@lists_options
async def quote(
    provider: Providers,
    prompts: Prompts | Any,
    step: Step[Any] | str | None = None,
    *,
    template: str | None = None,
    labels: Iterable[object] | Mapping[Any, str] | None = None,
    schema: object = None,
    votes: int = 1,
    known: Hashable | None = None,
    sample: int | None = None,
    explode: str | None = None,
    agreement: float | None = None,
    pilot: int = 50,
    seed: int = 0,
    item_id: Callable[[Any], object] | None = None,
    progress: bool = False,
    temperature: float | None = None,
    **options: Unpack[CommonOptions],
) -> PatternResult[Quote]:
    """Run a pilot of a job, and say what the whole job will cost.

    Give it the arguments that `map_rows` or `batch` will get. Under the job's journal, the pilot's
    calls then replay in the job, and are paid for once.

    Cost is fitted to the prompts' lengths, with a t interval that is widened for skew. Replayed and
    failed items count too, and the other items are projected at today's price. A shared system
    prompt is expected to stay cached. Batch rates are taken to be half the live rates.

    Args:
        provider: Given to the step. For `cascade`, it is the list of providers.
        prompts: A table, or a sync or async iterable. A generator is used up.
        step: Any `async (provider, prompt) -> PatternResult`. `None` is one call.
        template: For a table. It may also come straight after the table, as in `map_rows`.
        labels: For a table, as in `map_rows`.
        schema: For a table, as in `map_rows`.
        votes: For a table, as in `map_rows`.
        known: For a table, as in `map_rows`.
        sample: For a table, as in `map_rows`.
        explode: For a table, as in `map_rows`.
        agreement: As in `map_rows`. The quote is still for every row, which is the most.
        pilot: How many items to run: the first, and others at random. With 0, nothing is sent, and
            the quote adds up the worst case of each item's first request, so set `max_tokens`.
        seed: Decides which items are run.
        item_id: As in `batch`. The job needs the same function to replay the pilot.
        progress: Show the pilot's progress bar.
        temperature: Given to the step if it takes it.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        A `Quote`. The result's `cost` is the pilot's. Its metadata holds `outcomes`, which are the
            pilot's, and `termination_reason`.

    Raises:
        ExecutionKitError: As from `batch`, with the pilot's finished outcomes in `partial`.
        ValueError: With no pilot, a request has work that nothing bounds, such as a hosted search.
    """
    check_callable("step", step)
    assert not isinstance(step, str)
    about_rows: dict[str, Any] = {"labels": labels, "schema": schema, "votes": votes}
    about_rows |= {"known": known, "explode": explode}
    if template is None:
        refuse_table_arguments(prompts, **about_rows, sample=sample)
    else:
        choice = {"sample": sample, "seed": seed, "agreement": agreement}
        choice["may_merge"], about_rows["system"] = not temperature, options.get("system")
        job, prompts = read_table(prompts, template, step, choice, **about_rows)
        step = job.step_for(provider)
    step = _COMPLETE if step is None else step
    check_many("prompts", prompts)
    check_int("pilot", pilot, 0)
    check_int("seed", seed, 0)
    check_callable("item_id", item_id)
    providers = each_provider(provider)
    run = PatternRun("quote", *providers, temperature=temperature, **options)
    run_item: Step[Any] = only_step(run, step)
    check_step_takes(step, provider)
    items = await read_all(prompts)
    async with run:
        if not (pilot and items):
            first_call = functools.partial(run_item, provider)
            bound, failed = await bound_first_requests(first_call, providers, items)
            usage = bound.to_usage()
            least = None if usage.usd is None else Decimal(0)
            value = Quote(len(items), usage.usd, least, usage.usd, usage, failed=failed)
            return run.result(
                dataclasses.replace(value, is_full_price=bool(agreement)), outcomes=()
            )
        # The first item pays for any cache write in the job too, so it is no sample of the others.
        indexes = choose(len(items), pilot, seed)
        infos = [info for each in providers for info in read_providers(each)]
        repricer, chosen = Repricer(run_item, infos), [items[n] for n in indexes]
        pending = batch(provider, chosen, repricer.step, item_id=item_id, progress=progress)
        outcomes = await run_pilot(pending, indexes)
        _raise_if_nothing_ran(outcomes)
        for info in infos:  # One whose calls were all replayed has not loaded its price.
            await info.state.update(info)
        value = _extrapolate(outcomes, repricer.changes(outcomes), items, infos)
        return run.result(
            dataclasses.replace(value, is_full_price=bool(agreement)), outcomes=outcomes
        )


def _raise_if_nothing_ran(outcomes: Outcomes) -> None:
    """Items that all failed before any reply would give a quote of nothing."""
    error = outcomes[0].error
    if error and not any(each.ok or each.cost.total_tokens for each in outcomes):
        error.add_note("Every item of the pilot failed, so there is no quote.")
        keep_partial(error, outcomes[1:])
        raise error


def _extrapolate(
    outcomes: Outcomes,
    changes: Sequence[Change],
    items: Sequence[Any],
    infos: Sequence[ProviderInfo],
) -> Quote:
    from ._statistics import Projection, project

    charges = [Charge.of(each.cost) for each in outcomes]
    in_pilot, sample = {each.index for each in outcomes}, outcomes[1:] or outcomes
    sizes = [len(str(each.prompt)) for each in sample]
    other_sizes = [len(str(item)) for index, item in enumerate(items) if index not in in_pilot]

    def others(amounts: Sequence[int]) -> Projection:
        if not other_sizes:
            return Projection(0, 0, 0)
        return project(amounts[-len(sample) :], sizes, other_sizes)

    def whole_job(spends: Sequence[Spend]) -> Spend:
        columns = zip(*spends, strict=True)
        return Spend._make(sum(each) + _rounded(others(each).expected) for each in columns)

    confirmed, unconfirmed = zip(*charges, strict=True)
    whole = Charge(whole_job(confirmed), whole_job(unconfirmed))
    usd = low = high = None
    paid = functools.reduce(Charge.plus, charges)
    if not paid.total().unpriced:
        pairs = list(zip(charges, changes, strict=True))
        least = others([each.confirmed.units + by.low for each, by in pairs]).low
        expected = others([each.total().units + by.expected for each, by in pairs]).expected
        most = others([each.total().units + by.high for each, by in pairs]).high
        usd = to_usd(units := paid.total().units + _rounded(expected))
        known = whole.confirmed._replace(units=units - whole.unconfirmed.units)
        whole = whole._replace(confirmed=known)
        low = min(usd, to_usd(paid.confirmed.units + _rounded(least)))
        high = None if most is None else max(usd, to_usd(paid.total().units + _rounded(most)))
    failed = sum(not each.ok for each in outcomes)
    value = Quote(len(items), usd, low, high, whole.to_usage(), pilot=len(outcomes), failed=failed)
    if not (usd and all(map(_has_batches, infos))):
        return value

    def whole_cost(way: Iterable[int], more: int = 0) -> Decimal:
        costs = [each.total().units + by for each, by in zip(charges, way, strict=True)]
        return to_usd(sum(costs) + _rounded(others(costs).expected) + more)

    write = max(each.no_hits - each.all_hits for each in changes)  # One call writes the cache.
    if any(info.is_batched for info in infos):
        usd = whole_cost((each.live for each in changes), write * BATCH_DISCOUNT)
    return dataclasses.replace(
        value,
        live_usd=usd,
        batch_low=whole_cost((each.all_hits for each in changes), write),
        batch_high=whole_cost(each.no_hits for each in changes),
    )


def _has_batches(info: ProviderInfo) -> bool:
    """A server that is not known may stand in front of one of these vendors."""
    is_vendor = info.profile._vendor in (None, "openai", "anthropic", "azure")
    return info.is_batched or (is_vendor and isinstance(info.provider, HTTPProvider))


def _rounded(amount: float) -> int:
    """A whole amount, less the last digits of a float, which are only rounding errors."""
    return round(Decimal(f"{amount:.12g}"))


class _NotSent(BaseException):
    """Ends a step at its first request. A step that handles its errors must not go on."""


async def bound_first_requests(
    step: Callable[[Any], Awaitable[object]], providers: Sequence[LLMProvider], items: Sequence[Any]
) -> tuple[Spend, int]:
    """The sum of the bounds, and how many items failed before they made a request."""
    infos = [info for each in providers for info in read_providers(each)]
    await prepare_providers(infos)
    # Only under a budget does the engine refuse a request that nothing bounds.
    is_priced = all(info.state.pricing for info in infos)
    unreachable = Budget(total_tokens=sys.maxsize, usd=sys.maxsize if is_priced else None)
    total, failures = ZERO, 0
    first_error: Exception | None = None
    stages = {at: each for at, each in CONTEXT.get().stages.items() if at != Order.JOURNAL}
    with Scope(unreachable), changed_context(stages=stages), changed_trace(listeners=()):
        for item in items:
            await asyncio.sleep(0)  # Nothing else here lets other tasks run.
            try:
                call = await _first_call(functools.partial(step, item))
            except Exception as error:
                failures, first_error = failures + 1, first_error or error
            else:
                total = total.plus(await _bound(call)) if call else total
    if first_error and failures == len(items):
        raise first_error
    return total, failures


async def _first_call(step: Callable[[], Awaitable[object]]) -> Call | None:
    calls: list[Call] = []

    def take(call: Call, _: object) -> NoReturn:
        calls.append(call)
        raise _NotSent

    try:
        with changed_context(stages={**CONTEXT.get().stages, Order.DRY_RUN: take}):
            await step()
    except (_NotSent, BaseExceptionGroup):  # A step's own `TaskGroup` wraps it in a group.
        if not calls:
            raise
    return calls[0] if calls else None


async def _bound(call: Call) -> Spend:
    """The worst case at whichever provider might take the request."""
    await prepare_providers(call.providers)
    cases = [await call.operation.worst_case(info) for info in call.providers]
    return Spend._make(map(max, zip(*(each.at(each.max_tokens) for each in cases), strict=True)))
