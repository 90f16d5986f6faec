"""The one thread that talks to Redis, so that a settlement outlives its caller's loop."""

from __future__ import annotations

import asyncio
import atexit
import concurrent.futures
import contextvars
import multiprocessing.util
import os
import threading
import weakref
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from ...engine.background import _BACKGROUND
from ...observability import logger
from ._link import Link

T = TypeVar("T")

EXIT_SECONDS = 5.0


class _Courier:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        # A forked child keeps what it inherits unused: collecting it would close shared sockets.
        self._inherited = vars(self).copy()
        self._lock = threading.Lock()
        self._loop: asyncio.AbstractEventLoop | None = None
        self._links: dict[str, Link] = {}
        self._desks: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()
        self.pid = os.getpid()

    def desk(self, key: object, make: Callable[[], T]) -> T:
        """This process's desk for `key`. It lasts while it has a user or work to do."""
        with self._lock:
            if (desk := self._desks.get(key)) is None:
                desk = self._desks[key] = make()
            return cast(T, desk)

    def post(self, function: Callable[..., None], *args: object) -> None:
        """Call `function` on the courier's loop. Posts run in order."""
        loop = self._loop or self._start()
        loop.call_soon_threadsafe(function, *args, context=contextvars.Context())

    def link(self, url: str) -> Link:
        if url not in self._links:
            self._links[url] = Link(url)
        return self._links[url]

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def drain(self) -> None:
        """Deliver what is left, as the process ends."""
        if self._loop is not None:
            _BACKGROUND.stop()  # The sync calls that it cancels have settlements too.
            done = asyncio.run_coroutine_threadsafe(self._wind_down(), self._loop)
            concurrent.futures.wait([done], EXIT_SECONDS + 1)

    def _start(self) -> asyncio.AbstractEventLoop:
        with self._lock:
            if self._loop is None:
                loop = asyncio.new_event_loop()
                threading.Thread(target=loop.run_forever, daemon=True).start()
                # A child of `multiprocessing` ends without running `atexit`.
                multiprocessing.util.Finalize(None, self.drain, exitpriority=0)
                self._loop = loop
            return self._loop

    async def _wind_down(self) -> None:
        with self._lock:
            desks = list(self._desks.values())
        try:
            async with asyncio.timeout(EXIT_SECONDS):
                while any(desk.notes for desk in desks):  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        except TimeoutError:
            logger.warning(
                "Redis could not be reached before exit, so %d calls were not settled. Their "
                "leases will count as unconfirmed spend.",
                sum(len(desk.notes) for desk in desks),
            )
            for desk in desks:
                desk.notes.clear()
        for link in list(self._links.values()):
            await link.close()


COURIER = _Courier()
atexit.register(COURIER.drain)
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=COURIER.reset)
