"""Comparing candidates on labelled prompts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias, Unpack

from .._util.checks import check_callable, check_many
from ..engine.scope import CONTEXT, Scope, changed_context
from ..engine.tasks import library_error_in
from ..patterns._binding import Step, fixed_arguments
from ..patterns._branches import run_branches
from ..patterns._run import CommonOptions, PatternRun, lists_options
from ..patterns._steps import only_step
from ..patterns.batch import batch
from ..patterns.batch._failures import is_fatal, is_from_replies
from ..patterns.batch._runner import Prompts, Providers, check_step_takes, each_provider
from ..provider import LLMProvider
from ..types import Outcome, PatternResult
from ._evaluation import CandidateReport, Evaluation, GradedItem
from ._pilot import finished_before, raise_if_over_budget, read_all

if TYPE_CHECKING:
    from ._grading import Grader

Labelled: TypeAlias = tuple[int, Any, Any]  # An item's index, prompt and expected value.


@lists_options
async def evaluate(
    candidates: Mapping[str, tuple[Providers, Step[Any]]],
    prompts: Prompts,
    expected: Iterable[Any],
    *,
    key: Callable[[Any], object] | None = None,
    scorer: Callable[[Any, Any], object] | None = None,
    temperature: float | None = None,
    **options: Unpack[CommonOptions],
) -> PatternResult[Evaluation]:
    """Run each candidate on labelled prompts, and report its accuracy and its cost.

    Each candidate runs as a `batch` of its own, and all run at once. An item that raises, or whose
    answer is `None` or empty, is wrong. A journal knows a candidate by its name.

    Args:
        candidates: `{name: (provider, step)}`. For `cascade`, the provider is a list.
        prompts: A sync or async iterable.
        expected: The right answer to each prompt.
        key: Reads the answer in a candidate's value, and in an expected value that it can read.
            With no key, text is compared as in `consensus`, and other values as data. With no key
            and no scorer, a vote is graded by its own key.
        scorer: A sync or async `(answer, expected)` that takes the place of the comparison. It
            returns whether the answer is right, or a score from 0 to 1.
        temperature: Given to each step that takes it.
        **options: `system`, `max_tokens`, `settings`, `max_cost`, `retry` and `trace`.

    Returns:
        A mapping from each name to its report, which has `accuracy`, `low`, `high`, `usd`, `usage`,
            `items` and `wrong`. `low` and `high` are a 95% Wilson interval. `usd` is for one item,
            without the scorer's calls. Each item in `wrong` has `position`, `prompt`, `expected`,
            `value`, `answer`, `score`, `error` and `cost`. The mapping prints as a table, and a
            notebook also draws a chart. Its metadata holds `termination_reason`.

    Raises:
        ExecutionKitError: As from `batch`. `partial` holds the reports on the finished items.
        ValueError: `prompts` and `expected` differ in length, or a label is missing.
    """
    from ._grading import Grader

    check_many("prompts", prompts)
    check_many("expected", expected)
    check_callable("scorer", scorer)
    grader = Grader(key, scorer)
    run = PatternRun("evaluate", *_providers_of(candidates), temperature=temperature, **options)

    def grader_for(step: Step[Any]) -> Grader:
        own = fixed_arguments(step).get("key")
        return Grader(own, None) if callable(own) and not (key or scorer) else grader

    trials = {n: _Trial(run, n, *pair, grader_for(pair[1])) for n, pair in candidates.items()}
    items = _pair_up(await read_all(prompts), await read_all(expected), grader)

    def so_far() -> Evaluation:
        graded = {name: trial.graded for name, trial in trials.items()}
        return Evaluation({name: CandidateReport.of(each) for name, each in graded.items() if each})

    async with run:
        run.partial = so_far
        await run_branches([each.prepare(items) for each in trials.values()], len(trials), [])
        return run.result(so_far())


class _Trial:
    """One candidate's batch."""

    def __init__(
        self, run: PatternRun, name: str, provider: Providers, step: Step[Any], grader: Grader
    ) -> None:
        self._step: Step[Any] = only_step(run, step, f"The step of {name!r}")
        check_step_takes(step, provider)
        self._name, self._provider, self._grader = name, provider, grader
        self.graded: list[GradedItem] = []

    def prepare(self, items: Sequence[Labelled]) -> Callable[[], Any]:
        """A journal knows a candidate by its name, and an item by its prompt alone.

        So candidates can be added or reordered, and labels corrected, at no cost.
        """
        from ..journal.format import digest
        from ..journal.item_digests import ItemDigests

        place, digests = (
            CONTEXT.get().place.branch(digest({"candidate": self._name})),
            ItemDigests(),
        )

        def item_id(item: Labelled) -> str:
            return digests.of(item[1])

        async def run() -> None:
            try:
                with changed_context(place=place):
                    result = await batch(self._provider, items, self._grade, item_id=item_id)
            except BaseException as error:
                self.graded = list(map(_graded, finished_before(error)))
                error.add_note(f"The candidate was {self._name!r}.")
                raise
            self.graded = list(map(_graded, result.value))
            raise_if_over_budget(result.value)

        return run

    async def _grade(self, target: Providers, item: Labelled) -> PatternResult[GradedItem]:
        """A bad reply is a result here. A batch would draw it anew, and flatter the candidate."""
        _, prompt, expected = item
        value = answer = error = None
        score, spend = 0.0, Scope()
        try:
            with spend:
                value = (await self._step(target, prompt)).value
            answer = await self._grader.read(value)
            score = await self._grader.score(answer, expected)
        except Exception as failure:
            error = library_error_in(failure) or failure
            if is_fatal(error) or not (spend.usage.llm_calls and is_from_replies(error)):
                raise
        return PatternResult(GradedItem(*item, value, answer, score, error, spend.usage))


def _graded(outcome: Outcome[GradedItem]) -> GradedItem:
    if outcome.result:
        return outcome.result.value
    index, prompt, expected = outcome.prompt
    return GradedItem(index, prompt, expected, None, None, 0.0, outcome.error, outcome.cost)


def _providers_of(candidates: object) -> list[LLMProvider]:
    form = 'such as {"small": (provider, complete)}'
    if not isinstance(candidates, Mapping):
        raise TypeError(f"candidates must be a dict, {form}, not {type(candidates).__name__}.")
    if not candidates:
        raise ValueError(f"candidates is empty. Give at least one, {form}.")
    for name, pair in candidates.items():
        if not (isinstance(name, str) and isinstance(pair, tuple | list) and len(pair) == 2):
            raise TypeError(f"The candidate {name!r} needs a name and a (provider, step), {form}.")
    return [each for provider, _ in candidates.values() for each in each_provider(provider)]


def _pair_up(prompts: Sequence[Any], expected: Sequence[Any], grader: Grader) -> list[Labelled]:
    if len(prompts) != len(expected):
        raise ValueError(
            f"There are {len(prompts):,} prompts and {len(expected):,} expected values. Give one "
            "for each prompt, in the same order."
        )
    if not prompts:
        raise ValueError("prompts is empty, so there is nothing to measure. Give at least one.")
    for index, each in enumerate(expected):
        grader.check_expected(index, each)
    return list(zip(range(len(prompts)), prompts, expected, strict=True))
