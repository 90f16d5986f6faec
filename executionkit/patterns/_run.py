"""`PatternRun`: the scope, options, events and errors that every pattern has."""

from __future__ import annotations

import asyncio
import contextlib
import copy
import dataclasses
import inspect
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypedDict, TypeVar

from .._amounts import NOTHING, Account, Charge
from .._request import ModelSettings, merge_settings
from .._resume import prepare_providers
from .._util.checks import check_int, check_number, check_type
from ..cost import BudgetLike
from ..engine.attempt import Call
from ..engine.call import checked_complete
from ..engine.deltas import private_calls
from ..engine.messages import spent_on_reasoning, to_messages
from ..engine.provider_info import read_providers
from ..engine.request import Completion
from ..engine.retry import RetryConfig
from ..engine.scope import CONTEXT, Scope, changed_defaults, remaining_in
from ..engine.streaming import CallStream, checked_stream
from ..engine.tasks import attach_cost, keep_partial, library_error_in
from ..engine.tracing import NO_SPAN, Span
from ..errors import PatternError
from ..observability import EventKind, Listeners, logger
from ..provider import LLMProvider, check_provider
from ..types import LLMResponse, PatternResult, Prompt, TerminationReason, TokenUsage
from ._binding import Step, bind_step

F = TypeVar("F", bound=Callable[..., Any])
T = TypeVar("T")
Messages = Sequence[Mapping[str, Any]]


