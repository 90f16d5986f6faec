"""One request to one provider: pace, reserve, send, settle, record and trace."""

from __future__ import annotations

import _thread
import asyncio
import dataclasses
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, TypeAlias

from .._amounts import NOTHING, ONE_CALL, ZERO, Charge, Spend
from ..backends.base import ATTEMPT, Delta, SendObserver
from ..cost import BudgetLease, SharedBudget
from ..errors import (
    GATEWAY_TIMEOUTS,
    BudgetExhaustedError,
    LLMError,
    PermanentError,
    RateLimitError,
    ResendError,
)
from ..pricing.rates import WorstCase
from ..provider import LLMProvider
from ..types import LLMResponse
from . import billing
from .budget.overruns import exceeds
from .budget.reservations import Cap, Reservation, budget_error, budget_title, name_of_limit
from .budget.shared import Claim, SharedReservation
from .deltas import Deltas, TypedOutput
from .messages import spent_on_reasoning
from .pacing import RateSlot
from .provider_info import ProviderInfo, read_providers
from .request import OnText, Operation
from .retry import pause_after
from .scope import Context
from .stages import Order, Stage
from .tracing import NO_SPAN, Span

_ROUND_TRIP_SECONDS = 0.05  # A shared rate limit that takes longer is making the call wait.


class Record(Protocol):
    """Where a call's attempts are stored."""

    def look_ups_done(self) -> Awaitable[None]:
        """Ends once every call that has begun so far has been looked up."""

    async def store_intent(self, model: str, worst: Spend) -> None:
        """Store an attempt's worst case, which stays as unconfirmed if the process dies."""

    def store_outcome(
        self, charge: Charge, result: LLMResponse | None, error: BaseException | None
    ) -> Awaitable[None] | None:
        """Replace the intent with the attempt's cost and outcome. It is stored, awaited or not."""

    def mark(self, result: LLMResponse) -> LLMResponse:
        """The reply, with the key under which its tool calls are to be stored."""


class Series(Protocol):
    """A call's place in a run of many items, whose prompts are likely to begin alike."""

    number: int

    @property
    def items_to_start(self) -> int | None:
        """`None` if that is not known."""


class OutageWait(Protocol):
    """Keeps a call waiting for a provider that is down."""

    @property
    def has_given_up(self) -> bool: ...

    def is_waiting_after(self, failure: Failure, is_last: bool) -> bool:
        """Whether the call is to go on, and use up no retry. `is_last` says that it has none."""


@dataclasses.dataclass(slots=True)
class Call:
    """One call. Its maker gives the arguments, and its stages set the other attributes.

    Attributes:
        on_text: Is given each piece of a streamed reply's text.
        typed_output: Says that the reply is to be JSON.
        is_continued: Whether a later call is likely to begin with this one's prompt.
        caller_retries: Whether the caller may ask again after a failure, as a call of its own.
        providers: Every provider that may take it.
        replayed_input: If its reply was replayed, the input tokens that it once reserved.
        attempt_stages: Are added to the stages of each attempt.
    """

    operation: Operation
    provider: LLMProvider
    context: Context
    on_text: OnText | None = None
    typed_output: TypedOutput | None = None
    is_continued: bool = False
    caller_retries: bool = False
    providers: list[ProviderInfo] = dataclasses.field(init=False)
    record: Record | None = None
    replayed_input: int | None = None
    series: Series | None = None
    outage: OutageWait | None = None
    attempt_stages: Mapping[Order, AttemptStage] | None = None

    def __post_init__(self) -> None:
        self.providers = read_providers(self.provider)

    def deltas(self, span: Span) -> Deltas | None:
        """What shows the reply as it comes, if the call is streamed."""
        is_streamed = self.context.trace.is_streamed
        return Deltas(span, self.on_text, self.typed_output) if is_streamed else None


class Plan:
    """An attempt that is still to be made.

    Attributes:
        worst: Set by the stage at `Order.WORST_CASE`.
        is_learned: Whether a stage has lowered its output limit to a learned one.
    """

    worst: WorstCase
    is_learned = False

    def __init__(self, call: Call, info: ProviderInfo, number: int) -> None:
        self.call, self.info, self.number = call, info, number


