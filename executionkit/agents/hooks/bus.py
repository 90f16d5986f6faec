"""One listener that passes events on to many."""

import inspect
import threading
from collections.abc import Awaitable, Generator, Sequence
from typing import Any, Protocol, TypeVar

from ..._util.checks import check_callable
from ...observability import TraceCallback, TraceEvent, deliver, logger

F = TypeVar("F", bound=TraceCallback)


class Bus(Protocol):
    def emit(self, event: TraceEvent, /) -> object: ...


class TraceEventBus:
    """Gives each event to every subscriber, in order. It is itself a `TraceCallback`.

    A subscriber that raises is logged, and the others still get the event. A bus that is set on a
    pattern gets its agents' events too, each of them once.

    Attributes:
        include_content: Set it to `True` to give every subscriber prompts, replies and tool
            arguments.
    """

    include_content = False

    def __init__(self) -> None:
        self._subscribers: tuple[TraceCallback, ...] = ()
        self._lock = threading.Lock()

    def subscribe(self, callback: F) -> F:
        """Add a sync or async function of a `TraceEvent`, once. Returns it, to be a decorator."""
        check_callable("callback", callback, optional=False)
        with self._lock:
            if callback not in self._subscribers:
                self._subscribers += (callback,)
        return callback

    def unsubscribe(self, callback: TraceCallback) -> None:
        """Remove a subscriber, if it is one."""
        with self._lock:
            self._subscribers = tuple(each for each in self._subscribers if each != callback)

    def emit(self, event: TraceEvent) -> Awaitable[None]:
        """Send an event. Await the result, unless all the subscribers are sync."""
        subscribers = self._subscribers
        for index, subscriber in enumerate(subscribers):
            try:
                pending = subscriber(event)
            except Exception:
                logger.exception("A subscriber failed on %s; the run goes on.", event.kind)
                continue
            if inspect.isawaitable(pending):
                return _finish(pending, subscribers[index + 1 :], event)
        return _Done()

    def __call__(self, event: TraceEvent) -> Awaitable[None]:
        return self.emit(event)


async def _finish(pending: object, others: Sequence[TraceCallback], event: TraceEvent) -> None:
    await deliver([lambda _: pending, *others], event)


class _Done:
    """Unlike a coroutine, it does not warn if nobody awaits it."""

    def __await__(self) -> Generator[Any, None, None]:
        yield from ()


def listener_for(bus: Bus | TraceCallback | None) -> TraceCallback | None:
    """One bus gives equal listeners, so that it gets each event once however often it is set."""
    if bus is None or isinstance(bus, TraceEventBus):
        return bus
    listener = getattr(bus, "emit", bus)
    if not callable(listener):
        raise TypeError(f"bus must have an emit(event) method, and {type(bus).__name__} has none.")
    return listener
