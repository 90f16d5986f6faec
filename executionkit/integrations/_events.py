"""Reading trace events, for the listeners that make spans of them."""

import dataclasses
from typing import NamedTuple, get_args

from ..observability import DeltaKind, TraceEvent

# Events that neither start nor end a span.
NOTES = ("budget_wait", "budget_overrun", "retry", "history_trimmed")
DELTAS = get_args(DeltaKind)  # The pieces of a streamed reply.
MAX_NAME = 120

_CONTENT = frozenset(
    {"arguments", "message", "messages", "observation", "reasoning", "response", "text", "value"}
)
# By the stem of an event's kind: the kind of span, and the payload's key for its name.
_SPANS = {
    "pattern": ("pattern", "pattern"),
    "agent": ("agent", "agent"),
    "tool_call": ("tool", "tool"),
    "llm_call": ("call", "model"),
}


class Step(NamedTuple):
    """The start or the end of a span."""

    kind: str  # "pattern", "agent", "tool" or "call".
    name: str
    starts: bool
    error: str | None  # An error's type, or a tool's status if that is not "ok".
    not_sent: bool  # An attempt that was refused or cancelled first, and so is no call.


def read_step(event: TraceEvent) -> Step | None:
    stem, _, edge = event.kind.rpartition("_")
    if stem not in _SPANS or edge not in ("start", "end", "error"):
        return None
    (kind, key), payload = _SPANS[stem], event.payload
    name = printable(payload.get(key) or payload.get("provider") or "unnamed")
    status = payload.get("status", "error" if edge == "error" else "ok")
    error = payload.get("error") or (None if status == "ok" else status)
    not_sent = event.kind == "llm_call_error" and not getattr(payload.get("cost"), "llm_calls", 0)
    return Step(kind, name, edge == "start", error, not_sent)


def without_content(event: TraceEvent) -> TraceEvent:
    """A bus gives content to all its subscribers, whether or not each has asked for it."""
    if _CONTENT.isdisjoint(event.payload):
        return event
    payload = {key: value for key, value in event.payload.items() if key not in _CONTENT}
    return dataclasses.replace(event, payload=payload)


def printable(value: object, most: int = MAX_NAME) -> str:
    """One short line. Control and direction characters, which a model may write, are spelt out."""
    text = str(value)
    if len(text) > most:
        text = text[:most] + "…"
    if text.isprintable():
        return text
    return "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