class Failure(NamedTuple):
    """An attempt that gave no result. Another attempt may follow.

    Attributes:
        is_unconfirmed: Whether it was charged its worst case.
        is_cut: Whether the provider did answer, and the reply reached a learned limit.
    """

    error: Exception
    text_delivered: bool
    span: Span
    is_unconfirmed: bool = False
    is_cut: bool = False


AttemptResult: TypeAlias = LLMResponse | Failure
CallStage: TypeAlias = Stage[Call, LLMResponse]
AttemptStage: TypeAlias = Stage[Plan, AttemptResult]


class Attempt(SendObserver):
    """Runs once. It is not split into stages, since settling must have no `await`.

    Attributes:
        callers: The attempts whose providers made this call. They cannot end before it does.
    """

    _shared: SharedReservation | None = None
    _charge = NOTHING
    _slot: RateSlot | None = None
    _clamped_by: Cap | SharedBudget | None = None
    _report_tokens: Callable[[int], None] | None = None  # To a shared rate limit.
    _stored: Awaitable[None] | None = None
    _sent_at: float | None = None
    _has_left: bool | None = None  # `None` if the provider does not say, which counts as sent.
    _is_cut = False

    def __init__(self, plan: Plan) -> None:
        call, context, budgets = plan.call, plan.call.context, plan.call.context.budgets
        self._call, self._info, self._worst, self._number = call, plan.info, plan.worst, plan.number
        self._is_learned, self._loop = plan.is_learned, asyncio.get_running_loop()
        self.settings, self.callers = call.operation.request.settings, active_attempts()
        # A caller that is in flight must end, so its own calls go on while the run is stopping.
        self._waits = context.waits._replace(drains=()) if self.callers else context.waits
        blocked: tuple[object, ...] = context.waits.blocked_loops
        for caller in self.callers:
            blocked += (caller._reservation,)
        self._reservation: Reservation = Reservation(
            plan.worst, budgets.accounts, budgets.caps, self._loop, blocked, budgets.priority
        )
        self._record, self._max_tokens = call.record, plan.worst.max_tokens
        self._span = Span(context) if context.trace.listeners else NO_SPAN
        self._deltas = call.deltas(self._span)
        self._began = time.monotonic()

    @property
    def context(self) -> Context:
        return self._call.context

    @property
    def leases(self) -> Sequence[BudgetLease]:
        """What it holds on shared budgets, in their order."""
        return self._shared.leases if self._shared else ()

    def on_prepare(self) -> None:
        self._has_left, self.awaits_request = bool(self._has_left), False

    def on_send(self) -> None:
        self._has_left = True

    async def on_delta(self, delta: Delta) -> None:
        if self._deltas and self.is_active:
            await self._deltas.other(delta)

    @property
    def _text_delivered(self) -> bool:
        return bool(self._deltas and self._deltas.has_text)

    async def run(self) -> AttemptResult:
        """Returns the result, or the provider's error. Any other error is raised."""
        call, span = self._call, self._span
        if span.listeners:
            request, limit = call.operation.request, self._worst.max_tokens
            payload = {**self._describe(), "max_tokens": limit, "temperature": request.temperature}
            await span.emit("llm_call_start", payload, {"messages": tuple(request.messages)})
        try:
            response = await self._send_and_settle()
            if self._stored:
                await self._stored
            if self._shared:
                await self._shared.alerted()
        except BaseException as error:
            if span.listeners:
                await span.emit_error("llm_call_error", await self._trace_cost(), error)
            if self._sent_at is None or not isinstance(error, Exception):
                raise
            return Failure(error, self._text_delivered, span, any(self._charge.unconfirmed))
        finally:
            self._waits.end(self)
        if self._deltas:
            await self._deltas.finish(response)
        if span.listeners:
            payload = {**await self._trace_cost(), "finish_reason": response.finish_reason}
            await span.emit("llm_call_end", payload, {"response": response})
        if self._is_cut and self._clamped_by:
            raise self._cut_by_budget(self._clamped_by, response)
        if self._is_cut:
            return Failure(
                ResendError("The reply reached a learned limit."), False, span, is_cut=True
            )
        return self._record.mark(response) if self._record else response

    async def _send_and_settle(self) -> LLMResponse:
        """Settles on every path, with no await, so that nothing can interrupt the settlement."""
        caller = ATTEMPT.get()
        try:
            await self._reserve()
            self._sent_at, self.is_active, self.awaits_request = time.monotonic(), True, True
            ATTEMPT.set(self)
            on_text = self._deltas.text if self._deltas else None
            response = await self._call.operation.send(self._info, self._max_tokens, self, on_text)
            if not isinstance(response, LLMResponse):
                name, found = type(self._info.provider).__name__, type(response).__name__
                raise TypeError(f"{name}.complete() must return an LLMResponse, not {found}.")
        except GeneratorExit:
            # Its loop was abandoned, and the garbage collector may have run while this thread held
            # one of our locks. A journal already has the worst case.
            self._record = None
            if not sys.is_finalizing():
                _thread.start_new_thread(self._settle, (None, None))
            raise
        except BaseException as error:
            ATTEMPT.set(caller)
            self._settle(None, error)
            raise
        ATTEMPT.set(caller)
        self._settle(response, None)
        if not self.has_other_requests:
            self._call.operation.note_counts(self._info, response)
        return response

    async def _reserve(self) -> None:
        """Take a rate slot, and hold the worst case on every budget."""
        state = self._info.state
        await self._take_slot()
        await self._reserve_on_budgets(self._pace)
        # While this call waited, another's reply may have shown a tier that has no price.
        billing.refuse_unpriced(
            self._call.operation.request, self._info, self.context.budgets.limits()
        )
        if (margin := state.overruns.margin()) is not ZERO and exceeds(margin, self._worst.margin):
            raise ResendError("The provider overran while this call waited, so it reserves again.")
        self._waits.begin(self)
        if self._record:
            await self._record.store_intent(self._info.name, self._worst.at(self._max_tokens))

    async def _take_slot(self, before_wait: Callable[[], None] | None = None) -> None:
        state, tokens = self._info.state, self._worst.fixed.input + self._max_tokens
        self._slot = state.limiter.try_acquire(tokens, self._loop.time())
        if self._slot is None:
            if before_wait:
                before_wait()
            # The slots may be those of calls that cannot end before this one does.
            urgent = any(caller._info.state is state for caller in self.callers)
            urgent |= bool(self._waits.blocked_loops)
            self._slot = await state.limiter.acquire(tokens, urgent=urgent)

    async def _pace(self, before_wait: Callable[[], None] | None = None) -> None:
        # Pace again, or the calls that waited for a budget would all leave together.
        if self._slot is None:
            await self._take_slot(before_wait)
        if (limit := self._info.state.shared_limit) and not self._report_tokens:
            timer = before_wait and self._loop.call_later(_ROUND_TRIP_SECONDS, before_wait)
            try:
                tokens = self._worst.fixed.input + self._max_tokens
                self._report_tokens = await limit.acquire(tokens)
            finally:
                if timer:
                    timer.cancel()

    async def _reserve_on_budgets(self, pace: Callable[..., Awaitable[None]] | None = None) -> None:
        local, budgets = self._reservation, self._call.context.budgets
        if budgets.shared:
            claim = Claim(self._worst, self._info.name, budgets.tags)
            self._shared = SharedReservation(claim, local, budgets.shared, self._on_budget_wait)
            await self._shared.acquire(self._info.state, pace)
            self._max_tokens, self._clamped_by = self._shared.output_limit()
            return
        if full := local.try_acquire():
            await self._on_budget_wait(full.name)
            await local.acquire()
        self._max_tokens, self._clamped_by = local.max_tokens, local.clamped_by
        if pace:
            await pace()

    async def _on_budget_wait(self, name: str | None) -> None:
        # Without releasing the slot, one full budget would hold up every call to this provider.
        if self._slot:
            self._info.state.limiter.release(self._slot, None)
            self._slot = None
        if self._report_tokens:
            self._report_tokens(0)
            self._report_tokens = None
        await self._span.emit("budget_wait", {"budget": name, "max_tokens": self._worst.max_tokens})

    def _settle(self, response: LLMResponse | None, error: BaseException | None) -> None:
        self.is_active = self.awaits_request = False
        self._charge = charge = self._price(response, error)
        self._info.state.overruns.note(self._worst, self._max_tokens, charge.confirmed)
        self._reservation.settle(charge)
        for lease in self.leases:
            lease.settle(charge.to_usage())
        if response is not None and (self._clamped_by or self._is_learned):
            # Some servers do not mark a reply that they cut.
            is_full = self._is_learned and response.output_tokens == self._max_tokens
            self._is_cut = response.was_truncated or is_full
        if self._record:
            # A reply that our own limit cut is not kept, so that it is asked for again.
            kept = None if self._is_cut else response
            self._stored = self._record.store_outcome(charge, kept, error)
        if self._slot is None:
            return
        state, spend = self._info.state, charge.total()
        tokens = spend.input + spend.output
        pause = pause_after(error, self._call.context.defaults.retry) if error else None
        state.limiter.release(
            self._slot, tokens if spend.calls else None, pause, response is not None
        )
        if state.shared_limit and self._report_tokens:
            self._report_tokens(tokens)
            if pause:
                state.shared_limit.pause(pause)

    def _price(self, response: LLMResponse | None, error: BaseException | None) -> Charge:
        if self._sent_at is None:
            return NOTHING
        if self.has_other_requests and (first := self.outcome) is not None:
            # What the provider returned may be the cost of those others, which is counted already.
            response, error = (first, None) if isinstance(first, LLMResponse) else (None, first)
        if isinstance(error, LLMError) and isinstance(error.partial, LLMResponse):
            response = error.partial
        if response is not None:
            if charge := self._call.operation.charge(self._info, response):
                return charge
        elif not self._text_delivered:
            if self._has_left is False:
                # A connection that failed counts as a call, so that a cap also bounds retries.
                return Charge(ONE_CALL) if isinstance(error, LLMError) else NOTHING
            if _was_rejected(error):
                return Charge(ONE_CALL)
        return Charge(ONE_CALL, self._worst.at(self._max_tokens).minus(ONE_CALL))

    def _cut_by_budget(
        self, limit: Cap | SharedBudget, response: LLMResponse
    ) -> BudgetExhaustedError:
        error = budget_error(
            limit,
            f"{budget_title(limit.name)} had room for only {self._max_tokens:,} output tokens, and "
            f"the reply was cut there.{spent_on_reasoning(response)} "
            f"Raise {name_of_limit(limit)}.",
        )
        error.partial = error.metadata["response"] = response
        return error

    def _describe(self) -> dict[str, Any]:
        about = {**self._info.describe(), **self._call.operation.about}
        return {**about, "attempt": self._number, "replayed": False}

    async def _trace_cost(self) -> dict[str, Any]:
        """Report any overrun, and return the payload of the attempt's last event."""
        held, spent = self._worst.at(self._max_tokens), self._charge.confirmed
        if exceeds(spent, held):
            payload = {"reserved": held.to_usage(), "cost": spent.to_usage()}
            await self._span.emit("budget_overrun", payload)
        now = time.monotonic()
        times = {"duration": now - self._began, "waited": (self._sent_at or now) - self._began}
        return {**self._describe(), "cost": self._charge.to_usage(), **times}


def active_attempts() -> tuple[Attempt, ...]:
    """The attempts in flight whose providers are running this code, innermost first."""
    attempt = ATTEMPT.get()
    return (attempt, *attempt.callers) if attempt.is_active and isinstance(attempt, Attempt) else ()


def _was_rejected(error: BaseException | None) -> bool:
    """Whether the vendor refused the request, and so billed nothing."""
    if not isinstance(error, LLMError) or error.status in GATEWAY_TIMEOUTS:
        return False
    return isinstance(error, RateLimitError | PermanentError) or (error.status or 0) >= 300
