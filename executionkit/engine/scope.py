"""Scopes, and the context through which a call inherits from all the scopes around it."""

from __future__ import annotations

import abc
import asyncio
import contextlib
import functools
import inspect
import operator
import sys
import threading
from collections.abc import Awaitable, Iterable, Mapping
from contextvars import ContextVar, Token
from types import CodeType
from typing import Any, NamedTuple, Never, Protocol, Self, cast

from .._amounts import MEASURES, Account
from .._request import ModelSettings, SharedText, merge_settings
from .._util.callbacks import changed
from .._util.checks import check_type
from ..backends.base import ATTEMPT
from ..backends.metered_view import with_view
from ..cost import BudgetLike, CostTracker, SharedBudget, read_budget
from ..errors import ExecutionKitError
from ..observability import Listeners, TraceCallback, logger, read_listeners
from ..types import Budget, LLMResponse, TokenUsage
from .budget.reservations import Cap
from .budget.tags import read_tags
from .place import Place
from .pools import Loops, Values, pass_to_pools
from .retry import DEFAULT_RETRY, RetryConfig
from .stages import Order, Proceed, Stage
from .waits import Waits

_SERIAL = operator.attrgetter("account.serial")
_IS_ASYNC = inspect.CO_COROUTINE | inspect.CO_ASYNC_GENERATOR
_IS_GENERATOR = inspect.CO_GENERATOR | inspect.CO_ASYNC_GENERATOR
_LEFT_ELSEWHERE = (
    "A scope with a budget or a journal was entered before a `yield` and left in another context, "
    "as in a sync dependency of FastAPI. It cannot hold the calls in between. Put `with scope:` "
    "around the calls themselves, or make the dependency an `async def`."
)
# The generators that have done so. They may not enter such a scope again.
_REFUSED_GENERATORS: set[CodeType] = set()


class Budgets(NamedTuple):
    """The scopes around a call, and what they count and cap."""

    scopes: tuple[Scope, ...] = ()  # Innermost first.
    accounts: tuple[Account, ...] = ()  # Each is charged for the call.
    caps: tuple[Cap, ...] = ()  # Newest account first, which is the order of reserving.
    shared: tuple[SharedBudget, ...] = ()  # Sorted by name, so that no two calls deadlock.
    priority: int = 0  # All calls of a batch item have this place in a budget's queue.
    tags: Mapping[str, str] = {}  # A ledger's history has these with each call.

    def limits(self) -> list[Budget]:
        return [each.budget for each in self.caps + self.shared]


class Defaults(NamedTuple):
    """What a call uses where it gives no value of its own."""

    retry: RetryConfig = DEFAULT_RETRY
    scope_settings: ModelSettings | None = None  # The settings of the scopes and Kits.
    settings: ModelSettings | None = None  # The same, with the pattern's added inside a step.
    max_tokens: int | None = None  # The pattern's max_tokens, for a step with no such argument.
    sample: int = 0  # The sample's number, which is added to the call's seed.
    shared: SharedText = SharedText()  # What the prompts of a batch's items have in common.


class Trace(NamedTuple):
    """Who is told of a call, and what its events say about their source."""

    listeners: tuple[TraceCallback, ...] = ()
    span_id: str | None = None
    agent: str | None = None  # The name of the innermost agent that is running.
    is_streamed: bool = False

    def with_listener(self, listener: TraceCallback) -> Trace:
        if listener in self.listeners:
            return self
        return self._replace(listeners=(*self.listeners, listener))


class Context(NamedTuple):
    """What a call inherits from the code around it.

    Attributes:
        stages: Each takes an `attempt.Call`. That holds a context, so it cannot be named here.
        outer: The context to go back to when the innermost scope is left.
    """

    budgets: Budgets = Budgets()
    defaults: Defaults = Defaults()
    trace: Trace = Trace()
    waits: Waits = Waits()
    place: Place = Place()
    stages: Mapping[Order, Stage[Never, LLMResponse]] = {}
    outer: Context | None = None

    def with_defaults(self, **changes: Any) -> Context:
        return self._replace(defaults=self.defaults._replace(**changes))

    def with_trace(self, **changes: Any) -> Context:
        return self._replace(trace=self.trace._replace(**changes))

    def with_waits(self, **changes: Any) -> Context:
        return self._replace(waits=self.waits._replace(**changes))

    def with_scopes_of(self, other: Context) -> Context:
        """This context, inside those scopes of `other` that it lacks."""
        context = self
        if other.budgets.scopes is not self.budgets.scopes:
            for each in reversed(other.budgets.scopes):
                if each not in context.budgets.scopes:
                    context = each._add_to(context)
        return context


