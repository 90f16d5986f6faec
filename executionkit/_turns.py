"""What a conversation keeps between turns: whose turn it is, and its messages."""

import asyncio
import functools
import itertools
import threading
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager
from typing import Any, TypeAlias

from ._request import TRIMMING_KEY, without_trimming
from ._util.callbacks import wake
from ._util.frozen import plain
from ._util.process import Forks
from .engine.messages import assistant_message
from .engine.scope import CONTEXT, changed_waits
from .engine.waits import may_wait
from .journal import journal_in
from .patterns.react_loop import react_loop
from .patterns.react_loop._record import says_not_run
from .patterns.react_loop._stored import prune_trimmings
from .patterns.react_loop._window import Transcript, is_system
from .types import PatternResult, TokenUsage

Messages: TypeAlias = list[dict[str, Any]]
# They end a turn with no answer, since some servers refuse a user's message after a tool's.
_STOPPED, _WAITING = "I was stopped before I could answer.", "I am waiting for an approval."


class TurnQueue:
    """A first-in, first-out lock for tasks on any threads and loops."""

    def __init__(self) -> None:
        self._reset()

    def _reset(self) -> None:
        self._forks = Forks.count
        self._queue: deque[asyncio.Future[None]] = deque()  # The first one has the turn.
        self._lock = threading.RLock()  # Collecting an abandoned turn may re-enter it.

    @asynccontextmanager
    async def turn(self) -> AsyncIterator[None]:
        loop, context = asyncio.get_running_loop(), CONTEXT.get()
        ticket = loop.create_future()
        if self._forks != Forks.count:
            self._reset()  # The parent process's turns will never end in this one.
        with self._lock:
            self._refuse_deadlock()
            self._queue.append(ticket)
            if len(self._queue) == 1:
                ticket.set_result(None)
        try:
            with may_wait(context.waits):
                await ticket
                with changed_waits(turns=(*context.waits.turns, ticket)):
                    yield
        finally:
            self._leave(ticket)

    def _refuse_deadlock(self) -> None:
        if self._queue and self._queue[0] in CONTEXT.get().waits.turns:
            raise RuntimeError(
                "A turn was started inside a turn of the same Kit, and would wait for ever. "
                "Use kit.child().turn(...), or kit.complete(...)."
            )
        blocked = CONTEXT.get().waits.blocked_loops
        if blocked and any(each.get_loop() in blocked for each in self._queue):
            raise RuntimeError(
                "run_sync has stopped the loop on which an earlier turn runs, so this one would "
                "wait for ever. Use `await kit.turn(...)` in async code."
            )

    def _leave(self, ticket: asyncio.Future[None]) -> None:
        with self._lock:
            if ticket not in self._queue:
                return
            had_turn = self._queue[0] is ticket
            self._queue.remove(ticket)
            while had_turn and self._queue and not wake(self._queue[0]):
                self._queue.popleft()  # Its loop has closed.


class RecordedLoop:
    """Its `step` is `react_loop`, for one run. It keeps the transcript, however the run ends."""

    transcript: Sequence[dict[str, Any]] = ()

    def __init__(self, **arguments: Any) -> None:
        @functools.wraps(react_loop)
        async def run(*args: Any, **options: Any) -> PatternResult[Any]:
            try:
                result: PatternResult[Any] = await react_loop(*args, **options)
            except BaseException as error:
                if isinstance(getattr(error, "cost", None), TokenUsage):
                    self.transcript = getattr(error, "partial", None) or ()
                raise
            self.transcript = result.metadata["messages"]
            return result

        self.step: Callable[..., Awaitable[Any]] = functools.partial(run, **arguments)


def without_answer(
    transcript: Sequence[dict[str, Any]], is_waiting: bool
) -> Sequence[dict[str, Any]]:
    """A stopped turn's transcript up to its last tool result. It is empty if no tool has run."""
    start = _start_of_turn(transcript)
    results = [at for at in range(start, len(transcript)) if transcript[at]["role"] == "tool"]
    if all(says_not_run(transcript[at]["content"]) for at in results):
        return ()
    return [*transcript[: results[-1] + 1], assistant_message(_WAITING if is_waiting else _STOPPED)]


async def was_left_out() -> bool:
    """Whether a journal of format 1 or 2 has this stopped turn, and later ones asked without it."""
    journal, path = journal_in(), CONTEXT.get().place.path
    number = journal.last_old_reply.pop(path, None) if journal else None
    if journal is None or number is None:
        return False
    from .journal.queries import has_old_row_after

    return bool(await journal.read(lambda db: has_old_row_after(db, number, path)))


def add_turn(messages: Messages, transcript: Sequence[dict[str, Any]], is_resumed: bool) -> None:
    """Add the transcript's last turn. Since a pause, all or some of it may have been added."""
    start = _start_of_turn(transcript)
    if not (turn := plain(transcript[start:])):
        return
    said = [at for at, each in enumerate(messages) if not is_system(each)]
    since = said[sum(not is_system(each) for each in transcript[:start]) :]
    # A resumed team goes through its finished turns again.
    if not is_resumed and _are_same([messages[at] for at in since[: len(turn)]], turn):
        return
    for at in (at for at in since if _are_same(messages[at : at + 2], turn[:2])):
        rest = list(itertools.takewhile(lambda each: each["role"] != "user", messages[at + 1 :]))
        if rest and rest[-1].get("content") in (_STOPPED, _WAITING):  # It was added in part.
            del messages[at : at + 1 + len(rest)]
            break
    messages += turn
    prune_trimmings(Transcript(messages))  # An old summary may hold text that has been edited out.


def _are_same(some: Messages, others: Messages) -> bool:
    return list(map(without_trimming, some)) == list(map(without_trimming, others))


def keep_trimming(messages: Messages, transcript: Sequence[dict[str, Any]]) -> None:
    """For a turn that adds nothing: keep the summary of earlier turns, which it has paid for."""
    task = transcript[_start_of_turn(transcript)] if transcript else {}
    if messages and task.get(TRIMMING_KEY, {}).get("summary"):
        messages[-1] = {**messages[-1], TRIMMING_KEY: plain(task[TRIMMING_KEY])}


def _start_of_turn(transcript: Sequence[dict[str, Any]]) -> int:
    """A loop adds no user message, so the last one begins the turn."""
    return max((at for at, each in enumerate(transcript) if each["role"] == "user"), default=0)
