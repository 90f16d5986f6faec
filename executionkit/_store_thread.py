"""A thread that talks to a store of budgets, so that a settlement outlives its caller's loop."""

import asyncio
import atexit
import concurrent.futures
import contextlib
import contextvars
import itertools
import multiprocessing.util
import os
import socket
import weakref
from collections import deque
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar, cast

from ._background import BACKGROUND
from ._util.process import LoopThread
from .observability import logger

T = TypeVar("T")

EXIT_SECONDS = 5.0


class _Loop(asyncio.SelectorEventLoop):
    async def getaddrinfo(self, host: Any, port: Any, **options: Any) -> Any:
        try:
            return await super().getaddrinfo(host, port, **options)
        except RuntimeError:  # Thread pools close before `atexit`, where we may yet connect.
            return socket.getaddrinfo(host, port, **options)


class StoreThread(LoopThread):
    """Each of its queues has a list, `updates`, of what must be delivered before the process ends.

    Args:
        title: Names the store in a warning.
    """

    def __init__(self, title: str) -> None:
        super().__init__()
        self._title = title
        atexit.register(self.drain)

    def reset(self) -> None:
        super().reset()
        self._queues: weakref.WeakValueDictionary[object, Any] = weakref.WeakValueDictionary()
        self._tasks: set[asyncio.Task[None]] = set()
        # Waking another thread costs more than the pause of a request, so wake-ups are batched.
        self._posted: deque[tuple[Callable[..., None], tuple[object, ...]]] = deque()
        self._is_woken = False
        self._events: dict[asyncio.AbstractEventLoop, list[asyncio.Event]] = {}
        self._name, self._numbers = os.urandom(10).hex(), itertools.count()
        self.pid = os.getpid()

    def new_id(self) -> str:
        return f"{self._name}{next(self._numbers):x}"

    def queue(self, key: object, make: Callable[[], T]) -> T:
        """This process's queue for `key`. It lasts while it has a user or work to do."""
        with self._lock:
            if (queue := self._queues.get(key)) is None:
                queue = self._queues[key] = make()
            return cast(T, queue)

    def post(self, function: Callable[..., None], *args: object) -> None:
        """Call `function` on this thread's loop. Posts run in order."""
        loop = self._loop or self.loop()
        self._posted.append((function, args))
        if not self._is_woken:
            self._is_woken = True
            loop.call_soon_threadsafe(self._run_posted, context=contextvars.Context())

    def wake(self, loop: asyncio.AbstractEventLoop, event: asyncio.Event) -> None:
        """From this thread's loop, set an event of another."""
        if not self._events:
            asyncio.get_running_loop().call_soon(self._set_events)
        self._events.setdefault(loop, []).append(event)

    def spawn(self, work: Coroutine[Any, Any, None]) -> None:
        self._tasks.add(task := asyncio.create_task(work))
        task.add_done_callback(self._tasks.discard)

    def drain(self) -> None:
        """Deliver what is left, as the process ends."""
        if self._loop is not None:
            BACKGROUND.stop()  # The sync calls that it cancels have settlements too.
            done = asyncio.run_coroutine_threadsafe(self._shut_down(), self._loop)
            concurrent.futures.wait([done], EXIT_SECONDS + 1)

    def _run_posted(self) -> None:
        self._is_woken = False
        while self._posted:
            function, args = self._posted.popleft()
            function(*args)

    def _set_events(self) -> None:
        changed, self._events = self._events, {}
        for loop, events in changed.items():
            with contextlib.suppress(RuntimeError):  # It has closed, and its callers with it.
                loop.call_soon_threadsafe(_set_all, events)

    def new_loop(self) -> asyncio.AbstractEventLoop:
        # A child of `multiprocessing` ends without running `atexit`.
        multiprocessing.util.Finalize(None, self.drain, exitpriority=0)
        return _Loop()

    async def _shut_down(self) -> None:
        with self._lock:
            queues = list(self._queues.values())
        try:
            async with asyncio.timeout(EXIT_SECONDS):
                while any(queue.updates for queue in queues):  # noqa: ASYNC110
                    await asyncio.sleep(0.005)
        except TimeoutError:
            logger.warning(
                "%s could not be reached before exit, so %d calls were not settled. Their "
                "leases will count as unconfirmed spend.",
                self._title,
                sum(len(queue.updates) for queue in queues),
            )
            for queue in queues:
                queue.updates.clear()
        await self._close(queues)

    async def _close(self, queues: list[Any]) -> None:
        for queue in queues:
            await queue.close()


def _set_all(events: list[asyncio.Event]) -> None:
    for event in events:
        event.set()
