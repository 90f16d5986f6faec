"""The part of a transcript that is sent, and an estimate of its tokens."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

from ..._attachments import as_list, is_attachment, text_of
from ..._profile import ModelProfile
from ...engine.messages import user_message
from ...engine.prefixes import BYTES_PER_TOKEN
from ...pricing.bounds import size_of

Message: TypeAlias = dict[str, Any]

SHORT_CHARS = 300  # What is left of an old tool result.
_PER_MESSAGE, _PER_IMAGE, _PER_UNKNOWN_FILE = 4, 1500, 5000
_MOST_NAMED_TOOLS = 30


class Cut(NamedTuple):
    """Two indexes into a transcript.

    Attributes:
        start: Earlier messages are not sent, but for the system messages and for the user's message
            that began this one's turn.
        shortened: Earlier tool results are sent in their short form.
    """

    start: int
    shortened: int


class Transcript:
    """A list of messages that only grows. Call `measure` after it has grown.

    Attributes:
        head: How many system messages it begins with.
    """

    def __init__(self, messages: list[Message], profile: ModelProfile) -> None:
        self.messages, self._profile = messages, profile
        self.head = next((i for i, each in enumerate(messages) if not is_system(each)), 0)
        self._whole, self._short = [0], [0]  # The tokens of the messages before each index.
        self._asked: list[int | None] = []  # For each message, the latest one of the user's.

    async def measure(self) -> None:
        for at in range(len(self._asked), len(self.messages)):
            message = self.messages[at]
            whole = text_tokens(message) + await _file_tokens(message, self._profile)
            short = text_tokens(shortened(message)) if message["role"] == "tool" else whole
            self._whole.append(self._whole[-1] + whole)
            self._short.append(self._short[-1] + min(short, whole))
            earlier = self._asked[-1] if at else None
            self._asked.append(at if message["role"] == "user" else earlier)

    @property
    def task(self) -> int | None:
        """The index of the user's last message."""
        return self._asked[-1]

    @property
    def latest(self) -> int:
        """Where the latest exchange begins."""
        return max(self.starts(self.head), default=self.head)

    def starts(self, first: int) -> Iterator[int]:
        """The indexes from `first` on at which no tool call is parted from its results."""
        return (
            at for at in range(first, len(self.messages)) if self.messages[at]["role"] != "tool"
        )

    def kept_before(self, start: int) -> list[int]:
        """The user's message that is sent though it lies before `start`, if there is one."""
        return [at] if (at := self._asked[start]) is not None and at < start else []

    def dropped(self, start: int, later: int) -> list[int]:
        """The messages that are sent from `start`, and no longer from `later`."""
        kept = self.kept_before(later)
        return [at for at in (*self.kept_before(start), *range(start, later)) if at not in kept]

    def between(self, first: int, end: int, is_short: bool = False) -> int:
        sums = self._short if is_short else self._whole
        return sums[end] - sums[first]

    def tokens(self, cut: Cut) -> int:
        middle = max(cut)
        return (
            self.between(0, self.head)
            + sum(self.between(at, at + 1) for at in self.kept_before(cut.start))
            + self.between(cut.start, middle, is_short=True)
            + self.between(middle, len(self._asked))
        )

    def window(self, cut: Cut, preface: Sequence[Message]) -> list[Message]:
        messages, middle = self.messages, max(cut)
        return [
            *messages[: self.head],
            *preface,
            *(messages[at] for at in self.kept_before(cut.start)),
            *map(shortened, messages[cut.start : middle]),
            *messages[middle:],
        ]

    def count_shortened(self, cut: Cut) -> int:
        return sum(shortened(each) is not each for each in self.messages[cut.start : cut.shortened])

    def removal_note(self, start: int) -> Message:
        """It holds only names of tools, so that no tool's text passes for the user's."""
        dropped = [self.messages[at] for at in self.dropped(self.head, start)]
        calls = (call for each in dropped for call in each.get("tool_calls") or ())
        names = Counter(str(call.get("function", {}).get("name")) for call in calls)
        listed = ", ".join(
            f"{name:.64} ({count:,})"
            for name, count in names.most_common(_MOST_NAMED_TOOLS)
            if name.replace("-", "_").isidentifier()
        )
        text = (
            f"{len(dropped):,} earlier messages were removed from this conversation to make room."
        )
        if listed:
            text += f" In them, you had already called these tools, this many times: {listed}."
        return user_message(f"[{text}]")


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def cut_middle(text: str, limit: int, notice: str | None = None) -> str:
    """At most `limit` characters, from its start and its end."""
    if len(text) <= limit:
        return text
    notice = f"\n[{notice or f'truncated from {len(text):,} characters'}]\n"
    if limit <= len(notice):
        return text[:limit]  # With no notice between them, the two ends would read as one text.
    end = (limit - len(notice)) // 2
    return text[: limit - len(notice) - end] + notice + text[len(text) - end :]


def shortened(message: Message) -> Message:
    """The short form of a tool's result. Any other message is returned as it is."""
    if message["role"] != "tool":
        return message
    text, files = text_of(message), sum(map(is_attachment, as_list(message.get("content"))))
    if len(text) <= SHORT_CHARS and not files:
        return message
    text = cut_middle(text, SHORT_CHARS, f"shortened from {len(text):,} characters to make room")
    text += "\n[Its images and files were removed to make room.]" if files else ""
    return {**message, "content": text}


def text_tokens(message: Mapping[str, Any]) -> int:
    parts = [*as_list(message.get("content") or ()), *(message.get("tool_calls") or ())]
    size = sum(size_of(each) for each in parts if not is_attachment(each))
    return _PER_MESSAGE + size // BYTES_PER_TOKEN


async def _file_tokens(message: Message, profile: ModelProfile) -> int:
    tokens = 0
    for part in filter(is_attachment, as_list(message.get("content"))):
        from ...pricing.attachment_bounds import attachment_bound

        bound = await attachment_bound(part, profile) or _PER_UNKNOWN_FILE
        tokens += min(bound, _PER_IMAGE) if "image" in part["type"] else bound // 2
    return tokens
