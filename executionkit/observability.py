"""Trace events, and their delivery to listeners."""

import asyncio
import inspect
import logging
import random
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Literal, TypeAlias, cast

from ._util.callbacks import shielded_from_anyio
from ._util.frozen import Frozen, read_only
from ._util.process import after_fork

logger = logging.getLogger("executionkit")

# Our own generator, so that an application's `random.seed` neither moves nor repeats it.
RANDOM = random.Random()
after_fork(RANDOM.seed)


def new_span_id() -> str:
    return f"{RANDOM.getrandbits(64):016x}"


DeltaKind: TypeAlias = Literal["text_delta", "reasoning_delta", "arguments_delta", "partial_output"]

EventKind: TypeAlias = Literal[
    "pattern_start",
    "pattern_end",
    "pattern_error",
    "agent_start",
    "agent_end",
    "agent_error",
    "llm_call_start",
    "llm_call_end",
    "llm_call_error",
    "tool_call_start",
    "tool_call_end",
    "retry",
    "budget_wait",
    "budget_overrun",
    "history_trimmed",
    DeltaKind,
]
"""Every kind of `TraceEvent`."""


@dataclass(frozen=True)
class TraceEvent(Frozen):
    """Something that happened in a run.

    Attributes:
        kind: Such as `pattern_start` or `llm_call_end`.
        payload: Read-only details, which depend on the kind.
        span_id: Shared by all events of one pattern, attempt, tool call or agent run.
        parent_id: The enclosing span, or `None` at the top.
        time: Seconds since the epoch.
        agent: The name of the innermost agent that was running, if one was.
    """

    kind: EventKind
    payload: Mapping[str, Any] = field(default_factory=dict)
    _: KW_ONLY
    span_id: str = field(default_factory=new_span_id)
    parent_id: str | None = None
    time: float = field(default_factory=time.time)
    agent: str | None = None

    def __post_init__(self) -> None:
        self._set("payload", read_only(self.payload))


TraceCallback: TypeAlias = Callable[[TraceEvent], object]
"""A sync or async listener. One that raises is logged, and the run goes on.

Prompts, replies, tool arguments and error messages reach it only if it has a true
`include_content` attribute.
"""


Listeners: TypeAlias = TraceCallback | Sequence[TraceCallback]


def read_listeners(trace: Listeners | None) -> tuple[TraceCallback, ...]:
    if trace is None:
        return ()
    listeners = (trace,) if callable(trace) or not isinstance(trace, list | tuple) else tuple(trace)
    for each in listeners:
        if not callable(each):
            name = type(each).__name__
            raise TypeError(f"trace must be a function, or a list of them, not {name}.")
    return cast(tuple[TraceCallback, ...], listeners)


def wants_content(listener: TraceCallback) -> bool:
    return getattr(listener, "include_content", False) is True


async def deliver(
    listeners: Sequence[TraceCallback], event: TraceEvent | None, full: TraceEvent | None = None
) -> None:
    """Give `full` to the listeners that asked for content, and `event` to the others."""
    cancelled = None
    for listener in listeners:
        chosen = full if full and wants_content(listener) else event
        if chosen is None:
            continue
        try:
            if not inspect.isawaitable(result := listener(chosen)):
                continue
            if chosen.kind.endswith(("_end", "_error")):  # It may carry a cost.
                with shielded_from_anyio():
                    await result
            else:
                await result
        except asyncio.CancelledError as error:
            cancelled = error  # The others must still get it, since it may carry a cost.
        except Exception:
            logger.exception("A trace callback failed on %s; the run goes on.", chosen.kind)
    if cancelled:
        raise cancelled
