"""Taking the answers that a journal already has for some prompts, with no call."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any, NoReturn

from ..engine.scope import CONTEXT, changed_context
from ..engine.stages import Order
from ..errors import LLMError, PatternError
from ..journal import journal_in
from ..journal.item_digests import ItemDigests
from ..journal.items import recorded_items
from ..patterns._binding import Step
from ..types import PatternResult
from ..vendor_batches.records import BatchRecord

NO_ANSWER = object()


class _NotRecorded(BaseException):
    """Ends a step at a call that would be sent. A step that handles its errors must not go on."""


async def may_be_recorded() -> Callable[[object], bool] | None:
    """A quick test of whether a batch here has had a prompt. `None` if it has had none."""
    if not (session := journal_in()):
        return None
    paths = [
        line["path"]
        for batch in list(session.store.batches.values())
        for line in await BatchRecord(session, batch).read_stored_lines()
    ]
    names, digests = await recorded_items(session, CONTEXT.get().place.path, paths), ItemDigests()
    return (lambda prompt: digests.of(prompt) in names) if names else None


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
