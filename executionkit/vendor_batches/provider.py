"""`BatchedProvider`, the class that users make."""

import asyncio
import copy
import functools
import time
from collections.abc import Awaitable, Mapping, Sequence
from typing import Any, cast

from .._util.checks import check_number, check_type
from ..backends import rules
from ..backends.base import Closable, metered, one_request
from ..backends.http.provider import HTTPProvider
from ..cost import SharedBudget
from ..engine.attempt import Attempt, AttemptResult, AttemptStage, Plan
from ..engine.budget.overruns import exceeds
from ..engine.caching import find_cacheable
from ..engine.call import checked_complete
from ..engine.provider_info import VendorBatchProvider
from ..engine.retry import RetryConfig
from ..engine.scope import CONTEXT, Context, changed_context
from ..engine.stages import Order, Proceed
from ..engine.waits import job_of, release_permits
from ..errors import ResendError
from ..journal.replay import CallRecord
from ..provider import LLMProvider
from ..types import LLMResponse, Price
from .line import Line, receipts_of
from .sender import Sender
from .suspension import Suspended, suspendable_item

# The engine reads these of a provider, and they are the same in a batch as live.
_INHERITED = (
    *("model", "base_url", "profile", "extra_body", "count_tokens"),
    *("default_max_tokens", "default_temperature"),
)


class BatchedProvider(VendorBatchProvider, Closable):
    """Sends calls through OpenAI's Batch API or Anthropic's Message Batches, at half the price.

    It collects the calls that are waiting, and sends them as one vendor batch once no more arrive.
    A reply may take up to 24 hours, and a pattern of several steps takes a round for each. With a
    journal, a run that is stopped leaves its batches running, and the next run collects them.
    Without one, they are cancelled.

    Work that waits for a vendor batch does not count toward `max_concurrency`, and up to 100,000
    items can wait at once. A round that is too large for the vendor is split. If the account's
    queue is full, calls wait for up to 25 hours. A call that the vendor rejects raises
    `PermanentError`. The `executionkit` logger gives each batch's id at `INFO`.

    Args:
        provider: A `Provider` or an `AnthropicProvider`. Its `rate_limit` does not apply.
        price: The rates that a batch is billed at. `None` is the provider's own `price`, or if
            it has none, the table's batch rates.
        poll_seconds: How often to ask whether a batch has ended.

    Raises:
        TypeError: The provider is of another kind.
        ValueError: Its vendor is known to lack both of these APIs.
    """

    supports_tools = supports_schema = True

    def __init__(
        self, provider: LLMProvider, *, price: Price | None = None, poll_seconds: float = 30
    ) -> None:
        if not isinstance(provider, HTTPProvider):
            raise TypeError(
                "BatchedProvider takes a Provider or an AnthropicProvider, such as "
                f'get_provider("openai:gpt-6-luna"), not a {type(provider).__name__}.'
            )
        if rules.BATCH_API in provider.profile._rules:
            raise ValueError(
                f"The vendor of {provider.model} has a batch API of its own kind, which "
                "BatchedProvider does not speak. Use the provider itself, with no batches."
            )
        check_type("price", price, Price)
        check_number("poll_seconds", poll_seconds, exclusive=True)
        self.provider, self.price = provider, price or provider.price
        self._backend, self._sender = provider, Sender(provider, poll_seconds)
        self._stages = stages_for(self._sender)

    def __getattr__(self, name: str) -> Any:
        if name not in _INHERITED:
            raise AttributeError(f"'BatchedProvider' object has no attribute {name!r}")
        return getattr(self.provider, name)

    @metered
    async def complete(self, messages: Sequence[Mapping[str, Any]], **kwargs: Any) -> LLMResponse:
        """Send one request in the next batch, with no retry. Inside a scope, it is counted.

        A pattern does not call this unless another provider wraps it.
        """
        alone = Context().with_waits(permits=CONTEXT.get().waits.permits)
        alone = alone.with_defaults(retry=RetryConfig(max_retries=0))
        with one_request() as counter, changed_context(**alone._asdict()):
            response = await checked_complete(self, messages, None, None, None, **kwargs)
            counter.outcome = response
            return response

    async def aclose(self) -> None:
        """Drop the provider's idle connections."""
        await self.provider.aclose()

    def __repr__(self) -> str:
        return f"BatchedProvider({self.provider!r})"


