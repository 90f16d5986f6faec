"""One step, over many prompts."""

from collections.abc import Callable
from typing import Any, Literal, Self, Unpack

from ...engine.channel import ChannelReader
from ...types import Outcome, PatternResult, TokenUsage
from .._binding import Step
from .._run import CommonOptions, PatternRun, lists_options
from .._steps import T
from ..complete import complete
from ._runner import BatchOptions, BatchRunner, Prompts, Providers, each_provider

_COMPLETE: Step[Any] = complete


@lists_options
async def batch(
    provider: Providers,
    prompts: Prompts,
    step: Step[T] = _COMPLETE,
    *,
    max_concurrency: int = 32,
    on_error: Literal["keep", "raise"] = "keep",
    progress: bool = False,
    item_id: Callable[[Any], object] | None = None,
    max_outage: float | None = 1800,
    temperature: float | None = None,
    **options: Unpack[CommonOptions],
) -> PatternResult[tuple[Outcome[T], ...]]:
    """Run a step on each prompt, and return every item's `Outcome` in input order.

    One item's failure is that item's outcome. An error that all would get, such as a bad key
    or a spent budget, stops the run once the items under way have ended. Fewer items run at once
    as a budget nears its end, so that few are left half done.

    Args:
        provider: Given to the step. For `cascade`, it is the list of providers.
        prompts: A sync or async iterable. Each item goes to the step as it is. `batch_sync` reads
            it on another thread, so turn a database cursor into a list first.
        step: Any `async (provider, prompt) -> PatternResult`.
        max_concurrency: The most items under way at once. Above 1, those that wait for a vendor
            batch do not count.
        on_error: `"raise"` stops the run at any item's failure.
        progress: Show done, failed, rate, spend, the projected total, time left and any open
            vendor batches.
        item_id: Gives the str or number by which a journal knows an item. By default that is its
            whole content, so that after any change its tools run again. Equal requests replay.
        max_outage: For how many seconds to wait for a provider that has stopped answering, under
            the default `retry`. `None` is no limit.
        temperature: Given to the step if it takes it.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        The outcomes. Its metadata holds `succeeded`, `failed` and `termination_reason`.

    Raises:
        BudgetExhaustedError: The budget ran out. As with any error that stops the run, `partial`
            holds the finished outcomes, and `metadata["interrupted"]` the index and the work so
            far of each item that was not finished.
        JournalError: The journal cannot be written, or a strict replay missed.
        PermanentError: The vendor rejects every item, as it does with a bad key.
        PatternError: The step has failed on every item so far.
        ProviderError: An outage lasted longer than `max_outage`.
        ValueError: A budget cannot hold, since the calls have no known price or no bound.
    """
    run = PatternRun("batch", *each_provider(provider), temperature=temperature, **options)
    how = BatchOptions(max_concurrency, on_error, progress, item_id, max_outage)
    runner = BatchRunner(run, provider, prompts, step, how)
    outcomes: list[Outcome[T]] = []

    async def keep(outcome: Outcome[T]) -> None:
        outcomes.append(outcome)

    def in_order() -> tuple[Outcome[T], ...]:
        return tuple(sorted(outcomes, key=lambda outcome: outcome.index))

    async with run:
        run.partial = in_order
        await runner.work(keep)
        return run.result(in_order(), **runner.counts)


class BatchStream(ChannelReader[Outcome[T]]):
    """The outcomes of `iter_batch`. Leaving its block early cancels the items under way.

    Outcomes that had finished and were not yet read can still be iterated over afterwards.
    """

    def __init__(self, bulk: BatchRunner) -> None:
        super().__init__()
        self._runner = bulk

    @property
    def usage(self) -> TokenUsage:
        """Everything spent so far."""
        return self._runner.run.cost

    async def _produce(self) -> None:
        async with self._runner.run as run:
            run.partial = tuple  # Every finished outcome has been yielded.
            await self._runner.work(self._channel.put)

    async def __aenter__(self) -> Self:
        self._channel.open(self._produce, holds_reservations=False)
        return self

    async def __anext__(self) -> Outcome[T]:
        if self._channel.is_drained:
            raise StopAsyncIteration
        return await self._channel.get()


@lists_options
def iter_batch(
    provider: Providers,
    prompts: Prompts,
    step: Step[T] = _COMPLETE,
    *,
    max_concurrency: int = 32,
    on_error: Literal["keep", "raise"] = "keep",
    progress: bool = False,
    item_id: Callable[[Any], object] | None = None,
    max_outage: float | None = 1800,
    temperature: float | None = None,
    **options: Unpack[CommonOptions],
) -> BatchStream[T]:
    """`batch`, yielding each `Outcome` as it ends. Use it with `async with`.

    It takes the same arguments, reads its input lazily, and runs in constant memory. An error that
    stops the run is raised where you iterate, after the finished outcomes.
    """
    run = PatternRun("batch", *each_provider(provider), temperature=temperature, **options)
    how = BatchOptions(max_concurrency, on_error, progress, item_id, max_outage)
    runner = BatchRunner(run, provider, prompts, step, how)
    return BatchStream(runner)
