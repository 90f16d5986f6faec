"""A gate that asks someone before an action is taken, and denies when in doubt."""

from __future__ import annotations

import asyncio
import enum
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, Final, Literal, TypeAlias

from ._util.callbacks import call_off_loop
from ._util.checks import check_callable, check_number, check_type
from ._util.frozen import Frozen, read_only
from .engine.deltas import private_calls
from .errors import (
    ApprovalDeniedError,
    ApprovalPendingError,
    ApprovalTimeoutError,
    ExecutionKitError,
)
from .journal.actions import run_once
from .observability import logger


@dataclass(frozen=True, eq=False)
class ApprovalRequest(Frozen):
    """What a gate's callback is asked about.

    Attributes:
        action: The kind of action. For a tool, `"tool_call"`.
        subject: What it acts on. For a tool, its name.
        metadata: Details. For a tool, its `arguments` and `tool_call_id`. The arguments are
            validated JSON data, with numbers and bools as the tool will get them. An argument
            that is left to its default is absent.
        id: For a tool under a journal, text that is the same in every run, and differs between
            users, items and nodes. Otherwise it is `None`. Requests with different ids are unequal.
    """

    action: str
    subject: str
    metadata: Mapping[str, Any] = field(default_factory=dict)
    id: str | None = field(default=None, kw_only=True, repr=False)

    def __post_init__(self) -> None:
        self._set("metadata", read_only(self.metadata))

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ApprovalRequest):
            return NotImplemented
        if self.id and other.id and self.id != other.id:
            return False
        names = "action", "subject", "metadata"
        return all(getattr(self, name) == getattr(other, name) for name in names)

    def _showing(self, **details: Any) -> ApprovalRequest:
        """A copy with some metadata replaced. A journal knows the copy by the original metadata."""
        shown = ApprovalRequest(self.action, self.subject, {**self.metadata, **details})
        shown._set("_recorded", self.metadata)
        return shown


@dataclass(frozen=True)
class ApprovalDecision(Frozen):
    """A callback's answer. The model is shown the `reason` for a denial."""

    approved: bool
    reason: str = ""

    def __post_init__(self) -> None:
        check_type("approved", self.approved, bool, optional=False)

    def __bool__(self) -> bool:
        return self.approved


class Deferral(enum.Enum):
    DEFER = "DEFER"

    def __bool__(self) -> bool:
        return False

    def __repr__(self) -> str:
        return "DEFER"


DEFER: Final = Deferral.DEFER
"""What a gate's callback returns to decide later. The run then raises `ApprovalPendingError`."""

Answer: TypeAlias = bool | ApprovalDecision | Deferral

# What a callback that raised, or returned neither answer, stands for. It made no decision.
_RAISED, _UNCLEAR = ApprovalDecision(False, "the approval check failed"), ApprovalDecision(False)
_DEFERRED: list[bool | str] = [False, "", "deferred"]
_NO_DECISIONS = [False, _RAISED.reason], [False, "", "unclear"], _DEFERRED


class ApprovalGate:
    """Asks a callback before each tool call.

    Only `True` or an approving `ApprovalDecision` approves, and `DEFER` puts the decision off. Any
    other answer is a denial, and so is an exception, which is logged. The library's own errors,
    such as a spent budget, are raised.

    Args:
        callback: A sync or async function of an `ApprovalRequest`. A sync one runs in a thread,
            so it may block. It is called concurrently for the tool calls of one round, so hold a
            lock if it prompts on a terminal.
        timeout_seconds: How long to wait for each decision, or `None` for no limit.
        on_timeout: `"raise"` raises `ApprovalTimeoutError`; `"deny"` denies and goes on.
    """

    def __init__(
        self,
        callback: Callable[[ApprovalRequest], Answer | Awaitable[Answer]],
        *,
        timeout_seconds: float | None = None,
        on_timeout: Literal["raise", "deny"] = "raise",
    ) -> None:
        check_callable("callback", callback, optional=False)
        check_number("timeout_seconds", timeout_seconds, optional=True, exclusive=True)
        if on_timeout not in ("raise", "deny"):
            raise ValueError(f'on_timeout must be "raise" or "deny", not {on_timeout!r}.')
        self._callback = callback
        self._timeout_seconds = timeout_seconds
        self._on_timeout = on_timeout

    async def request(self, request: ApprovalRequest) -> ApprovalDecision:
        """Get the decision. Under a journal, one that was recorded is replayed.

        A callback that failed or deferred made no decision, and is asked again.

        Raises:
            ApprovalPendingError: The callback returned `DEFER`.
            ApprovalTimeoutError: None came in time, and `on_timeout` is `"raise"`.
        """

        async def decide() -> list[bool | str]:
            if (decision := await self._ask_in_time(request)) is DEFER:
                return _DEFERRED
            return [
                decision.approved,
                decision.reason,
                *(["unclear"] if decision is _UNCLEAR else []),
            ]

        details = request.action, getattr(request, "_recorded", request.metadata)
        answer = await run_once("approval", request.subject, details, decide, _NO_DECISIONS)
        if answer == _DEFERRED:
            message = f"{request.subject!r} waits for approval. Run again once it is decided."
            raise ApprovalPendingError(message, requests=[request])
        return ApprovalDecision(*answer[:2])

    async def require(self, request: ApprovalRequest) -> None:
        """Get approval, for a pattern that cannot go on without it.

        Raises:
            ApprovalDeniedError: It was denied.
            ApprovalPendingError: The callback returned `DEFER`.
            ApprovalTimeoutError: No decision came in time, and `on_timeout` is `"raise"`.
        """
        decision = await self.request(request)
        if not decision:
            reason = decision.reason or "no reason given"
            raise ApprovalDeniedError(f"{request.subject!r} was not approved: {reason}.")

    async def _ask_in_time(self, request: ApprovalRequest) -> ApprovalDecision | Deferral:
        try:
            async with asyncio.timeout(self._timeout_seconds):
                return await self._ask(request)
        except TimeoutError:
            if self._on_timeout == "deny":
                return ApprovalDecision(False, "no decision came in time")
            raise ApprovalTimeoutError(
                f"No decision on {request.subject!r} came in {self._timeout_seconds} seconds, so "
                'it was not run. Raise timeout_seconds, or set on_timeout="deny" to go on.'
            ) from None

    async def _ask(self, request: ApprovalRequest) -> ApprovalDecision | Deferral:
        try:
            with private_calls():
                answer = await call_off_loop(self._callback, request)
        except Exception as error:
            if isinstance(error, ApprovalDeniedError):
                return ApprovalDecision(False, str(error))
            if isinstance(error, ExecutionKitError):
                raise  # Such as a spent budget, in a callback that asks a model.
            logger.exception("An approval callback failed, so %r is denied.", request.subject)
            return _RAISED
        if isinstance(answer, ApprovalDecision | Deferral):
            return answer
        if isinstance(answer, bool):
            return ApprovalDecision(answer)
        logger.error("An approval callback returned %s; that denies.", type(answer).__name__)
        return _UNCLEAR


class AllGates(ApprovalGate):
    """Approves what each of several gates approves. A journal records that as one decision."""

    def __init__(self, gates: Sequence[ApprovalGate]) -> None:
        self._gates = gates

    async def _ask_in_time(self, request: ApprovalRequest) -> ApprovalDecision | Deferral:
        # A resume asks no gate, so those after one that defers must have their say now.
        result: ApprovalDecision | Deferral = ApprovalDecision(True)
        for gate in self._gates:
            if (decision := await gate._ask_in_time(request)) is DEFER:
                result = DEFER
            elif not decision:
                return decision
        return result
