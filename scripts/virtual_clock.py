"""An event loop that jumps to the next timer instead of sleeping."""

from __future__ import annotations

import asyncio
import selectors


class Hang(AssertionError):
    """Every task is waiting, and no timer is set."""


class _SkippingSelector(selectors.SelectSelector):
    now = 0.0

    def select(self, timeout: float | None = None) -> list[tuple[selectors.SelectorKey, int]]:
        if timeout is None:
            raise Hang("Every task is waiting, and no timer is set.")
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    """For code with no sockets and no threads."""

    def __init__(self) -> None:
        self._skipping = _SkippingSelector()
        super().__init__(self._skipping)

    def time(self) -> float:
        return self._skipping.now

    def _write_to_self(self) -> None:
        """Nothing sleeps, so nothing needs waking."""
