"""Join two tables, or find the duplicates in one, by meaning."""

import asyncio
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Literal, TypeVar, Unpack

from ..._util.checks import check_int
from ..._util.process import require_extra
from ...patterns._run import CommonOptions, PatternRun, lists_options
from ...patterns.batch._runner import BatchOptions
from ...provider import LLMProvider
from ...types import PatternResult
from ._missed import MOST_CANDIDATES
from ._question import DEFAULT_QUESTION, make_step

if TYPE_CHECKING:
    from .._frames import Frame
    from ._matching import Matching
    from ._texts import Texts

Table = TypeVar("Table")


@lists_options
async def match_rows(
    provider: LLMProvider,
    left: Table,
    right: object = None,
    *,
    on: str | int | Iterable[Hashable] | Mapping[Any, Any],
    question: str = DEFAULT_QUESTION,
    candidates: int = 10,
    seed: int = 0,
    max_concurrency: int = 32,
    on_error: Literal["keep", "raise"] = "keep",
    progress: bool = False,
    max_outage: float | None = 1800,
    temperature: float | None = 0.0,
    **options: Unpack[CommonOptions],
) -> PatternResult[Table]:
    """Find which rows of two tables are the same thing, or which rows of one are duplicates.

    A search on this machine finds each left row's nearest rows, and one call asks the model which
    of them match. A random sample of the rows is shown 90 more, to measure what the search misses.
    If that is over 2% of the matches, every row is shown more. It needs the `learn` extra.

    Args:
        provider: Takes the calls.
        left: A pandas or Polars frame, an Arrow table or a list of dicts.
        right: Another such table. With `None`, the rows of `left` are matched with each other.
        on: The columns that the model sees: a name, a list of them, or a dict from each left
            column to its right one. Rows that are equal in these are asked about once. A row with
            nothing in them is not sent, and has no match.
        question: What makes a match, as a question that is answered with yes or no.
        candidates: How many of its nearest rows each row is shown, at least. The limit is 1,000.
        seed: Decides which rows are in the sample.
        max_concurrency: The most calls under way at once, as in `batch`.
        on_error: `"raise"` stops the run at any row's failure.
        progress: Show each stage, with a progress bar.
        max_outage: For how many seconds to wait for a provider that has stopped answering.
        temperature: For each call.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        A table of `left`'s kind. With two tables, it is a left join: a row for each match, or one
            with empty right cells. A right column whose name is taken gets `_right`. With one
            table, it has a new column `group`, which is equal for duplicates. Both end with `usd`
            and `error`. A row with an error may have matches that are not shown. Its metadata holds
            `columns` (the new names, in order), `missed` (the share of matches that the search
            missed, as `(share, low, high)` with a 95% interval), `matched`, `unmatched`, `failed`
            and `skipped` (counts of left rows), `summary` and `termination_reason`.

    Raises:
        BudgetExhaustedError: The budget ran out. As with any error that stops the run, `partial`
            holds the whole table, and each unfinished row has an error.
        ExecutionKitError: Any other error that stops a `batch`.
        ValueError: A column is missing. No call was made.
    """
    from .._asking import Asker
    from .._frames import NewColumn, open_frame
    from .._rows import free_names
    from ._result import lines_of, right_names, summarize
    from ._texts import read_on

    run = PatternRun("match_rows", provider, temperature=temperature, **options)
    how = BatchOptions(max_concurrency, on_error, progress, None, max_outage)
    asker = Asker(run, provider, make_step(question), how)
    asker.check()
    check_search(candidates, seed)
    pairs = read_on(on, is_one_table=right is None)
    frame, other = open_frame(left, "left"), None if right is None else open_frame(right, "right")
    places = {name: at for at, name in enumerate(frame.columns)}
    # In the table's order, so that another order of `on` is the same job to a journal.
    names = list(zip(*sorted(pairs, key=lambda each: places.get(each[0], 0)), strict=True))
    own = _read(left, frame, names[0], "left table" if other else "table")
    others = _read(right, other, names[1], "right table") if other else own
    joined = right_names(other.columns, frame.columns) if other else []
    last = free_names(
        ["group"] * (not other) + ["usd", "error"], {*map(str, frame.columns), *joined}
    )

    def result_table() -> Any:
        lines = list(lines_of(matching))
        places, matches = [each.at for each in lines], [each.match for each in lines]
        usd, errors = [each.usd for each in lines], [each.error for each in lines]
        if other:
            new = [other.pick(at, matches, name, frame) for at, name in enumerate(joined)]
        else:
            new = [NewColumn(last[0], int, matches)]
        new += [NewColumn(last[-2], float, usd), NewColumn(last[-1], str, errors)]
        return frame.with_columns(new, None if len(places) == len(own.of_row) else places)

    async with run:
        matching = await asyncio.to_thread(
            new_matching, own, others, candidates, seed, asker.report
        )
        # A table that cannot take new columns, or repeat a row, must fail before anything is paid.
        result_table()
        frame.with_columns([], [0, 0] * bool(other and own.of_row))
        run.partial = result_table
        await matching.run(asker.in_rounds())
        asker.report(str(summary := summarize(matching)))
        return run.result(
            result_table(),
            columns=(*joined, *last),
            missed=summary.missed,
            matched=summary.matched,
            unmatched=summary.unmatched,
            failed=summary.failed,
            skipped=summary.empty,
            summary=summary,
        )


def check_search(candidates: int, seed: int) -> None:
    check_int("candidates", candidates, 1, MOST_CANDIDATES)
    check_int("seed", seed, 0)
    for module in "sklearn", "sparse_dot_topn", "onnxruntime", "tokenizers", "huggingface_hub":
        require_extra(module, "learn")


def new_matching(
    left: "Texts", right: "Texts", candidates: int, seed: int, report: Callable[[str], None]
) -> "Matching":
    """The first use takes a second or so, to import the libraries of the search."""
    from ._matching import Matching

    return Matching(left, right, candidates, seed, report)


def _read(table: object, frame: "Frame", names: tuple[Hashable, ...], role: str) -> "Texts":
    from ._texts import Texts, check_column

    if isinstance(table, list) and not table:  # It does not say what its columns are.
        return Texts(names, [])
    for name in names:
        check_column(name, frame.columns, role)
    try:
        return Texts(names, zip(*map(frame.read, names), strict=True))
    except ValueError as error:
        raise ValueError(f"In the {role}: {error}") from None
