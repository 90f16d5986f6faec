"""The stages that a call passes through, and their order.

A stage is `async (value, proceed)`. It may change the value, await `proceed()` to run the stages
after it, and look at the result. It may also give a result of its own, and not proceed.
"""

import enum
import functools
from collections.abc import Awaitable, Callable, Mapping
from typing import TypeAlias, TypeVar

T = TypeVar("T")
R = TypeVar("R")

Proceed: TypeAlias = Callable[[], Awaitable[R]]
Stage: TypeAlias = Callable[[T, Proceed[R]], Awaitable[R]]


class Order(enum.IntEnum):
    """Outermost first. A call has only the stages that something has switched on."""

    # These run once for a call, and are given the `Call`.
    DRY_RUN = enum.auto()
    BATCH_ITEM = enum.auto()
    JOURNAL = enum.auto()
    NOT_RECORDED = enum.auto()
    # These run once for each attempt, inside the retry loop, and are given its `Plan`.
    CACHE_MARKS = enum.auto()
    WORST_CASE = enum.auto()
    ITEM_LIMITS = enum.auto()
    ATTEMPT = enum.auto()


def run_stages(
    stages: Mapping[Order, Stage[T, R]], value: T, last: Callable[[T], Awaitable[R]]
) -> Awaitable[R]:
    if not stages:
        return last(value)
    proceed: Proceed[R] = functools.partial(last, value)
    for order in sorted(stages, reverse=True):
        proceed = functools.partial(stages[order], value, proceed)
    return proceed()
