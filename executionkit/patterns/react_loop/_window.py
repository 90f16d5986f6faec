"""The part of a transcript that is sent, and an estimate of its tokens."""

import json
import zlib
from collections import Counter
from collections.abc import Mapping
from typing import Any, TypeAlias

from ..._attachments import as_list, is_attachment, text_of
from ..._profile import ModelProfile
from ..._util.frozen import plain
from ...engine.messages import user_message
from ...engine.prefixes import BYTES_PER_TOKEN
from ...pricing.bounds import size_of
from ._record import Trimming

Message: TypeAlias = dict[str, Any]

SHORT_CHARS = {"tool": 300, "user": 2000}  # What is left of an old message.
_PER_MESSAGE, _UNKNOWN_FILE_BYTES, _MOST_NAMED_TOOLS = 4, 20_000, 30
# In bytes of text, what an image and a page usually come to.
_USUAL_FILES = ModelProfile(image_tokens=6000, page_tokens=3000)


class Transcript:
    """A list of messages that only grows. Call `measure` after it has grown.

    An index counts from the first message after the leading system messages.

    Args:
        pinned: A user's message that is always sent, as the last one is.

    Attributes:
        starts: The indexes at which no tool call is parted from its results.
        task: The index of the user's last message.
    """

    def __init__(self, messages: list[Message], pinned: int | None = None) -> None:
        self.messages, self.pinned = messages, pinned
        self.head = count_system(messages)
        self.system_tokens = sum(map(text_tokens, messages[: self.head]))
        asked = (at for at, each in enumerate(messages[self.head :]) if each["role"] == "user")
        self.task = max(asked, default=None)
        self.starts: list[int] = []
        self._whole, self._short = [0], [0]  # The tokens of the messages before each index.
        self._asked: list[int | None] = []  # For each message, the latest one of the user's.
        self._checksums = [0]

    def __len__(self) -> int:
        return len(self.messages) - self.head

    def __getitem__(self, at: int) -> Message:
        return self.messages[self.head + at]

    async def measure(self) -> None:
        for at in range(len(self._asked), len(self)):
            message, short = self[at], self._short_form(at)
            whole = text_tokens(message) + await _file_tokens(message)
            self._whole.append(self._whole[-1] + whole)
            self._short.append(
                self._short[-1] + (whole if short is message else text_tokens(short))
            )
            self.starts += [at] * (message["role"] != "tool" or not at)
            earlier = self._asked[-1] if at else None
            self._asked.append(at if message["role"] == "user" else earlier)

    @property
    def latest(self) -> int:
        """Where the latest exchange begins."""
        return self.starts[-1] if self.starts else 0

    def checksum(self, end: int) -> int:
        """Of the messages before `end`. A store may reorder their keys, or leave out nulls."""
        for each in map(self.__getitem__, range(len(self._checksums) - 1, end)):
            said = each["role"], each.get("content") or "", each.get("tool_calls") or ()
            text = json.dumps(plain(said), sort_keys=True, default=str)
            self._checksums.append(zlib.crc32(text.encode(), self._checksums[-1]))
        return self._checksums[end]

    def kept_before(self, start: int) -> list[int]:
        """What is sent though it lies before `start`: the user's message that began its turn."""
        kept = {self._asked[start], self.pinned} if start else ()
        return sorted(at for at in kept if at is not None and at < start)

    def dropped(self, start: int, later: int) -> list[int]:
        """The messages that are sent from `start`, and no longer from `later`."""
        kept = self.kept_before(later)
        return [at for at in (*self.kept_before(start), *range(start, later)) if at not in kept]

    def between(self, first: int, end: int, shortened: int = 0) -> int:
        middle = min(max(first, shortened), end)
        return self._short[middle] - self._short[first] + self._whole[end] - self._whole[middle]

    def tokens(self, start: int, shortened: int) -> int:
        """Of the system messages, and of all that is sent from `start`."""
        kept = sum(self.between(at, at + 1, shortened) for at in self.kept_before(start))
        return self.system_tokens + kept + self.between(start, len(self), shortened)

    def window(self, done: Trimming) -> list[Message]:
        sent = *self.kept_before(done.skipped), *range(done.skipped, len(self))
        said = [self._short_form(at) if at < done.shortened else self[at] for at in sent]
        preface = [user_message(text)] if (text := self.preface(done)) else []
        return [*self.messages[: self.head], *preface, *said]

    def preface(self, done: Trimming) -> str:
        """What stands for the dropped messages. A plain limit on their number adds no note."""
        texts = list(map(text_of, done.summary))
        texts += [self._removal_note(done.skipped)] if done.has_gap and done.shortened else []
        return "\n\n".join(texts)

    def count_shortened(self, done: Trimming) -> int:
        sent = *self.kept_before(done.skipped), *range(done.skipped, done.shortened)
        return sum(self._short_form(at) is not self[at] for at in sent if at < done.shortened)

    def _short_form(self, at: int) -> Message:
        message, chars = self[at], SHORT_CHARS.get(self[at]["role"])
        if chars is None or at in (self.task, self.pinned):
            return message
        text, files = text_of(message), any(map(is_attachment, as_list(message.get("content"))))
        if len(text) <= chars and not files:
            return message
        text = cut_middle(text, chars, "The middle was removed to make room.")
        text += "\n[Its images and files were removed to make room.]" if files else ""
        return {**message, "content": text}

    def _removal_note(self, start: int) -> str:
        """It holds only names of tools, so that no tool's text passes for the user's."""
        dropped = [self[at] for at in self.dropped(0, start)]
        calls = (call for each in dropped for call in each.get("tool_calls") or ())
        names = Counter(str((call.get("function") or {}).get("name", "")) for call in calls)
        listed = ", ".join(
            f"{name:.64} ({count:,})"
            for name, count in names.most_common(_MOST_NAMED_TOOLS)
            if name.replace("-", "_").isidentifier()
        )
        text = f"{len(dropped):,} earlier messages were removed to make room."
        if listed:
            text += f" In them, you had already called these tools, this many times: {listed}."
        return f"[{text}]"


