"""Actions, such as tool runs and approvals, which a journal lets happen only once."""

import contextlib
from collections.abc import Awaitable, Callable, Sequence
from typing import Any, NoReturn

from .._amounts import LOCK
from ..engine.place import Origin
from ..engine.scope import CONTEXT, changed_context
from ..engine.stages import Order
from . import journal_in


def acting_on(reply: tuple[str, Origin | None] | None) -> contextlib.AbstractContextManager[None]:
    """Tie what is recorded inside to a reply's entry, so that it never replays after another."""
    if reply is None or journal_in() is None:
        return contextlib.nullcontext()
    key, origin = reply
    place = CONTEXT.get().place.branch(key)._replace(counts={}, origin=origin, reply=key)
    return changed_context(place=place)


def name_of_place() -> str | None:
    """Under a journal, a name for this branch and its caller that is the same in every run."""
    if journal_in(context := CONTEXT.get()) is None:
        return None
    from .format import digest

    return digest([context.place.path, context.place.names])


def next_note_name(kind: str, details: object, is_personal: bool) -> str | None:
    """Under a journal, a name for this caller's next note on `details`, the same in every run.

    A personal note gets none under a child Kit with no name, since another user might read it.
    """
    place, journal = CONTEXT.get().place, journal_in()
    if journal is None or (is_personal and place.in_unnamed_child):
        return None
    from .format import digest

    counts = journal.counts_at(place)
    name = digest([name_of_place(), kind, details])
    with LOCK:
        number = counts[place.path, name] = counts.get((place.path, name), -1) + 1
    return f"{kind} {digest([name, number])}"


class NotRecorded(BaseException):
    """Ends work at a call that would be sent. Work that handles its errors must not go on."""


def only_recorded() -> contextlib.AbstractContextManager[None]:
    """Inside, a call that the journal cannot replay raises `NotRecorded`."""

    def refuse(call: object, proceed: object) -> NoReturn:
        raise NotRecorded

    return changed_context(stages={**CONTEXT.get().stages, Order.NOT_RECORDED: refuse})


async def run_once(
    kind: str,
    name: str,
    details: object,
    act: Callable[[], Awaitable[Any]],
    no_results: Sequence[object] = (),
) -> Any:
    """What `act` returns, which must be JSON data. It comes from the journal if it is there.

    An action that never ended, or that returned any of `no_results`, is taken again.
    """
    if (journal := journal_in()) is None:
        return await act()
    from .action_record import Action

    return await Action(journal, kind, name, details).replay_or_take(act, no_results)
