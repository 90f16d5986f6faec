"""A provider and a budget, shared by everything run through them."""

from __future__ import annotations

import inspect
from collections.abc import Awaitable, Callable, Coroutine
from typing import Any, Concatenate, ParamSpec, Self, TypeVar

from .compose import pipe
from .cost import BudgetLike
from .engine.journal.handle import Journal
from .engine.retry import RetryConfig
from .engine.scopes import Scope
from .observability import TraceCallback
from .patterns.complete import complete
from .patterns.consensus import consensus
from .patterns.map_reduce import map_reduce
from .patterns.react_loop import react_loop
from .patterns.refine_loop import refine_loop
from .patterns.structured import structured
from .provider import LLMProvider, check_provider
from .types import Budget, TokenUsage

__all__ = ["Kit"]

P = ParamSpec("P")
T = TypeVar("T")


def _method(
    pattern: Callable[Concatenate[LLMProvider, P], Awaitable[T]],
) -> Callable[Concatenate[Kit, P], Coroutine[Any, Any, T]]:
    async def method(self: Kit, /, *args: P.args, **kwargs: P.kwargs) -> T:
        return await self.run(pattern, *args, **kwargs)

    method.__name__, method.__doc__ = pattern.__name__, pattern.__doc__
    # Once bound, `self` takes the place of `provider`, so help() shows the right arguments.
    method.__signature__ = inspect.signature(pattern)  # type: ignore[attr-defined]
    return method


class Kit:
    """Runs patterns on one provider, under one budget. Safe across tasks, threads and loops.

    As an async context manager, it closes the provider's idle connections on exit.

    Args:
        provider: Filled in as the first argument of each pattern.
        max_cost: The ceiling on everything run through this Kit and its children.
        retry: Used wherever a pattern or call gives none.
        trace: Hears every event.
        journal: Records and replays every call. Its recorded spend counts against `max_cost`.
        name: Names the budget in errors and events.
    """

    def __init__(
        self,
        provider: LLMProvider,
        *,
        max_cost: BudgetLike | None = None,
        retry: RetryConfig | None = None,
        trace: TraceCallback | None = None,
        journal: Journal | None = None,
        name: str | None = None,
    ) -> None:
        check_provider(provider)
        self.provider = provider
        self._scope = Scope(max_cost, name=name, trace=trace, retry=retry, journal=journal)

    @property
    def scope(self) -> Scope:
        """For what `run` cannot call, such as `cascade` or `iter_batch`: `with kit.scope: ...`."""
        return self._scope

    @property
    def usage(self) -> TokenUsage:
        """Everything spent so far, by children and by failed runs too."""
        return self._scope.usage

    @property
    def reserved(self) -> TokenUsage:
        """The worst case of the calls that are now in flight."""
        return self._scope.reserved

    @property
    def remaining(self) -> Budget:
        """What may still be spent: the least that this Kit and its parents have left."""
        return self._scope.remaining

    def child(self, max_cost: BudgetLike | None = None, name: str | None = None) -> Kit:
        """A Kit with its own tally, cap and conversation, inside this one's budget."""
        child = Kit(self.provider)
        child._scope = Scope(max_cost, name=name, parent=self._scope)
        return child

    async def run(
        self,
        pattern: Callable[Concatenate[LLMProvider, P], Awaitable[T]],
        /,
        *args: P.args,
        **kwargs: P.kwargs,
    ) -> T:
        """Run any pattern whose first argument is one provider, your own included."""
        with self._scope:
            return await pattern(self.provider, *args, **kwargs)

    complete = _method(complete)
    """`complete`, on this Kit."""
    consensus = _method(consensus)
    """`consensus`, on this Kit."""
    refine = _method(refine_loop)
    """`refine_loop`, on this Kit."""
    react = _method(react_loop)
    """`react_loop`, on this Kit."""
    structured = _method(structured)
    """`structured`, on this Kit."""
    map_reduce = _method(map_reduce)
    """`map_reduce`, on this Kit."""
    pipe = _method(pipe)
    """`pipe`, on this Kit."""

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        if hasattr(self.provider, "aclose"):
            await self.provider.aclose()

    def __repr__(self) -> str:
        return f"<Kit on {type(self.provider).__name__}: {self.usage}>"
