"""What the planning patterns share: reading their items, and running some through `batch`."""

import dataclasses
from collections.abc import AsyncIterable, Awaitable, Iterable, Sequence
from typing import TYPE_CHECKING, Any

from .._amounts import Charge
from ..engine.scope import CONTEXT, changed_context
from ..engine.tasks import keep_partial
from ..errors import ExecutionKitError
from ..patterns.batch._failures import shares_budget
from ..types import Outcome, PatternResult, TokenUsage

if TYPE_CHECKING:
    from ..tables._rows import RowJob

Outcomes = tuple[Outcome[Any], ...]


async def read_all(items: Iterable[Any] | AsyncIterable[Any]) -> list[Any]:
    if isinstance(items, AsyncIterable):
        return [each async for each in items]
    return list(items)


def read_table(
    table: object, template: Any, step: Any, choice: dict[str, Any], **arguments: Any
) -> tuple["RowJob", list[Any]]:
    """The job that `map_rows` would make of these arguments, and the prompts that it would send."""
    from ..tables._frames import open_frame
    from ..tables._labelling import Choice, Labelling
    from ..tables._rows import RowJob, columns_of, read_rows

    frame = open_frame(table)
    columns = columns_of(table, frame, template, arguments.get("known"))
    rows = read_rows(job := RowJob(template, columns, step, **arguments), frame)
    return job, list(Labelling(job, lambda: rows, Choice(**choice)).prompts())


def refuse_table_arguments(prompts: object, votes: int = 1, **others: object) -> None:
    """For a call with no template."""
    given = [name for name, each in others.items() if each is not None] + ["votes"] * (votes != 1)
    if given or hasattr(prompts, "columns"):
        raise TypeError(
            f"{given[0] if given else 'A table'} needs a template. Pass the table, and then a "
            'template such as "{text}". For prompts, pass one column.'
        )


def choose(total: int, count: int, seed: int) -> list[int]:
    """Up to `count` indexes, in order. A larger count keeps those of a smaller one.

    All are random but the first, which shows a journal at once that the job is the pilot's.
    """
    import random

    # Unlike `sample` and `shuffle`, `random` gives the same numbers in every version of Python.
    draw = random.Random(seed).random
    return [0, *sorted(sorted(range(1, total), key=lambda _: draw())[: count - 1])]


async def run_pilot(
    pending: Awaitable[PatternResult[Outcomes]], indexes: Sequence[int]
) -> Outcomes:
    """The outcomes of a batch over the items at `indexes`, numbered as in the whole input."""

    def renumbered(outcomes: Outcomes) -> Outcomes:
        return tuple(dataclasses.replace(each, index=indexes[each.index]) for each in outcomes)

    try:
        with changed_context(place=CONTEXT.get().place._replace(is_pilot=True)):
            outcomes = renumbered((await pending).value)
    except BaseException as error:
        if finished := finished_before(error):
            vars(error)["partial"] = renumbered(finished)
        if isinstance(error, ExecutionKitError) and (cut := error.metadata.get("interrupted")):
            error.metadata["interrupted"] = tuple((indexes[index], work) for index, work in cut)
        raise
    raise_if_over_budget(outcomes)
    return outcomes


def finished_before(error: BaseException) -> Outcomes:
    """The outcomes on an error that stopped a batch. A user's error may have its own `partial`."""
    found = getattr(error, "partial", None)
    is_ours = isinstance(found, tuple) and all(isinstance(each, Outcome) for each in found)
    return tuple(found or ()) if is_ours else ()


def raise_if_over_budget(outcomes: Outcomes) -> None:
    """A batch goes on past a large item that its budget refuses. A measurement would be wrong."""
    for each in outcomes:
        if each.error and shares_budget(CONTEXT.get(), each.error):
            keep_partial(each.error, tuple(other for other in outcomes if other is not each))
            raise each.error


def dollars(usage: TokenUsage) -> float | None:
    """Spend as a budget counts it, with the unconfirmed part. `None` if it has no price."""
    usd = Charge.of(usage).total().to_usage().usd
    return None if usd is None else float(usd)
