"""The loop under `batch` and `iter_batch`: read an item, wait for room, start it."""

import asyncio
import contextlib
import functools
import inspect
import itertools
from collections import deque
from collections.abc import (
    AsyncIterable,
    AsyncIterator,
    Awaitable,
    Callable,
    Iterable,
    Sequence,
    Sized,
)
from typing import Any, NamedTuple, TypeAlias

from ..._util.checks import check_callable, check_int, check_many, check_number
from ...engine.scope import CONTEXT
from ...engine.tasks import TaskResult, branch, cancel_all, library_error_in, result_of, start
from ...engine.waits import BranchLimit, BranchPermit
from ...journal import journal_in
from ...provider import LLMProvider
from ...types import Outcome, PatternResult
from ...vendor_batches.suspension import MAX_WAITING_IN_MEMORY, Suspended
from .._binding import Step
from .._run import PatternRun
from .._steps import only_step, refuse_empty_reply
from ._calls import BatchState, item_in
from ._failures import FailureSorter
from ._items import Item, Items
from ._progress import Progress

Providers: TypeAlias = LLMProvider | Sequence[LLMProvider]
Prompts: TypeAlias = Iterable[Any] | AsyncIterable[Any]
Deliver: TypeAlias = Callable[[Outcome[Any]], Awaitable[None]]

_QUIET_SECONDS = 1.0
_ROOM_SECONDS = 0.1
_END = object()


class BatchOptions(NamedTuple):
    max_concurrency: int
    on_error: str
    progress: bool | Callable[..., Progress]  # The command makes its own.
    item_id: Callable[[Any], object] | None
    max_outage: float | None
    has_succeeded: bool = False  # Whether the step has worked, in an earlier round of one job.


def each_provider(provider: Any) -> Sequence[LLMProvider]:
    """The providers in a batch's first argument, which is one of them or a list."""
    if not isinstance(provider, list | tuple):
        return (provider,)
    if not provider:
        raise ValueError("The list of providers is empty. List them from cheap to strong.")
    return provider


def check_step_takes(step: Step[Any], provider: Providers) -> None:
    """Refuse a list for a step that takes one provider, and the reverse.

    A step that does not say which it takes is trusted, since it may pass a list to `cascade`.
    """
    first = next(iter(inspect.signature(step).parameters.values()))
    name = getattr(getattr(step, "func", step), "__name__", "This step")
    takes_one = first.name == "provider" or first.annotation in (LLMProvider, "LLMProvider")
    if isinstance(provider, list | tuple):
        if takes_one:
            raise TypeError(
                f"{name} takes one provider, not a list. Pass one provider, or use cascade as the "
                "step. In a step of your own that takes a list, name that parameter providers."
            )
    elif first.name == "providers":
        raise TypeError(f"{name} takes a list of providers, such as [cheap, strong], not one.")


