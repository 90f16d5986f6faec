"""Reading one call, or a whole pattern, as it happens."""

import asyncio
import inspect
from collections.abc import AsyncIterator, Awaitable, Mapping, Sequence
from typing import Any, Generic, Literal, Self, TypeVar, cast

from .._request import ModelSettings
from ..cost import BudgetLike, CostTracker
from ..observability import Listeners, TraceEvent
from ..provider import LLMProvider, check_provider
from ..types import LLMResponse
from .attempt import Call
from .call import context_for_call, run_call
from .channel import ChannelReader
from .deltas import StreamListener
from .request import Completion
from .retry import RetryConfig
from .scope import CONTEXT, changed_context
from .waits import Drain

T = TypeVar("T")
OnLeave = Literal["cancel", "finish"]


class CallStream(ChannelReader[str]):
    """The text of one call, from `checked_stream`. Leaving its block early cancels the call."""

    def __init__(self, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self._arguments = arguments

    @property
    def response(self) -> LLMResponse:
        """The whole reply, once the text has been read to its end."""
        return cast(LLMResponse, self._channel.result())

    async def __aenter__(self) -> Self:
        provider, messages, tracker, budget, retry, trace, settings, kwargs = self._arguments
        check_provider(provider)
        with changed_context(**self._channel.context()._asdict()):
            context = context_for_call(tracker, budget, retry, trace)
        context = context.with_trace(is_streamed=True)
        completion = Completion(context, messages, settings, kwargs)
        call = Call(completion, provider, context, self._channel.put)
        self._channel.open(lambda: run_call(call, tracker))
        return self


def checked_stream(
    provider: LLMProvider,
    messages: Sequence[Mapping[str, Any]],
    tracker: CostTracker | None,
    budget: BudgetLike | None,
    retry: RetryConfig | None,
    trace: Listeners | None = None,
    *,
    settings: ModelSettings | None = None,
    **kwargs: Any,
) -> CallStream:
    """`checked_complete`, giving the text as it arrives. Use it with `async with`.

    It takes the same arguments and raises the same errors. A failed attempt is retried only
    while none of its text has been passed on; after that, the stream raises. A provider that
    cannot stream gives its text in one piece.
    """
    return CallStream((provider, messages, tracker, budget, retry, trace, settings, kwargs))


class RunStream(ChannelReader[TraceEvent], Generic[T]):
    """The events of a run, from `stream`. Leaving its block early stops the run."""

    def __init__(self, awaitable: Awaitable[T], *, on_leave: OnLeave = "cancel") -> None:
        super().__init__()
        self._has_begun = False
        self._awaitable, self._drain = awaitable, Drain() if on_leave == "finish" else None

    @property
    def result(self) -> T:
        """What the run returned, once its events have been read to their end."""
        return cast(T, self._channel.result())

    async def text(self) -> AsyncIterator[str]:
        """The text that is meant for the caller.

        It leaves out the calls of tools, judges and checks. An answer that has `after` checks comes
        in one piece, once it has passed them. The texts of concurrent calls are not mixed.
        """
        held: dict[str, list[str]] = {}  # By call, in order of first text. The first is live.
        under_way: set[str] = set()
        async for event in self:
            if event.kind == "text_delta":
                held.setdefault(event.span_id, []).append(event.payload["text"])
            elif event.kind == "llm_call_start":
                under_way.add(event.span_id)
            elif event.kind in ("llm_call_end", "llm_call_error"):
                under_way.discard(event.span_id)
            while held:
                span_id, pieces = next(iter(held.items()))
                for piece in pieces:
                    yield piece
                pieces.clear()
                if span_id in under_way:
                    break
                del held[span_id]

    async def _produce(self) -> T:
        context = CONTEXT.get()
        trace = context.trace.with_listener(StreamListener(self._channel.put))
        if self._drain:
            context = context.with_waits(drains=(*context.waits.drains, self._drain))
        CONTEXT.set(context._replace(trace=trace._replace(is_streamed=True)))
        self._has_begun = True
        return await self._awaitable

    async def __aenter__(self) -> Self:
        self._channel.open(self._produce)
        return self

    async def __aexit__(self, *exc_info: object) -> None:
        try:
            await self._channel.close(self._drain if self._has_begun else None)
        finally:
            if inspect.iscoroutine(self._awaitable) and not self._has_begun:
                self._awaitable.close()


def stream(awaitable: Awaitable[T], *, on_leave: OnLeave = "cancel") -> RunStream[T]:
    """Run any pattern live. Use it with `async with`.

    Iterate for its `TraceEvent`s, with their content, or over `text()`; then read `result`. The
    run's error is raised where you iterate. A slow reader slows the run.

    Args:
        awaitable: A pattern's call, not yet awaited, such as `react_loop(provider, task, tools)`.
        on_leave: What leaving the block early does. `"cancel"` cancels the run, and a call in
            flight is charged its worst case. `"finish"` starts nothing new, and waits for the calls
            and tools in flight, so that their true cost is known. A Kit's turn whose last call
            finishes in this way is stored whole, with the text that was not read.
    """
    if on_leave not in ("cancel", "finish"):
        if inspect.iscoroutine(awaitable):
            awaitable.close()
        raise ValueError(f'on_leave must be "cancel" or "finish", not {on_leave!r}.')
    if not inspect.isawaitable(awaitable) or asyncio.isfuture(awaitable):
        raise TypeError(
            f"stream takes a call that has not begun, not {type(awaitable).__name__}. "
            "Write stream(complete(provider, prompt)), with no await and no task."
        )
    return RunStream(awaitable, on_leave=on_leave)
