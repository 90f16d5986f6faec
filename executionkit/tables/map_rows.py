"""One prompt for each row of a table, with the answers as new columns."""

import asyncio
from collections.abc import Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from ..patterns._binding import Step
from ..patterns._run import CommonOptions, PatternRun, lists_options
from ..patterns.batch._runner import BatchOptions, Providers, each_provider
from ..types import PatternResult

if TYPE_CHECKING:
    from ._asking import Asker
    from ._labelling import Labelling
    from .learn.learner import Learner

Table = TypeVar("Table")


@lists_options
async def map_rows(
    provider: Providers,
    table: Table,
    template: str,
    step: Step[Any] | None = None,
    *,
    labels: Iterable[object] | Mapping[Any, str] | None = None,
    schema: object = None,
    votes: int = 1,
    known: Hashable | None = None,
    sample: int | None = None,
    explode: str | None = None,
    agreement: float | None = None,
    confidence: float = 0.95,
    seed: int = 0,
    max_concurrency: int = 32,
    on_error: Literal["keep", "raise"] = "keep",
    progress: bool = False,
    max_outage: float | None = 1800,
    temperature: float | None = None,
    **options: Unpack[CommonOptions],
) -> PatternResult[Table]:
    """Ask about each row of a table, and return a copy of the table with the answers.

    The rows run as a `batch`, with one call each by default. A row that fails has its reason in
    the column `error`, and an empty reply is a failure. A row is not sent if every cell that the
    template names is empty. With labels or a schema, equal prompts are asked once, unless there is
    a vote, a step or a temperature above 0.

    Args:
        provider: Takes the calls. For `cascade`, it is the list of providers.
        table: A pandas or Polars frame, an Arrow table or a list of dicts. Polars and Arrow need
            the `tables` extra. A Polars `LazyFrame` is collected, and is returned lazy.
        template: `{column}` stands for the row's cell, which may be an `Image` or a `Document`.
            A named pandas index counts as a column. A missing value is empty text, `3.0` is `3`,
            and a list or a dict is JSON. Other braces are plain text, and doubling a brace does
            not escape it. `system` is not filled in.
        step: Any `async (provider, prompt) -> PatternResult`, to answer each row's prompt. It is
            given `schema`, and the labels at the end of its prompt. If it takes a `key` and has
            none, it gets a key that reads the labels or the schema.
        labels: The answers to choose from: text, numbers, bools or an enum. A dict gives each
            label a description. A reply that gives no label, or several, fails its row.
        schema: A type or a JSON Schema. Each field of an object gets a column, a computed one too.
            If the schema allows extra fields, the column `extra` holds them.
        votes: Above 1, the most samples to draw for a row. The vote stops once its winner is
            clear. The row fails on a tie, or if the winner has no more votes than there are
            abstentions. With a schema, free text and numbers such as `confidence` are not voted
            on, unless the schema has no other field. List order matters.
        known: A column. A row with a value there keeps it as its answer, and is not asked.
        sample: Ask about this many random rows, and return only those. A larger sample has the
            rows of a smaller one.
        explode: A list in the schema. Each of its items gets a row, and each of an item's fields
            a column. `usd` is on the first of those rows. A row with an empty list stays.
        agreement: Ask the model about only the hard rows, and label the others with a local
            classifier. At least this share of the labels are then those that the model would have
            given. It needs `labels`, and the `learn` extra.
        confidence: How sure that guarantee is.
        seed: Decides which rows are drawn.
        max_concurrency: The most rows under way at once, as in `batch`.
        on_error: `"raise"` stops the run at any row's failure.
        progress: Show a progress bar, as in `batch`.
        max_outage: For how many seconds to wait for a provider that has stopped answering.
        temperature: Given to the step if it takes it. `None` is 0.9 in a vote, 0 for labels or a
            schema, and otherwise the provider's default.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        The same kind of table, with the same index. Its new columns are `answer` or the schema's
            fields, `source` with `known` or `agreement`, and then `agreement`, `usd` and `error`.
            A name that is taken gets a suffix, as in `answer_2`. Its metadata holds `columns` (the
            new names, in order), `asked` (the rows that the model answered), `succeeded`, `failed`,
            `skipped` and `termination_reason`. With labels, `shares` maps each label to
            `(share, low, high)`, which is a 95% interval for the whole table under `sample`, and
            allows for the classifier's errors under `agreement`. With `agreement`, `summary` says
            what was saved and what is guaranteed.

            `usd` is what the row cost, even if it failed or was replayed. If equal rows shared a
            call, the first row has the cost. Columns have nullable types. In Polars and Arrow,
            nested values are JSON text, except for lists of text, numbers or bools.

    Raises:
        BudgetExhaustedError: The budget ran out. As with any error that stops the run, `partial`
            holds the whole table, with the new cells of unfinished rows empty.
        ExecutionKitError: Any other error that stops a `batch`.
        ValueError: A column is missing, or a known value is not a label. No call was made.
    """
    from ._asking import Asker
    from ._frames import NewColumn, open_frame
    from ._labelling import Choice, Labelling
    from ._rows import MODEL, RowJob, columns_of, read_rows

    run = PatternRun("map_rows", *each_provider(provider), temperature=temperature, **options)
    frame = open_frame(table)
    job = RowJob(
        template,
        columns_of(table, frame, template, known),
        step,
        labels=labels,
        schema=schema,
        votes=votes,
        known=known,
        explode=explode,
        system=options.get("system"),
    )
    rows, has_source = read_rows(job, frame), known is not None or agreement is not None
    labelling = Labelling(
        job, lambda: rows, Choice(sample, seed, not temperature, agreement, confidence)
    )
    columns = job.new_columns(has_source)
    how = BatchOptions(max_concurrency, on_error, progress, None, max_outage)
    asker = Asker(run, provider, job.step_for(provider), how)

    def result_table() -> Any:
        places: list[int] = []
        new = [NewColumn(name, kind, []) for name, kind in columns.items()]
        for at, cells in labelling.rows():
            for line in job.lay_out(cells, has_source):
                places.append(at)
                for column, cell in zip(new, line, strict=True):
                    column.cells.append(cell)
        is_same = labelling.is_whole and len(places) == len(rows)
        return frame.with_columns(new, None if is_same else places)

    result_table()  # A table that cannot take new columns must fail before anything is paid for.
    async with run:
        run.partial = result_table
        more: dict[str, Any] = {}
        if agreement is None:
            await labelling.run(asker)
        else:
            more["summary"] = await _learn(labelling, asker)
        tally = labelling.tally()
        more |= {"shares": tally.shares} if job.labels else {}
        return run.result(
            result_table(),
            columns=tuple(columns),
            asked=tally.sources[MODEL],
            succeeded=tally.sources.total(),
            failed=tally.failed,
            skipped=tally.skipped,
            **more,
        )


async def _learn(labelling: "Labelling", asker: "Asker") -> object:
    def load() -> "Learner":
        from .learn.learner import Learner

        return Learner(labelling, asker.report)

    learner = await asyncio.to_thread(load)
    await learner.run(asker)
    asker.report(str(summary := learner.summary()))
    return summary