class BatchRunner:
    def __init__(
        self,
        run: PatternRun,
        provider: Providers,
        prompts: Prompts,
        step: Step[Any],
        options: BatchOptions,
    ) -> None:
        check_many("prompts", prompts)
        check_int("max_concurrency", options.max_concurrency)
        check_callable("item_id", options.item_id)
        check_number("max_outage", options.max_outage, optional=True)
        if options.on_error not in ("keep", "raise"):
            raise ValueError(f'on_error must be "keep" or "raise", not {options.on_error!r}.')
        self.run, self._step, self._provider = run, only_step(run, step), provider
        check_step_takes(step, provider)
        self.counts: dict[str, Any] = {"succeeded": 0, "failed": 0}
        self._prompts, self._options = prompts, options
        self._running: dict[asyncio.Task[TaskResult[None]], tuple[Item, BranchPermit]] = {}
        self._changed = asyncio.Event()
        self._suspended = SuspendedItems(self._changed.set)
        self._progress: Progress | None = None
        self._unstarted: tuple[tuple[int, None], ...] = ()  # An item read, and not yet begun.

    @property
    def vendor_batches_run_on(self) -> bool | None:
        return self._has_journal if self._state.rounds.vendor_batches else None

    async def work(self, deliver: Deliver) -> None:
        """Give each finished outcome to `deliver`. Call it inside `run`."""
        from ._journal import ItemJournal

        await self.run._check_prices()
        context, options, self._deliver = CONTEXT.get(), self._options, deliver
        total = len(self._prompts) if isinstance(self._prompts, Sized) else None
        self._state = BatchState(context, options.max_concurrency, options.max_outage, total)
        self._items = Items(self._state)
        self._journal = ItemJournal(options.item_id, self._prompts, self._call)
        self._failures = FailureSorter(
            options.on_error == "raise", self._journal.is_resuming, options.has_succeeded
        )
        self._has_journal = bool(journal_in(context))
        self._limit = BranchLimit(options.max_concurrency, self._changed.set)
        if options.progress:
            kind = options.progress if callable(options.progress) else Progress
            self._progress = kind(total, self._items.describe)
        try:
            for drain in context.waits.drains:
                drain.batches.add(self)
            await self._run_items()
            if not item_in(context):  # A run that is being stopped keeps the outcomes in its error.
                await context.waits.wait_if_stopping()
        finally:
            for drain in context.waits.drains:
                drain.batches.discard(self)

    async def _run_items(self) -> None:
        failures = self._failures
        # In a task of its own, since the run may have to stop while the input is silent.
        reader = start(self._start_items, branch())
        reader.add_done_callback(self._ended)
        try:
            while not (reader.done() or failures.fatal_error):
                stuck = failures.held or failures.over_budget
                if not await self._wait(_QUIET_SECONDS if stuck and not self._under_way else None):
                    await self._finish([] if self._under_way else failures.stop_probing())
            await cancel_all([reader])
            failures.fatal_error = failures.fatal_error or result_of(reader).error
            while self._under_way:
                await self._wait(None)
            await self._finish(failures.stop_probing())
        finally:
            await self._cancel(reader)
            if self._progress:
                self._progress.close()
        if failures.fatal_error:
            if ours := library_error_in(failures.fatal_error):
                unfinished = sorted(map(_work_so_far, (*failures.held, *failures.over_budget)))
                ours.metadata["interrupted"] = (*unfinished, *self._unstarted)
            raise failures.fatal_error

    @property
    def _under_way(self) -> int:
        return len(self._running) + len(self._suspended)

    async def _cancel(self, reader: asyncio.Task[Any]) -> None:
        items = [item for item, _ in self._running.values()]
        try:
            await cancel_all([reader, *self._running])
        finally:
            by_number = {each.number: each for each in (*items, *self._suspended.take_all())}
            for line in (line for item in by_number.values() for line in item.calls.lines.values()):
                await line.leave()

    async def _start_items(self) -> None:
        async with contextlib.aclosing(_read(self._prompts)) as prompts:  # type: ignore[type-var]
            for index in itertools.count():
                await self._wait_for_room()
                if self._failures.fatal_error or (prompt := await anext(prompts, _END)) is _END:
                    return
                self._unstarted = ((index, None),)
                await self._wait_for_room(again=True)  # Much may have changed during the read.
                await CONTEXT.get().waits.wait_if_stopping()
                if self._failures.fatal_error:
                    return
                run = self._journal.prepare(prompt)
                self._unstarted = ()
                self._failures.before(index)
                is_extra = self._under_way - self._limit.taken >= MAX_WAITING_IN_MEMORY
                self._start(self._items.new_item(index, prompt, run, is_extra))

    async def _call(self, prompt: object) -> PatternResult[Any]:
        return refuse_empty_reply(await self._step(self._provider, prompt))

    def _start(self, item: Item) -> None:
        task = self._items.start(item, self._run_item, permit := BranchPermit(self._limit))
        task.add_done_callback(self._ended)
        self._running[task] = item, permit

    async def _wait_for_room(self, *, again: bool = False) -> None:
        if self._items.is_guessing and self._running and not (again or self._limit.has_waited):
            await self._wait(0.001)  # Let the first item show what a call may cost.
        while (running := self._under_way) and not self._failures.fatal_error:
            if not self._limit.has_room(running) or self._failures.held:
                await self._wait(None)
            elif self._limit.has_waited:  # A round takes hours, so it gets all that fits.
                if again or not self._state.rounds.is_full:
                    return
                await self._wait(_ROOM_SECONDS)
            elif again or self._items.has_room(running):
                return
            else:
                await self._wait(None)

    async def _wait(self, seconds: float | None) -> bool:
        """Wait for a task to end. False if none did in time."""
        while self._limit.taken < self._limit.most and (item := self._suspended.take_ready()):
            self._start(item)
        self._changed.clear()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                return await self._changed.wait()
        return False

    def _ended(self, task: asyncio.Task[TaskResult[None]]) -> None:
        if task in self._running:
            self._running.pop(task)[1].close()
        # Such as an error from the input. What is running is paid for, and still finishes.
        self._failures.fatal_error = self._failures.fatal_error or result_of(task).error
        self._changed.set()

    async def _run_item(self, item: Item) -> None:
        result = error = None
        try:
            result = await item.run()
        except Suspended:
            self._suspended.add(item)
            return
        except Exception as failure:
            error = library_error_in(failure) or failure
        self._items.note_cost(item.scope)
        outcome = Outcome(item.number, item.prompt, result, error, cost=item.scope.usage)
        self._failures.is_slow = self._limit.has_waited
        await self._finish(self._failures.after(outcome, item.calls, self._state.has_given_up))

    async def _finish(self, outcomes: list[Outcome[Any]]) -> None:
        for outcome in outcomes:
            self.counts["succeeded" if outcome.ok else "failed"] += 1
            if self._progress:
                self._progress.advance(outcome.ok)
            await self._deliver(outcome)


def _work_so_far(outcome: Outcome[Any]) -> tuple[int, object]:
    """An unfinished item's index, and its work so far."""
    return outcome.index, getattr(outcome.error, "partial", None)


async def _read(prompts: Prompts) -> AsyncIterator[Any]:
    if isinstance(prompts, AsyncIterable):
        async for prompt in prompts:
            yield prompt
    else:
        for prompt in prompts:
            yield prompt


class SuspendedItems:
    """It calls `on_ready` each time that an item can go on."""

    def __init__(self, on_ready: Callable[[], None]) -> None:
        self._on_ready = on_ready
        self._waiting: dict[int, Item] = {}
        self._ready: deque[Item] = deque()

    def __len__(self) -> int:
        return len(self._waiting) + len(self._ready)

    def add(self, item: Item) -> None:
        item.calls.may_suspend, item.calls.ended = False, 0
        self._waiting[item.number] = item
        self._check(item)

    def take_ready(self) -> Item | None:
        return self._ready.popleft() if self._ready else None

    def take_all(self) -> list[Item]:
        items = [*self._waiting.values(), *self._ready]
        self._waiting, self._ready = {}, deque()
        return items

    def _check(self, item: Item) -> None:
        if line := next((each for each in item.calls.lines.values() if each.holder), None):
            line.on_ready = functools.partial(self._check, item)
        elif self._waiting.pop(item.number, None):
            self._ready.append(item)
            self._on_ready()
