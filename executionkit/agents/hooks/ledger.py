"""A shared memory for agents."""

import copy
import threading
from collections.abc import Awaitable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Protocol, Self

from ..._util.callbacks import call_inline
from ..._util.checks import check_int, check_type
from ...observability import logger
from ..types import Message, estimate_tokens

SNAPSHOT_VERSION = 1
_LOCK = threading.Lock()  # Not a ledger's own, so that a ledger can be copied and pickled.


class Ledger(Protocol):
    def add(self, content: str, source: str, /) -> object: ...

    def to_messages(self) -> Sequence[Message] | Awaitable[Sequence[Message]]: ...


class _Entry(NamedTuple):
    content: str
    source: str
    tokens: int


class ContextLedger:
    """Keeps the newest entries that fit a token limit, for agents to read before their task.

    Tokens are estimated, at four bytes each. An entry is kept whole or not at all.

    Agents that a built-in pattern runs at once do not see each other's entries. Their entries are
    added afterwards, in the agents' order, so that a journal can replay the prompts. Your own
    `fan_out` or `batch` has no such order, so under a journal, give each branch its own ledger.

    Args:
        max_tokens: Older entries are dropped past this. `None` keeps them all.
    """

    def __init__(self, *, max_tokens: int | None = 8000) -> None:
        check_int("max_tokens", max_tokens, optional=True)
        self._max_tokens = max_tokens
        self._entries: tuple[_Entry, ...] = ()

    def add(self, content: str, source: str) -> None:
        """Add an entry. One that is larger than the whole limit is left out, with a warning.

        Args:
            content: The text.
            source: Who it is from. An agent gives its name.
        """
        check_type("content", content, str, optional=False)
        check_type("source", source, str, optional=False)
        entry = _Entry(content, source, estimate_tokens(_line(content, source)))
        if self._max_tokens is not None and entry.tokens > self._max_tokens:
            text = "A ledger left out %d tokens from %r, as its max_tokens is %d."
            logger.warning(text, entry.tokens, source, self._max_tokens)
        with _LOCK:
            self._entries = _newest((*self._entries, entry), self._max_tokens)

    def to_messages(self, max_tokens: int | None = None) -> list[Message]:
        """The entries as user messages, oldest first, each opening with its source.

        Args:
            max_tokens: Give only the newest that fit in this.
        """
        check_int("max_tokens", max_tokens, 0, optional=True)
        entries = _newest(self._entries, max_tokens)
        return [Message.user(_line(content, source), source) for content, source, _ in entries]

    def snapshot(self) -> dict[str, Any]:
        """The ledger as JSON data. Format 1 has `version`, `max_tokens` and `entries`."""
        entries = [{"content": each.content, "source": each.source} for each in self._entries]
        return {"version": SNAPSHOT_VERSION, "max_tokens": self._max_tokens, "entries": entries}

    @classmethod
    def from_snapshot(cls, snapshot: Mapping[str, Any]) -> Self:
        """A new ledger, from what `snapshot` gave."""
        try:
            if snapshot["version"] > SNAPSHOT_VERSION:
                raise ValueError(
                    f"That snapshot has newer format {snapshot['version']}. Upgrade executionkit."
                )
            ledger = cls(max_tokens=snapshot["max_tokens"])
            for entry in snapshot["entries"]:
                ledger.add(entry["content"], entry["source"])
        except (KeyError, TypeError) as error:
            raise ValueError(f"That is not what ContextLedger.snapshot() gives: {error}") from error
        return ledger


def _line(content: str, source: str) -> str:
    return f"Context from {source}:\n{content}"


def _newest(entries: tuple[_Entry, ...], limit: int | None) -> tuple[_Entry, ...]:
    if limit is None:
        return entries
    kept, room = [], limit
    for entry in reversed(entries):
        if entry.tokens > limit:
            continue  # It could never fit, and must not push out those that can.
        room -= entry.tokens
        if room < 0:
            break
        kept.append(entry)
    return tuple(reversed(kept))


async def preview(ledger: Ledger, additions: Iterable[tuple[str, str]]) -> list[Message]:
    """What a ledger would give after some additions, without making them."""
    ours = isinstance(ledger, ContextLedger)
    scratch = copy.copy(ledger) if isinstance(ledger, ContextLedger) else ContextLedger()
    for content, source in additions:
        ContextLedger.add(scratch, content, source)
    known = [] if ours else await call_inline(ledger.to_messages)
    return [*known, *await call_inline(scratch.to_messages)]
