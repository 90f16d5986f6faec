"""A tighter bound on a growing prompt, from the counts that its vendor has reported.

A request that extends an earlier one has that one's input tokens, and at most a token for each
byte that is new. Reasoning that a reply gave in a sealed form, and that is sent back, has as many
tokens as the reply reported for it.
"""

import threading
from collections import OrderedDict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from .._attachments import as_list
from .._request import ModelRequest
from ..types import LLMResponse
from .bounds import CACHE_MARKS, as_json

LEAST_TOKENS = 512  # A shorter prompt is not worth remembering.
_REMEMBERED = 20_000
# Real text has about four. A server that reports far fewer tokens has left some out.
_MOST_BYTES_PER_TOKEN = 12
# With these, the vendor may count less than it was sent, and more the next time.
_EDITS_THE_PROMPT = {"context_management", "truncation", "transforms"}
_SEALED = "signature", "data", "encrypted_content", "thought_signature"
_HOLDS_SEALED = (
    *("content", "echo_parts", "parts", "thinking_blocks", "reasoning_details"),
    *("tool_calls", "extra_content", "google"),
)


class Reported:
    """One provider's counts. It keeps digests, and no text. Safe across threads."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prompts: OrderedDict[int, int] = OrderedDict()
        self._reasoning: OrderedDict[int, int] = OrderedDict()

    def note(self, request: ModelRequest, facts: Mapping[str, Any], reply: LLMResponse) -> None:
        """`facts` are the provider's `model`, `base_url` and default fields."""
        counts = reply._counts
        if not counts.is_complete:
            return
        if reply.echo or reply.tool_calls:
            echo = {**reply.echo, "tool_calls": [call.echo for call in reply.tool_calls]}
            if sealed := next(_sealed_in(echo), None):  # It stands for all of this reply's.
                self._keep(self._reasoning, hash(sealed), counts.reasoning or counts.output)
        if counts.input < LEAST_TOKENS or not (digests := _digests(request, facts)):
            return
        parts = (part for each in request.messages for part in as_list(each.get("content")))
        texts = (each.get("text") if isinstance(each, Mapping) else each for each in parts)
        text = sum(len(each) for each in texts if isinstance(each, str))
        least = max(text // _MOST_BYTES_PER_TOKEN, self._longest(digests)[1])
        if counts.input >= least:
            self._keep(self._prompts, digests[-1], counts.input)

    def counted(self, request: ModelRequest, facts: Mapping[str, Any]) -> tuple[int, int]:
        """How many of its first messages the vendor has counted, and their prompt's tokens."""
        return self._longest(_digests(request, facts)) if self._prompts else (0, 0)

    def reasoning_correction(self, messages: Sequence[Mapping[str, Any]]) -> int:
        """What to add to the bytes of these messages, so that sealed reasoning has its own size."""
        if not self._reasoning:
            return 0
        replies = (each for each in messages if each["role"] == "assistant")
        sealed = [text for each in replies for text in _sealed_in(each)]
        return sum(self._reasoning.get(hash(text), len(text)) - len(text) for text in sealed)

    def _longest(self, digests: list[int]) -> tuple[int, int]:
        for count in range(len(digests), 0, -1):
            if tokens := self._prompts.get(digests[count - 1]):
                return count, tokens
        return 0, 0

    def _keep(self, known: OrderedDict[int, int], digest: int, tokens: int) -> None:
        with self._lock:
            known[digest] = max(tokens, known.pop(digest, 0))
            if len(known) > _REMEMBERED:
                known.popitem(last=False)


def _digests(request: ModelRequest, facts: Mapping[str, Any]) -> list[int]:
    """For each message, a digest of the request up to there. Empty if a count could change."""
    fields = {**facts, **request.to_keywords(), "max_tokens": None, "temperature": None}
    is_routed = any(word in str(facts["model"]).lower() for word in ("auto", "router"))
    has_unread_tools = any(each.get("defer_loading") for each in request.tools or ())
    if is_routed or has_unread_tools:
        return []
    if any(fields.get(name) not in (None, "disabled") for name in _EDITS_THE_PROMPT):
        return []
    fields["tools"] = list(map(_digest, request.tools or ()))
    digest, digests = hash((_digest(fields), request.shared)), []
    for message in request.messages:
        content = map(_digest, as_list(message.get("content")))
        others = {name: each for name, each in message.items() if name != "content"}
        digests.append(digest := hash((digest, _digest(others), *content)))
    return digests


def _digest(part: object) -> int:
    """Clients move their cache marks from one request to the next, and wrap text to mark it."""
    if isinstance(part, Mapping):
        part = {name: each for name, each in part.items() if name not in CACHE_MARKS}
        if part.keys() == {"type", "text"}:
            part = part["text"]
    return hash(part if isinstance(part, str) else (as_json(part),))


def _sealed_in(value: object, depth: int = 8) -> Iterator[str]:
    for part in as_list(value):
        if depth and isinstance(part, Mapping):
            yield from (text for text in map(part.get, _SEALED) if text and isinstance(text, str))
            for name in _HOLDS_SEALED:
                if isinstance(inner := part.get(name), Mapping | list | tuple):
                    yield from _sealed_in(inner, depth - 1)