def stages_for(sender: Sender) -> Mapping[Order, AttemptStage]:
    return {Order.CACHE_MARKS: _mark_for_cache, Order.ATTEMPT: functools.partial(_send, sender)}


def _mark_for_cache(plan: Plan, proceed: Proceed[AttemptResult]) -> Awaitable[AttemptResult]:
    """The line reserves for a cache write. The sender keeps the mark if other lines share it."""
    if found := find_cacheable(plan):
        rules, prefixes = found
        plan.call.operation.mark((prefixes[-1].last,) if rules.takes_marks else None)
    return proceed()


def _send(sender: Sender, plan: Plan, _: object) -> Awaitable[AttemptResult]:
    return VendorBatchAttempt(plan, sender).run()


def _check_names(budgets: Sequence[SharedBudget]) -> None:
    """A batch knows each of its holds by the budget's name."""
    stores: dict[str, object] = {}
    for each in budgets:
        if stores.setdefault(each.name, store := getattr(each, "_store", None)) != store:
            raise ValueError(
                f"Two budgets in different stores have the name {each.name!r}, and a vendor batch "
                "could not tell them apart. Give them different names."
            )


class VendorBatchAttempt(Attempt):
    """It is not paced, and a first Ctrl-C does not wait for it."""

    _is_waiting = False

    def __init__(self, plan: Plan, sender: Sender) -> None:
        super().__init__(plan)
        self._sender, self._item = sender, suspendable_item(self.context)
        self._entry = cast("CallRecord | None", self._record)

    async def _send_and_settle(self) -> LLMResponse:
        context, item = self.context, self._item
        async with release_permits(context.waits.permits) as permits:
            try:
                await self._reserve()
            except (Exception, asyncio.CancelledError) as error:
                self._settle(None, error)
                raise
            finally:
                self._set_waiting(False)
            line, self._sent_at = self._make_line(), time.monotonic()
            self._sender.add(line, self._info, context, permits)
            if item and item.may_suspend and not self._span.listeners:
                item.lines[context.place.parts], line.is_suspended = line, True
                raise Suspended
            try:
                await line.wait()
            finally:
                self._charge = line.charge
            self._info.state.overruns.note(self._worst, self._max_tokens, line.charge.confirmed)
            if self._entry:
                self._entry.add_cost(line.charge)
            if not isinstance(response := line.outcome, LLMResponse):
                assert response is not None
                raise response
            self._is_cut = bool(self._clamped_by) and response.was_truncated
            return response

    def _make_line(self) -> Line:
        worst = self._worst.at(self._max_tokens)
        names = (each.name for each in self.context.budgets.shared)
        leases, stored = tuple(zip(names, self.leases, strict=True)), None
        if self._entry:
            stored = self._entry.to_line(worst, self._max_tokens) | receipts_of(leases)
        request = self._call.operation.request._replace(max_tokens=self._max_tokens)
        line = Line(request, worst, stored, self._reservation, leases)
        line.rounds = self._item.rounds if self._item else None
        line.job = job_of(self._waits.permits)
        return line

    async def _reserve(self) -> None:
        await self._waits.wait_if_stopping()
        _check_names(self.context.budgets.shared)
        if self._entry:
            await self._entry.check_may_send()
        await self._reserve_on_budgets()
        self._set_waiting(False)
        if (job := job_of(self._waits.permits)) and job.stopped_by:
            raise copy.copy(job.stopped_by)
        if exceeds(self._info.state.overruns.margin(), self._worst.margin):
            raise ResendError("The provider overran while this call waited, so it reserves again.")
        if self._item:
            self._item.rounds.check(self._info.name, self._worst)

    async def _on_budget_wait(self, name: str | None) -> None:
        self._set_waiting(True)
        await super()._on_budget_wait(name)

    def _set_waiting(self, is_waiting: bool) -> None:
        if self._item:
            self._item.rounds.waiting += is_waiting - self._is_waiting
        self._is_waiting = is_waiting
