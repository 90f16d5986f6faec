"""Telling an item's own failure from one that dooms every item of a batch."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from ..errors import (
    BudgetExhaustedError,
    ContextLengthError,
    JournalError,
    PermanentError,
    RefusalError,
)
from ..types import Outcome

_ACCOUNT_STATUSES = (401, 402, 404, 429)  # A bad key, no credit, no such model, no quota.
_REQUEST_STATUSES = (400, 413, 422)
_PROBES = 2


class Triage:
    """An error that could be either is held while the next items run one at a time, as probes.

    If those fail in such a way too, the run is doomed. If not, the failure was the item's own.

    Attributes:
        doom: The error that is to stop the run.
        held: Failed items that are not yet called finished.
    """

    def __init__(self, raise_any: bool, shares_budget: Callable[[BaseException], bool]) -> None:
        self.doom: BaseException | None = None
        self.held: list[Outcome[Any]] = []
        self._raise_any, self._shares_budget = raise_any, shares_budget
        self._succeeded = False
        self._probe: int | None = None
        self._failed_probes = 0

    def before(self, index: int, prompt: object) -> None:
        """Hear that an item is about to start. With any held, nothing else is running."""
        if self.held:
            self._probe = index
            for each in self._over_budget():
                # Only an outsized row can be refused by a budget that still covers the next one.
                if len(str(each.prompt)) < 2 * len(str(prompt)):
                    self.doom = self.doom or each.error

    def after(self, outcome: Outcome[Any]) -> list[Outcome[Any]]:
        """The outcomes that are now finished."""
        error, probed = outcome.error, outcome.index == self._probe
        self._succeeded |= error is None
        if error and (self._raise_any or _dooms(error) or self._might_doom(error)):
            self.held.append(outcome)
            self._failed_probes += probed
            if self._raise_any or _dooms(error) or self._failed_probes >= _PROBES:
                self.doom = self.doom or error
            return []
        return [*self._release(), outcome] if probed else [outcome]

    def at_end(self) -> list[Outcome[Any]]:
        """The input has run out, so there is nothing left to probe with."""
        if over := self._over_budget():
            self.doom = self.doom or over[0].error
        elif len(self.held) > 1 and not self._succeeded:
            self.doom = self.doom or self.held[0].error
        return [] if self.doom else self._release()

    def _release(self) -> list[Outcome[Any]]:
        held, self.held, self._failed_probes = self.held, [], 0
        return held

    def _over_budget(self) -> list[Outcome[Any]]:
        return [each for each in self.held if isinstance(each.error, BudgetExhaustedError)]

    def _might_doom(self, error: Exception) -> bool:
        if isinstance(error, BudgetExhaustedError):
            return self._shares_budget(error)
        if isinstance(error, ContextLengthError | RefusalError):
            return False
        if isinstance(error, PermanentError):
            return not (self._succeeded and error.status in _REQUEST_STATUSES)
        return False


def _dooms(error: Exception) -> bool:
    if isinstance(error, JournalError):
        return "unfinished" not in error.metadata
    its_own = isinstance(error, ContextLengthError | RefusalError)
    return isinstance(error, PermanentError) and error.status in _ACCOUNT_STATUSES and not its_own
