"""Sending a table's prompts as batches, or taking only the answers that a journal has."""

import contextlib
import functools
import itertools
import sys
from array import array
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from typing import Any, NamedTuple, Self

from ..engine.scope import CONTEXT
from ..errors import LLMError, PatternError
from ..journal import journal_in
from ..journal.actions import NotRecorded, only_recorded
from ..journal.item_digests import ItemDigests
from ..journal.items import which_have_records
from ..journal.spend import total
from ..patterns._binding import Step
from ..patterns._run import PatternRun
from ..patterns.batch._progress import Progress
from ..patterns.batch._runner import BatchOptions, BatchRunner, Providers
from ..types import Outcome, PatternResult
from ..vendor_batches.records import BatchRecord

Keep = Callable[[int, Outcome[Any]], None]  # It takes a prompt's index and its outcome.

_NO_ANSWER = object()
_AT_ONCE = 200


class Asker(NamedTuple):
    """How prompts are sent. Use it inside `run`."""

    run: PatternRun
    provider: Providers
    step: Step[Any]
    options: BatchOptions

    def check(self) -> None:
        """Raise now for an option that a batch would refuse."""
        BatchRunner(self.run, self.provider, (), self.step, self.options)

    async def ask(self, prompts: Iterable[Any], keep: Keep, *, has_succeeded: bool) -> None:
        async def deliver(outcome: Outcome[Any]) -> None:
            keep(outcome.index, outcome)

        options = self.options._replace(has_succeeded=has_succeeded)
        await BatchRunner(self.run, self.provider, prompts, self.step, options).work(deliver)

    @staticmethod
    def has_records() -> bool:
        session = journal_in()
        return bool(
            session and (total(session.store.spent).confirmed.calls or session.store.batches)
        )

    async def replay(
        self,
        prompts: Iterable[Any],
        select: Callable[[Sequence[int]], Iterable[Any]],
        keep: Keep,
        most: int | None = None,
    ) -> None:
        """Take the answers that the journal has. `select` gives the prompts at some indexes."""
        found = array("i")
        async with contextlib.aclosing(_find_recorded(prompts)) as indexes:
            async for index in indexes:
                found.append(index)
                if len(found) == most:
                    break

        def keep_answer(index: int, outcome: Outcome[Any]) -> None:
            if outcome.result and outcome.result.value is not _NO_ANSWER:
                keep(found[index], outcome)

        options = self.options._replace(on_error="keep", progress=False)
        quiet = self._replace(step=_replay_only(self.step), options=options)
        await quiet.ask(select(found), keep_answer, has_succeeded=False)

    def report(self, text: str) -> None:
        """A line above the progress bar, if there is one."""
        if self.options.progress:
            from tqdm import tqdm

            tqdm.write(text, file=sys.stderr)

    def in_rounds(self) -> Self:
        """Each batch's bar is cleared when it ends, and does not take its cost for the job's."""
        if not (bar := self.options.progress):
            return self
        make = bar if callable(bar) else functools.partial(Progress, leave=False)

        def for_round(count: int, describe: Callable[[int | None], str]) -> Progress:
            return make(count, lambda _: describe(None))

        return self._replace(options=self.options._replace(progress=for_round))


async def _find_recorded(prompts: Iterable[object]) -> AsyncGenerator[int, None]:
    """The index of each prompt that a batch here has had before, with whichever model."""
    session, parent = journal_in(), CONTEXT.get().place.path
    if not (session and Asker.has_records()):
        return
    in_open_batches = {
        line["path"].removeprefix(parent).split("/")[1]
        for batch in list(session.store.batches.values())
        for line in await BatchRecord(session, batch).read_stored_lines()
        if line["path"].startswith(f"{parent}/")
    }
    digests = ItemDigests()
    branches = enumerate(f"{digests.of(each)}.0" for each in prompts)
    while some := list(itertools.islice(branches, _AT_ONCE)):
        found = await which_have_records(session, [f"{parent}/{branch}" for _, branch in some])
        for (index, branch), is_found in zip(some, found, strict=True):
            if is_found or branch in in_open_batches:
                yield index


def _replay_only(step: Step[Any]) -> Step[Any]:
    """`step`, whose value is `_NO_ANSWER` unless recorded replies lead it to an answer."""

    @functools.wraps(step)
    async def replay(provider: Any, prompt: Any, **options: Any) -> PatternResult[Any]:
        with (
            contextlib.suppress(NotRecorded, BaseExceptionGroup, PatternError, LLMError),
            only_recorded(),
        ):
            return await step(provider, prompt, **options)
        return PatternResult(_NO_ANSWER)

    return replay