class PatternRun:
    """One run of a pattern. Put the pattern's body inside `async with`.

    It counts everything spent inside, sends `pattern_start` and `pattern_end`, and puts the cost
    and the work so far on any error that leaves it. A pattern passes its `**options` straight on.

    Args:
        name: Names the pattern in events, and its budget in errors.
        *providers: Those that the pattern may call. They are checked before anything is spent.
        system: A system message, which `messages` puts first.
        max_tokens: The output limit of each call. `None` is the provider's default.
        temperature: For each call. `None` is the provider's default.
        settings: For the pattern's own calls and steps, but not its judge or its tools.
        max_cost: A ceiling on everything spent inside.
        retry: `None` means the enclosing Kit's or pattern's, else `DEFAULT_RETRY`.
        trace: Called with each `TraceEvent`, including those of nested patterns.

    Attributes:
        partial: Set it to a function that returns the work so far. If an error leaves the
            pattern, that becomes the error's `partial`.
    """

    partial: Callable[[], object] | None = None
    _events: tuple[EventKind, ...] = ("pattern_start", "pattern_end", "pattern_error")
    _result: PatternResult[Any] | None = None
    _earlier = NOTHING  # What it spent before a pause. That counts toward its cap, not its cost.

    def __init__(
        self,
        name: str,
        /,
        *providers: LLMProvider,
        system: str | None = None,
        max_tokens: int | None = None,
        temperature: float | None = None,
        settings: ModelSettings | None = None,
        max_cost: BudgetLike | None = None,
        retry: RetryConfig | None = None,
        trace: Listeners | None = None,
        **unknown: Any,
    ) -> None:
        for key in unknown:
            advice = "Check its spelling."
            if key in ModelSettings.__annotations__:
                advice = f"Pass settings=ModelSettings({key}=...)."
            elif key in ("resume", "decisions"):
                advice = "Run it again under a journal, with a gate that now has the decision."
            elif key == "tags":
                advice = "Run it inside `with scope(tags=...)`, or on `kit.child(tags=...)`."
            elif key == "journal":
                advice = (
                    "Run it inside `with scope(journal=...)`, or on a Kit that has the journal."
                )
            raise TypeError(f"{name}() does not take {key}=. {advice}")
        for provider in providers:
            check_provider(provider)
        check_type("system", system, str)
        check_int("max_tokens", max_tokens, optional=True)
        check_number("temperature", temperature, optional=True)
        check_type("settings", settings, ModelSettings)
        self._name, self._providers, self._system = name, providers, system
        self._max_tokens, self._temperature, self._settings = max_tokens, temperature, settings
        self._scope = Scope(max_cost, name=name, trace=trace, retry=retry)

    @property
    def cost(self) -> TokenUsage:
        """Everything spent inside so far."""
        usage = self._scope.usage
        if self._earlier is NOTHING:
            return usage
        return self._scope._account.settled.minus(self._earlier).to_usage(usage.replayed)

    @property
    def settings(self) -> ModelSettings:
        """The settings that its calls get, merged with those of the scopes around it."""
        return self._defaults()[0] or ModelSettings()

    def messages(self, prompt: Prompt) -> list[dict[str, Any]]:
        """Check a prompt, and return it as a list of messages with `system` first."""
        return to_messages(prompt, self._system)

    def reply(
        self, provider: LLMProvider, messages: Messages, **kwargs: Any
    ) -> Awaitable[LLMResponse]:
        """`checked_complete`, with the pattern's options unless `kwargs` gives others."""
        return checked_complete(provider, messages, None, None, None, **self._with_options(kwargs))

    async def text(self, provider: LLMProvider, messages: Messages, **kwargs: Any) -> str:
        """The text of `reply`. Raises `PatternError` if the reply was cut at its limit."""
        return whole_text(await self.reply(provider, messages, **kwargs))

    def stream(self, provider: LLMProvider, messages: Messages, **kwargs: Any) -> CallStream:
        """`checked_stream`, with the pattern's options unless `kwargs` gives others."""
        return checked_stream(provider, messages, None, None, None, **self._with_options(kwargs))

    def step(
        self, step: Step[T], name: str = "step", /, **kwargs: Any
    ) -> Callable[[LLMProvider, Any], Awaitable[PatternResult[T]]]:
        """Check another pattern, and return a `(provider, prompt)` function that runs it.

        Its calls get this pattern's `settings` and `max_tokens`. It is given `system`,
        `temperature` and `kwargs` if it takes them. `name` names it in errors.
        """
        options = {"system": self._system, "temperature": self._temperature}
        options |= {"max_tokens": self._max_tokens, **kwargs}
        return bind_step(name, step, options, self._defaults)

    @contextlib.contextmanager
    def judging(self) -> Iterator[PatternRun]:
        """For calls that judge or summarize the pattern's work, use the run that this gives.

        It has no `system` or `temperature`, and only the settings of scopes and Kits, without
        `stop` and `tool_choice`. A stream does not show the text of its calls.
        """
        with judge_context(), private_calls():
            judge, context = copy.copy(self), CONTEXT.get()
            judge._settings, judge._depth = context.defaults.settings, len(context.budgets.scopes)
            judge._system = judge._temperature = None
            yield judge

    def result(
        self,
        value: T,
        /,
        score: float | None = None,
        reason: TerminationReason = TerminationReason.NATURAL,
        **metadata: Any,
    ) -> PatternResult[T]:
        """The pattern's result, with the cost so far and `reason` as its `termination_reason`."""
        metadata = {"termination_reason": reason, **metadata}
        self._result = result = PatternResult(value, score, self.cost, metadata)
        return result

    async def __aenter__(self) -> Self:
        self._outer = outer = CONTEXT.get()
        defaults, is_traced = outer.defaults, outer.trace.listeners or self._scope._listeners
        # This run takes over what a step inherits, so that its tools and callbacks do not get it.
        self._settings = merge_settings(defaults.settings, self._settings)
        self._max_tokens = self._max_tokens or defaults.max_tokens
        context = self._scope._add_to(outer)
        if defaults.settings is not defaults.scope_settings or defaults.max_tokens:
            context = context.with_defaults(settings=defaults.scope_settings, max_tokens=None)
        self._depth, self._began = len(context.budgets.scopes), time.monotonic()
        self._span = Span(context) if is_traced else NO_SPAN
        if is_traced:
            context = context.with_trace(span_id=self._span.id)
        CONTEXT.set(context)
        try:
            if len(self._providers) > 1:  # A missing price must show before any of them is paid.
                await self._check_prices()
            if is_traced:
                await self._span.emit(self._events[0], self._start_payload())
        except BaseException:
            CONTEXT.set(outer)
            raise
        return self

    async def __aexit__(self, kind: object, error: BaseException | None, _: object) -> None:
        if isinstance(error, GeneratorExit):
            return  # The garbage collector is closing the coroutine, in another context.
        CONTEXT.set(self._outer)  # First, since the calls that listeners make are not this run's.
        raised = error and (library_error_in(error) or error)
        if raised:
            self._attach_work(raised)
        if self._span.listeners:
            await self._trace_end(raised)
        if raised and raised is not error:
            raise raised

    def _call(
        self, provider: LLMProvider, messages: Messages, keywords: dict[str, Any], **about: Any
    ) -> Call:
        """The call that `reply` would make, with more arguments."""
        context, keywords = CONTEXT.get(), self._with_options(keywords)
        operation = Completion(context, messages, keywords.pop("settings"), keywords)
        return Call(operation, provider, context, **about)

    def _count_earlier(self, spent: Charge) -> Account:
        """Call this before it is entered. Returns the account that adds up the whole run."""
        if spent != NOTHING:
            self._scope._account.settled = self._earlier = spent
        return self._scope._account

    def _defaults(self) -> tuple[ModelSettings | None, int | None]:
        """The settings and the output limit of this run's calls, at this point in its body."""
        scopes, settings = CONTEXT.get().budgets.scopes, self._settings
        if self._scope not in scopes:
            raise RuntimeError("A PatternRun makes calls only inside its own `async with` block.")
        for inner in reversed(scopes[: -self._depth]):
            settings = merge_settings(settings, inner._settings)
        return settings, self._max_tokens

    def _with_options(self, kwargs: dict[str, Any]) -> dict[str, Any]:
        settings, max_tokens = self._defaults()
        if (given := kwargs.pop("settings", None)) is not None:
            check_type("settings", given, ModelSettings)
            settings = merge_settings(settings, given)
        own = {"max_tokens": max_tokens, "temperature": self._temperature, "settings": settings}
        return own | kwargs

    async def _check_prices(self) -> None:
        for provider in self._providers:
            await prepare_providers(read_providers(provider))

    def _start_payload(self) -> dict[str, Any]:
        return {"pattern": self._name, "budget": remaining_in(CONTEXT.get().budgets.scopes)}

    def _end_payload(self) -> dict[str, Any]:
        return {"pattern": self._name, **self._totals()}

    def _totals(self) -> dict[str, Any]:
        return {"cost": self.cost, "duration": time.monotonic() - self._began}

    async def _trace_end(self, error: BaseException | None) -> None:
        try:
            if error:
                await self._span.emit_error(self._events[2], self._end_payload(), error)
            else:
                await self._span.emit(self._events[1], self._end_payload())
        except asyncio.CancelledError as cancelled:  # In a slow listener, with the work all done.
            done = getattr(error, "partial", None) if error else self._result
            self.partial = self.partial or (lambda: done)
            self._attach_work(cancelled)
            raise

    def _attach_work(self, error: BaseException) -> None:
        if attach_cost(error, self.cost) and self.partial:
            try:
                if (work := self.partial()) is not None:
                    keep_partial(error, work)
            except Exception:  # It must not take the place of the error.
                logger.exception("run.partial must be a function that returns the work so far.")


