"""Telling an item's own failure from one that every item of a batch would have."""

from collections import deque
from typing import Any

from ... import errors
from ...engine.scope import CONTEXT, Context
from ...types import Outcome
from ._calls import ItemCalls

_ACCOUNT_STATUSES = (401, 402, 404, 429)  # A bad key, no credit, no such model, no quota.
_REQUEST_STATUSES = (400, 413, 422)
_PROBES = 2
_STREAK = 10  # Failures in a row that look like an outage, or like a bug in the step.
_FIRST_FAILURES = 20  # A step that fails on the replies to this many first items never works.
_LOOK_AHEAD = 256  # Refused rows in a row after which a journal is taken to hold no more.


class FailureSorter:
    """An error that could be either is held while the next items run one at a time, as probes.

    If those fail in such a way too, the run stops. If not, the failure was the item's own.

    Attributes:
        fatal_error: The error that is to stop the run.
        held: Failed items that wait for the probes.
        over_budget: Items for which the budget ran out.
        is_slow: Whether a probe would take a vendor batch. Any success is then enough.
    """

    is_slow = False

    def __init__(self, raise_any: bool, resuming: bool, has_succeeded: bool) -> None:
        self.fatal_error: BaseException | None = None
        self.held: list[Outcome[Any]] = []
        self.over_budget: list[Outcome[Any]] = []
        self._raise_any, self._context = raise_any, CONTEXT.get()
        # Rows past a spent budget may be recorded, and cost nothing.
        self._look_ahead = _LOOK_AHEAD if resuming else 1
        self._successes, self._streak, self._failed_probes = int(has_succeeded), 0, 0
        self._ordinary: deque[object] = deque(maxlen=8)  # The last prompts that succeeded.
        self._ordinary_bounds: deque[int] = deque(maxlen=8)  # Format 1 stored none.
        self._refused_bounds: dict[int, int] = {}
        self._probe: int | None = None

    def before(self, index: int) -> None:
        """Note that an item is starting. While any is held, no other is running."""
        if self.held:
            self._probe = index

    def after(self, outcome: Outcome[Any], calls: ItemCalls, is_down: bool) -> list[Outcome[Any]]:
        """The outcomes that are now finished. `is_down` says that an outage has lasted too long."""
        error, probed = outcome.error, outcome.index == self._probe
        input_bound = calls.input_bound
        if error is None:
            self._successes, self._streak = self._successes + 1, 0
            self._ordinary.append(outcome.prompt)
            self._ordinary_bounds += [input_bound] if input_bound else []
            return [*self._release(), outcome] if probed or self.is_slow else [outcome]
        is_own = calls.has_own_fault and isinstance(error, errors.ProviderError)
        self._streak = 0 if is_own else self._streak + 1
        if shares_budget(self._context, error):
            self._refused_bounds[outcome.index] = input_bound
        if self._raise_any or is_fatal(error):
            self.held.append(outcome)
            self.fatal_error = self.fatal_error or error
        elif is_down:
            self.held.append(outcome)
            self._stop(error, "Every call has failed for longer than max_outage")
        elif shares_budget(self._context, error) and (self._successes or self._look_ahead > 1):
            return self._without_over_budget([outcome])
        elif self._may_be_fatal(error) and not (self.is_slow and self._successes):
            self.held.append(outcome)
            self._failed_probes += probed
            if self._failed_probes >= _PROBES:
                fate = "been refused" if shares_budget(self._context, error) else "failed"
                self._stop(error, f"{self._streak} items in a row have {fate}")
        else:
            return [*self._release(), outcome] if probed else [outcome]
        return []

    def stop_probing(self) -> list[Outcome[Any]]:
        """The input has ended or gone quiet, so decide on what is known."""
        held = [each.error for each in self.held]
        rejected = [error for error in held if isinstance(error, errors.PermanentError)]
        if len(rejected) > 1 and not self._successes:
            self.fatal_error = self.fatal_error or rejected[0]
        finished: list[Outcome[Any]] = []
        if not self.fatal_error:  # A large row may have been refused before any other ended.
            self.held, self.over_budget = [*self.over_budget, *self.held], []
            finished = self._release()
        if self.over_budget:
            self.fatal_error = self.fatal_error or self.over_budget[0].error
        return finished

    def _stop(self, error: Exception, why: str) -> None:
        if self.fatal_error is None:
            self.fatal_error = error
            error.add_note(f"{why}, so the batch stopped. Fix the cause above, and run it again.")

    def _release(self) -> list[Outcome[Any]]:
        held, self.held, self._failed_probes = self.held, [], 0
        return self._without_over_budget(held)

    def _without_over_budget(self, outcomes: list[Outcome[Any]]) -> list[Outcome[Any]]:
        finished: list[Outcome[Any]] = []
        for each in outcomes:
            refused = (
                each.error and shares_budget(self._context, each.error) and not self._is_large(each)
            )
            (self.over_budget if refused else finished).append(each)
            if not refused:
                self._refused_bounds.pop(each.index, None)
        if self.over_budget and max(self._streak, 1) >= self._look_ahead:
            self.fatal_error = self.fatal_error or self.over_budget[0].error
        return finished

    def _is_large(self, outcome: Outcome[Any]) -> bool:
        """Whether a budget may refuse this row and still cover ordinary ones.

        A row's text does not show the length of a file that it names, and its bound does.
        """
        size, usual = self._refused_bounds.get(outcome.index, 0), list(self._ordinary_bounds)
        if not (size and usual):
            size, usual = len(str(outcome.prompt)), [len(str(each)) for each in self._ordinary]
        return bool(usual) and size > 1000 + 4 * sum(usual) / len(usual)

    def _may_be_fatal(self, error: Exception) -> bool:
        if isinstance(error, errors.BudgetExhaustedError):
            return shares_budget(self._context, error)
        if isinstance(error, errors.ContextLengthError | errors.RefusalError):
            return False
        if isinstance(error, errors.PermanentError):
            return not (self._successes and error.status in _REQUEST_STATUSES)
        if isinstance(error, errors.PatternError):
            return not self._successes and self._streak >= _FIRST_FAILURES
        bug = not (self._successes or isinstance(error, errors.ExecutionKitError))
        return self._streak >= _STREAK and (
            bug or isinstance(error, errors.ProviderError | errors.RateLimitError)
        )


