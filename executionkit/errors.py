"""The library's errors. Each carries what had been spent, and what had been achieved."""

from collections.abc import Mapping, Sequence
from typing import Any

from ._util.frozen import picklable
from .types import TokenUsage

# A gateway stopped waiting. The model behind it may have gone on, and billed the call.
GATEWAY_TIMEOUTS = (504, 524, 598)


class ExecutionKitError(Exception):
    """Base of the library's errors.

    If `asyncio.timeout` ends a pattern, read `cost` and `partial` from the `TimeoutError`'s
    `__context__`.

    Attributes:
        cost: The whole cost of the pattern that the error left.
        metadata: Details. Where patterns nest, `inner_partials` holds the `partial` of each
            inner one, innermost first.
        partial: What the pattern had achieved, or `None`.
        tracker: The `CostTracker` that `cost` was read from, if `checked_complete` was given one.
        state: For a run that was resumed, or has a call that waits for approval, the JSON data to
            pass as `resume`. It replaces any earlier state of that run. Otherwise `None`.
    """

    tracker: Any = None
    state: dict[str, Any] | None = None

    def __init__(
        self,
        message: str,
        *,
        cost: TokenUsage | None = None,
        metadata: Mapping[str, Any] | None = None,
        partial: Any = None,
    ) -> None:
        super().__init__(message)
        self.cost = cost or TokenUsage()
        self.metadata = dict(metadata or {})
        self.partial = partial

    def __reduce__(self) -> tuple[Any, ...]:
        # A tracker and a shared budget belong to this process.
        state = {k: v for k, v in vars(self).items() if k not in ("tracker", "budget")}
        return type(self), self.args, picklable(state)


class LLMError(ExecutionKitError):
    """A provider failed.

    A provider that got part of a reply gives it as `partial`, an `LLMResponse`, so that its
    usage is charged.

    Attributes:
        status: The HTTP status with which the vendor rejected the request, if it did.
        retry_after: Seconds that the vendor asked us to wait, if it did.
    """

    def __init__(
        self,
        message: str,
        *,
        status: int | None = None,
        retry_after: float | None = None,
        cost: TokenUsage | None = None,
        metadata: Mapping[str, Any] | None = None,
        partial: Any = None,
    ) -> None:
        super().__init__(message, cost=cost, metadata=metadata, partial=partial)
        self.status = status
        self.retry_after = retry_after


class RateLimitError(LLMError):
    """The vendor asked for fewer requests. Retried by default."""


class ProviderError(LLMError):
    """A transient fault, such as a 5xx, a timeout or a cut connection. Retried by default.

    With no error `status`, or after a gateway's timeout such as a 504, the vendor may have billed
    the call, so its cost is unconfirmed.
    """


class PermanentError(LLMError):
    """The request failed, and sending it again cannot help.

    The causes include most 4xx statuses, an account with no credit, a spent daily quota, a
    redirect and an untrusted certificate.
    """


class ContextLengthError(PermanentError):
    """The prompt does not fit the model's context window."""


class RefusalError(PermanentError):
    """The model, or the vendor's filter, declined to answer."""


class PatternError(ExecutionKitError):
    """A pattern could not give an answer that can be trusted."""


class BudgetExhaustedError(PatternError):
    """A budget could not cover a call, or cut a reply short. Never retried.

    Attributes:
        budget: The `Budget` or `SharedBudget` that ran out. Its name is in `metadata["budget"]`.
    """

    def __init__(self, message: str, *, budget: object = None, **details: Any) -> None:
        super().__init__(message, **details)
        self.budget = budget


class ConsensusFailedError(PatternError):
    """A vote had no winner that can be trusted. `partial` holds the vote."""


class MaxIterationsError(PatternError):
    """A pattern ran out of rounds or repairs."""


class GuardrailError(PatternError):
    """A check refused a prompt or a value. A refused result is in `partial`.

    Its `metadata` holds `stage` (`"before"` or `"after"`), the name of the `check`, and the
    `reason` that it gave, if any.
    """


class ApprovalPendingError(ExecutionKitError):
    """A gate's callback returned `DEFER`. Store `state`, and resume once there are decisions.

    Attributes:
        requests: The `ApprovalRequest`s that wait. Each one's `metadata["tool_call_id"]` is its
            key in `decisions`.
    """

    def __init__(self, message: str, *, requests: Sequence[Any] = (), **details: Any) -> None:
        super().__init__(message, **details)
        self.requests = tuple(requests)


class ApprovalDeniedError(ExecutionKitError):
    """An approval gate refused an action."""


class ApprovalTimeoutError(ExecutionKitError):
    """An approval gate got no decision in time."""


class JournalError(ExecutionKitError):
    """A journal cannot be opened or written, or cannot replay what was asked of it."""


class ToolError(ExecutionKitError):
    """Raise this in a tool to show the model your message. Of other errors it sees the type."""


class NoReplyError(ToolError):
    """Internal. A tool's server was asked and gave no reply, so the tool may have run."""


class ResendError(ProviderError):
    """Internal. A provider will send the next request differently, and asks for another attempt.

    The engine makes it at once, and it uses up no retry.
    """


class FatalError(ExecutionKitError):
    """Internal. Every other call would fail in the same way, so a batch stops."""


class LedgerError(FatalError):
    """A ledger cannot be used, so no call was sent. It is never retried, and stops a batch."""


class UnknownCostError(FatalError, ValueError):
    """Internal. A budget cannot hold for any call like this one, which lacks a price or a bound."""