def judge_context() -> contextlib.AbstractContextManager[None]:
    """Calls inside get only the settings of scopes and Kits, without `stop` and `tool_choice`."""
    if settings := CONTEXT.get().defaults.scope_settings:
        extra = (settings.extra_body or {}).items()
        kept = {name: value for name, value in extra if name not in ("stop", "tool_choice")}
        settings = dataclasses.replace(settings, stop=None, tool_choice=None, extra_body=kept)
    return changed_defaults(settings=settings, scope_settings=settings)


def whole_text(response: LLMResponse) -> str:
    if response.was_truncated:
        raise PatternError(
            f"The reply was cut at its limit, at token {response.output_tokens:,}, so it is no "
            f"answer.{spent_on_reasoning(response)} Raise max_tokens. "
            'The cut reply is in .metadata["response"].',
            metadata={"response": response},
            partial=response.content,
        )
    return response.content


class CommonOptions(TypedDict, total=False):
    """The options that every pattern takes, and passes on to its `PatternRun`."""

    system: str | None
    max_tokens: int | None
    settings: ModelSettings | None
    max_cost: BudgetLike | None
    retry: RetryConfig | None
    trace: Listeners | None


PARAMETERS = [inspect.signature(PatternRun).parameters[n] for n in CommonOptions.__annotations__]


def lists_options(pattern: F) -> F:
    """Name each option in the signature, so that `help` and `pipe` see what the pattern takes."""
    signature = inspect.signature(pattern)
    *own, _ = signature.parameters.values()
    vars(pattern)["__signature__"] = signature.replace(parameters=[*own, *PARAMETERS])
    return pattern