class _DefaultContext(Context):
    """The context of code that has none of its own. A changed copy of it is a plain `Context`."""

    __slots__ = ()

    @classmethod
    def _make(cls, iterable: Iterable[Any]) -> Context:  # type: ignore[override]
        return Context._make(iterable)


class _CurrentContext:
    """A context variable whose default is the scope that a script's main thread is in.

    A new thread inherits no context variables, so it gets that default.
    """

    def __init__(self) -> None:
        self.own: ContextVar[Context | None] = ContextVar("executionkit_context", default=None)
        self.default: Context = _DefaultContext()
        self.reset = self.own.reset

    def get(self) -> Context:
        return self.own.get() or self.default

    def set(self, context: Context) -> Token[Context | None]:
        # A thread that goes back to a default must follow the main thread again.
        return self.own.set(None if type(context) is _DefaultContext else context)

    def share_if_script(self, context: Context) -> None:
        if (
            asyncio._get_running_loop() is None
            and threading.get_ident() == threading.main_thread().ident
        ):
            self.default = _DefaultContext(*context)


CONTEXT = _CurrentContext()
changed_context = functools.partial(changed, CONTEXT)


def changed_defaults(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return changed_context(defaults=CONTEXT.get().defaults._replace(**changes))


def changed_trace(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return changed_context(trace=CONTEXT.get().trace._replace(**changes))


def changed_waits(**changes: Any) -> contextlib.AbstractContextManager[None]:
    return changed_context(waits=CONTEXT.get().waits._replace(**changes))


def _for_pool_work(blocked: Loops) -> Values:
    """Inside a run that has a budget, a thread pool's work keeps its submitter's scopes."""
    context = CONTEXT.own.get()
    if not (context and context.budgets.limits()):
        return {}
    if not any(each._is_run for each in context.budgets.scopes):
        return {}
    context = context.with_waits(blocked_loops=context.waits.blocked_loops + blocked)
    # A budget must not change what a step's thread asks.
    context = context.with_defaults(settings=context.defaults.scope_settings, max_tokens=None)
    context = context._replace(place=context.place._replace(is_in_thread=True))
    return {CONTEXT.own: context, ATTEMPT: ATTEMPT.get()}


def for_user_code(provider: Any) -> Any:
    """The provider to give an evaluator or a step, which may call it directly."""
    budgets = CONTEXT.get().budgets
    return with_view(provider) if budgets.caps or budgets.shared else provider


class JournalStage(Protocol):
    """The stage that records and replays the calls inside one scope."""

    @property
    def store(self) -> object:
        """Its open file."""

    def __call__(self, call: Never, proceed: Proceed[LLMResponse], /) -> Awaitable[LLMResponse]: ...


class BaseJournal(abc.ABC):
    """What a scope needs of a `Journal`."""

    @abc.abstractmethod
    def _start(self, account: Account) -> JournalStage:
        """Charge `account` with the recorded spend, and begin to replay from the start."""


class Scope:
    """The spend of a region of code. Made by `scope`, and entered with `with`."""

    def __init__(
        self,
        max_cost: BudgetLike | None = None,
        *,
        name: str | None = None,
        trace: Listeners | None = None,
        retry: RetryConfig | None = None,
        journal: BaseJournal | None = None,
        parent: Scope | None = None,
        settings: ModelSettings | None = None,
        tags: Mapping[str, str] | None = None,
        _tracker: CostTracker | None = None,
        _names_caller: bool = False,
    ) -> None:
        check_type("name", name, str)
        check_type("retry", retry, RetryConfig)
        check_type("settings", settings, ModelSettings)
        budget, self._tags = read_budget(max_cost), tags if tags is None else read_tags(tags)
        self._account = Account() if _tracker is None else _tracker._account
        self._cap = Cap.of(self._account, budget, name) if isinstance(budget, Budget) else None
        self._shared = None if isinstance(budget, Budget) else budget
        if budget is not None:
            pass_to_pools(_for_pool_work)
        self._listeners, self._retry, self._settings = read_listeners(trace), retry, settings
        self._journal = None if journal is None else self._attach(journal)
        # These are entered along with this scope, wherever that happens. Outermost first.
        self._parents: tuple[Scope, ...] = (*parent._parents, parent) if parent else ()
        self._around = self._parents
        # A pattern's name says what runs. A Kit's or a scope's may say for whom.
        self._caller_name = name if _names_caller else None
        self._is_run = not _names_caller

    @property
    def usage(self) -> TokenUsage:
        """Everything spent inside the scope so far."""
        return self._account.to_usage()

    @property
    def reserved(self) -> TokenUsage:
        """The worst case of the calls that are now in flight inside the scope."""
        return self._account.held.to_usage()

    @property
    def remaining(self) -> Budget:
        """What may still be spent: the least that this budget and those around it have left.

        Confirmed and unconfirmed spend are taken off. Calls in flight are not.
        """
        return remaining_in((self, *self._around))

    def __enter__(self) -> Self:
        is_refused = _REFUSED_GENERATORS and sys._getframe(1).f_code in _REFUSED_GENERATORS
        if is_refused and self._guards_calls:
            raise ExecutionKitError(_LEFT_ELSEWHERE)
        CONTEXT.set(context := self._entered_from(CONTEXT.get()))
        CONTEXT.share_if_script(context)
        return self

    def __exit__(self, *exc_info: object) -> None:
        # The outer context is not kept on self, because many tasks enter a Kit's scope at once.
        if (context := CONTEXT.own.get()) and self in context.budgets.scopes:
            CONTEXT.set(context := self._left_from(context))
            CONTEXT.share_if_script(context)
            return
        code = sys._getframe(1).f_code
        if self in CONTEXT.default.budgets.scopes and not code.co_flags & _IS_ASYNC:
            CONTEXT.default = _DefaultContext(*self._left_from(CONTEXT.default))
        if self._guards_calls and isinstance(exc_info[1], Exception | None):
            if code.co_flags & _IS_GENERATOR:
                _REFUSED_GENERATORS.add(code)
            raise ExecutionKitError(_LEFT_ELSEWHERE)

    @property
    def _guards_calls(self) -> bool:
        return any(each._cap or each._shared or each._journal for each in (self, *self._parents))

    def _entered_from(self, outer: Context) -> Context:
        context = outer
        for parent in self._parents:
            context = parent._add_to(context)
        context = self._add_to(context)._replace(outer=outer)
        if outer.place.is_in_thread and any(each._journal for each in (self, *self._parents)):
            # A thread that enters a journal's scope finds its records with or without a budget.
            return context._replace(place=self._entered_from(Context()).place)
        return context

    def _left_from(self, context: Context) -> Context:
        """A generator may leave its scope while its reader is inside a later one, which stays."""
        outer = context.outer or _DefaultContext()
        scopes, outer_scopes = context.budgets.scopes, outer.budgets.scopes
        if self not in outer_scopes or len(outer_scopes) == len(scopes):
            return outer
        return scopes[0]._entered_from(self._left_from(outer))

    def _attach(self, journal: BaseJournal) -> JournalStage:
        if not isinstance(journal, BaseJournal):
            raise TypeError(f"journal must be a Journal(path), not {type(journal).__name__}.")
        stage = journal._start(self._account)
        if self._cap and self._cap.budget.usd and self._account.settled.total().unpriced:
            logger.warning("%r holds calls with no price, which usd cannot count.", journal)
        return stage

    def _add_to(self, context: Context) -> Context:
        """The context inside this scope."""
        budgets, defaults, trace, waits, place, stages, outer = context
        if self._retry:
            defaults = defaults._replace(retry=self._retry)
        if self in budgets.scopes:
            return context._replace(defaults=defaults)
        if self._settings:
            defaults = defaults._replace(
                scope_settings=merge_settings(defaults.scope_settings, self._settings),
                settings=merge_settings(defaults.settings, self._settings),
            )
        for listener in self._listeners:
            trace = trace.with_listener(listener)
        if self._caller_name or self._parents:
            place = place.in_scope(self._caller_name, bool(self._parents), self._account.serial)
        if self._journal:
            stages = {Order.JOURNAL: self._journal, **stages}
            if cast(JournalStage, stages[Order.JOURNAL]).store is not self._journal.store:
                raise ValueError(
                    "A journal is already attached around this scope, and would miss the calls "
                    "that went to another. Use one journal."
                )
        return Context(self._add_budgets(budgets), defaults, trace, waits, place, stages, outer)

    def _add_budgets(self, budgets: Budgets) -> Budgets:
        scopes, accounts, caps, shared, priority, tags = budgets
        if self._account not in accounts:  # An agent and its tool may share a tracker.
            accounts = self._account, *accounts
        if self._cap:
            caps = tuple(sorted((self._cap, *caps), key=_SERIAL, reverse=True))
        if self._shared and self._shared not in shared:
            shared = tuple(sorted((self._shared, *shared), key=lambda each: each.name))
        if self._tags:
            tags = read_tags({**tags, **self._tags}) if tags else self._tags
        return Budgets((self, *scopes), accounts, caps, shared, priority, tags)


class ThisThreadOnly:
    """Enters a scope around one request, without making it the default of other threads."""

    def __init__(self, scope: Scope) -> None:
        self._scope = scope

    def __enter__(self) -> None:
        CONTEXT.set(self._scope._entered_from(CONTEXT.get()))

    def __exit__(self, *exc_info: object) -> None:
        if not isinstance(exc_info[1], GeneratorExit):  # That may come in another context.
            CONTEXT.set(self._scope._left_from(CONTEXT.get()))


def scope(
    max_cost: BudgetLike | None = None,
    *,
    name: str | None = None,
    trace: Listeners | None = None,
    journal: BaseJournal | None = None,
    settings: ModelSettings | None = None,
    tags: Mapping[str, str] | None = None,
) -> Scope:
    """Count, cap and trace every call made inside a `with` block, in sync or async code.

    Scopes nest, and an inner budget can only tighten an outer one. Tasks, tools and
    `asyncio.to_thread` inherit it. So do their thread pools inside a pattern, if there is a
    budget, and any thread with no scope, while a script's main thread is inside it. Do not `yield`
    inside one: it would stay in force in the code that reads the generator.

    Args:
        max_cost: The ceiling on the calls inside.
        name: Names the budget in errors and events. A journal replays a tool's result only under
            the name that it was recorded under.
        trace: Called with each `TraceEvent` from inside.
        journal: A `Journal`, to record and replay the calls inside. Its recorded spend counts
            against `max_cost`.
        settings: Apply to every call inside, including those of judges and tools.
        tags: A `Ledger` stores these with the spend of each call inside, and can report by them.
            They are added to those of the scopes around it. A call may have 16, each with a name
            of up to 64 characters and a text of up to 256.
    """
    made = Scope(
        max_cost,
        name=name,
        trace=trace,
        journal=journal,
        settings=settings,
        tags=tags,
        _names_caller=True,
    )
    made._around = CONTEXT.get().budgets.scopes
    return made


def remaining_in(scopes: Iterable[Scope]) -> Budget:
    budgets = []
    for each in scopes:
        if each._cap:
            budgets.append(each._account.remaining(each._cap.budget))
        if each._shared:
            budgets.append(each._shared.remaining)
    return least_of(budgets)


def least_of(budgets: Iterable[Budget]) -> Budget:
    least: dict[str, Any] = {}
    budgets = list(budgets)
    for name in MEASURES:
        limits = (getattr(budget, name) for budget in budgets)
        least[name] = min((limit for limit in limits if limit is not None), default=None)
    return Budget(**least)
