"""Taking the answers that a journal already has for some prompts, with no call."""

import contextlib
import functools
import itertools
from collections.abc import AsyncGenerator, Iterable
from typing import Any, NoReturn

from ..engine.scope import CONTEXT, changed_context
from ..engine.stages import Order
from ..errors import LLMError, PatternError
from ..journal import journal_in
from ..journal.item_digests import ItemDigests
from ..journal.items import which_have_records
from ..journal.spend import total
from ..patterns._binding import Step
from ..types import PatternResult
from ..vendor_batches.records import BatchRecord

NO_ANSWER = object()
_AT_ONCE = 200


class _NotRecorded(BaseException):
    """Ends a step at a call that would be sent. A step that handles its errors must not go on."""


async def find_recorded(prompts: Iterable[object]) -> AsyncGenerator[int, None]:
    """The index of each prompt that a batch here has had before, with whichever model."""
    session, parent = journal_in(), CONTEXT.get().place.path
    if not (session and (total(session.store.spent).confirmed.calls or session.store.batches)):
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


def replay_only(step: Step[Any]) -> Step[Any]:
    """`step`, whose value is `NO_ANSWER` unless recorded replies lead it to an answer."""

    def refuse(call: object, proceed: object) -> NoReturn:
        raise _NotRecorded

    @functools.wraps(step)
    async def replay(provider: Any, prompt: Any, **options: Any) -> PatternResult[Any]:
        with (
            contextlib.suppress(_NotRecorded, BaseExceptionGroup, PatternError, LLMError),
            changed_context(stages={**CONTEXT.get().stages, Order.NOT_RECORDED: refuse}),
        ):
            return await step(provider, prompt, **options)
        return PatternResult(NO_ANSWER)

    return replay