def is_system(message: Message) -> bool:
    return message["role"] in ("system", "developer")


def count_system(messages: list[Message]) -> int:
    """How many system messages it begins with."""
    return next((at for at, each in enumerate(messages) if not is_system(each)), len(messages))


def cut_middle(text: str, limit: int, notice: str | None = None) -> str:
    """At most `limit` characters, from its start and its end. Short lines stay whole."""
    if len(text) <= limit:
        return text
    notice = f"\n[{notice or f'truncated from {len(text):,} characters'}]\n"
    if limit <= len(notice):
        return text[:limit]  # With no notice between them, the two ends would read as one text.
    half = (limit - len(notice)) // 2
    start, end = text[: limit - len(notice) - half], text[len(text) - half :]
    start = start.rpartition("\n")[0] if "\n" in start[half // 2 :] else start
    end = end.partition("\n")[2] if "\n" in end[: half // 2] else end
    return start + notice + end


def cut_results(messages: list[Message], chars: int) -> list[Message]:
    return [
        {**each, "content": cut_middle(text, chars)}
        if each["role"] == "tool" and isinstance(text := each.get("content"), str)
        else each
        for each in messages
    ]


def text_tokens(message: Mapping[str, Any]) -> int:
    parts = [*as_list(message.get("content") or ()), *(message.get("tool_calls") or ())]
    size = sum(size_of(each) for each in parts if not is_attachment(each))
    return _PER_MESSAGE + size // BYTES_PER_TOKEN


async def _file_tokens(message: Message) -> int:
    size = 0
    for part in filter(is_attachment, as_list(message.get("content"))):
        from ...pricing.attachment_bounds import attachment_bound

        size += await attachment_bound(part, _USUAL_FILES) or _UNKNOWN_FILE_BYTES
    return size // BYTES_PER_TOKEN