def shares_budget(context: Context, error: BaseException) -> bool:
    """Whether a budget ran out that is over all the items of a batch in `context`."""
    budgets = [*(cap.budget for cap in context.budgets.caps), *context.budgets.shared]
    if not isinstance(error, errors.BudgetExhaustedError) or "waited" in error.metadata:
        return False  # After `max_wait`, the budget may still have room for later items.
    return any(error.budget is each for each in budgets)


def is_from_replies(error: Exception) -> bool:
    """Whether other replies might have avoided it. A user's own parsing raises `ValueError`."""
    is_budget = isinstance(error, errors.BudgetExhaustedError | errors.UnknownCostError)
    return isinstance(error, errors.PatternError | ValueError) and not is_budget


def may_draw_anew(error: Exception) -> bool:
    """Whether a later run may replace the replies that led to it.

    A vote with no winner stands. Drawn until it had one, it would report chance as agreement.
    """
    stands = isinstance(error, errors.ConsensusFailedError) and "no_winner" in error.metadata
    return is_from_replies(error) and not stands


def is_fatal(error: Exception) -> bool:
    if isinstance(error, errors.JournalError):
        return "unfinished" not in error.metadata
    if isinstance(error, errors.FatalError):
        return True
    if isinstance(error, errors.ContextLengthError | errors.RefusalError):
        return False
    return isinstance(error, errors.PermanentError) and error.status in _ACCOUNT_STATUSES
