"""What a tool loop has done so far. This is what a paused run stores of it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ..._pauses.state import record_of
from ...engine.messages import copy_messages
from ...engine.place import Origin

LOOP = "a tool loop"
COUNTS = (
    "rounds",
    "tool_calls_made",
    "rejected_tool_calls",
    "truncated_responses",
    "truncated_observations",
)


class Observation(NamedTuple):
    text: str
    status: str  # "ok", "error" or "timeout" if the tool ran; "rejected" or "denied" if not.
    files: Sequence[Mapping[str, Any]] = ()  # Content parts, which the text refers to by number.

    @property
    def ran(self) -> bool:
        return self.status not in ("rejected", "denied")

    @property
    def is_in_doubt(self) -> bool:
        return says_may_have_run(self.text)


def says_not_run(text: object) -> bool:
    return isinstance(text, str) and text.startswith(("Error: not run", "Denied: "))


def says_may_have_run(text: object) -> bool:
    return isinstance(text, str) and text.startswith("Error: ") and text.endswith(MAY_HAVE_RUN)


def rejected(why: str) -> Observation:
    return Observation(f"Error: {why}", "rejected")


# A transcript is read for this ending, so that it protects a conversation that was stored.
MAY_HAVE_RUN = " It may have run."
INTERRUPTED = Observation(
    f"Error: the run was interrupted, and this call may not have finished.{MAY_HAVE_RUN}", "error"
)
NOT_RUN = rejected("not run, since the run stopped before this call was approved or begun.")


@dataclass
class OpenCall:
    """A tool call of the round that is under way."""

    id: str
    name: str
    arguments: dict[str, Any]
    invalid_arguments: str | None
    has_begun: bool = False
    observation: Observation | None = None


@dataclass
class Trimming:
    """How much of the transcript is no longer sent. Counts leave out the system messages.

    Attributes:
        skipped: How many messages are behind the window.
        summary: The message that stands for them, if there is one.
        has_gap: Whether the summary, if any, leaves some of them out.
        is_unseen: Whether some of them were dropped while there was no summarizer.
        shortened: This many messages are in their short form. It is 0 until tokens make it so.
        density: The vendor's count of the last prompt, as a percentage of the estimate.
        overflow: The estimate for the last prompt that did not fit.
        summarizer_fits: The most to give the summarizer, once its prompt has not fitted.
    """

    skipped: int = 0
    summaries: int = 0
    summary: list[dict[str, Any]] = field(default_factory=list)
    has_gap: bool = False
    is_unseen: bool = False
    shortened: int = 0
    density: int = 100
    overflow: int | None = None
    summarizer_fits: int | None = None


@record_of(LOOP)
@dataclass
class LoopRecord:
    """One loop.

    Attributes:
        system: The `system` argument.
        head: The system messages that `messages` began with.
        messages: The transcript, without the results of `calls`.
        is_gated: Whether its tool calls need approval.
        recorded_as: Where a journal has the reply that made `calls`.
        pinned: The index of a message that is always sent, besides the task.
        answer: The final text, once there is one.
        handoff: The hand-off tool that ended it, if one did.
    """

    system: str | None
    head: list[dict[str, Any]]
    messages: list[dict[str, Any]]
    is_gated: bool = False
    calls: list[OpenCall] = field(default_factory=list)
    recorded_as: tuple[str, Origin | None] | None = None
    counts: dict[str, int] = field(default_factory=lambda: dict.fromkeys(COUNTS, 0))
    trimming: Trimming = field(default_factory=Trimming)
    pinned: int | None = None
    answer: str | None = None
    handoff: str | None = None

    def check(self) -> None:
        """Raise if a stored record is not one that a loop wrote."""
        copy_messages(self.messages)
        copy_messages([*self.head, *self.trimming.summary, *self.messages[:1]])
        if self.counts.keys() != set(COUNTS):
            raise ValueError("its counts are not those of a loop")
        if not 0 <= self.trimming.skipped < len(self.messages):
            raise ValueError("more messages are trimmed than there are")
        if self.recorded_as:
            bytes.fromhex(self.recorded_as[0])
        if self.calls and (self.answer is not None or self.handoff is not None):
            raise ValueError("it has ended, and has open calls")
        asked = self.messages[-1].get("tool_calls") or ()
        named = [(each["id"], each["function"]["name"]) for each in asked]
        if named != [(each.id, each.name) for each in self.calls]:
            raise ValueError("its open calls are not those of its last message")

    @property
    def has_had_calls(self) -> bool:
        return bool(self.counts["tool_calls_made"] or self.counts["rejected_tool_calls"])
