"""The beginnings of a prompt that a vendor could cache, and which of them are worth a write."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from .._attachments import as_list, is_attachment, text_of
from .._request import SHARED_START, ModelRequest, SharedText
from ..pricing.bounds import size_of
from .messages import to_messages

BYTES_PER_TOKEN = 4
_TOKENS_PER_FILE = 1000


class Prefix(NamedTuple):
    """A prompt up to the end of one message, or of the start that a batch's items share.

    Attributes:
        tokens: An estimate. A vendor ignores a mark on a prefix that is too short, at no cost.
        digest: Equal for equal prefixes, within this process.
    """

    last: int
    tokens: int
    digest: int


def with_shared_text_first(request: ModelRequest, shared: SharedText) -> ModelRequest:
    """Move the instructions that end the first user message to the end of the system message."""
    at, messages = request.first_turn, request.messages
    system = messages[0].get("content") if at else ""
    if at == len(messages) or messages[at]["role"] != "user" or not isinstance(system, str):
        return request
    content, moved = messages[at].get("content") or "", list[str]()
    for end in reversed(shared.ends):
        if rest := _without_end(content, end):
            content, moved = rest, [end, *moved]
    turns = [{**messages[at], "content": content}, *messages[at + 1 :]]
    if moved:
        messages = to_messages(turns, "\n\n".join(filter(None, [system, *moved])))
    if not text_of({"content": as_list(content)[:1]}).startswith(shared.start):
        shared = shared._replace(start="")
    return request._replace(messages=messages, shared=shared)


def _without_end(content: Any, end: str) -> Any:
    """The rest of a message's content, or `None` if it does not end with that paragraph."""
    if isinstance(content, str):
        return content[: -len(end) - 2] if content.endswith(f"\n\n{end}") else None
    return content[:-1] if content[-1] == {"type": "text", "text": end} else None


def prefixes_of(request: ModelRequest, min_tokens: int) -> list[Prefix]:
    """Those that are long enough and can take a mark, shortest first."""
    settings, messages = request.settings, request.messages
    head = repr([request.tools, request.response_format])
    digest = hash((head, settings and repr([settings.reasoning, settings.tool_choice])))
    tokens, found = len(head) // BYTES_PER_TOKEN, []
    for index, message in enumerate(messages):
        content, role = message.get("content"), message["role"]
        if request.shared and (start := request.shared.start) and index == request.first_turn:
            # It takes the place of the system prompt, to which it may add only a little.
            longer = tokens + size_of(start) // BYTES_PER_TOKEN
            found = [Prefix(SHARED_START, longer, hash((digest, start)))] * (longer >= min_tokens)
        if type(content) is str and len(message) == 2:
            digest, text, files = hash((digest, role, content)), content, 0
        else:
            digest, text = hash((digest, repr(message))), text_of(message)
            files = sum(map(is_attachment, as_list(content)))
        tokens += size_of(text) // BYTES_PER_TOKEN + files * _TOKENS_PER_FILE
        # OpenAI takes no mark on the model's own text, and user messages in a row are merged.
        is_end = index + 1 == len(messages) or messages[index + 1]["role"] != role
        if tokens >= min_tokens and is_end and role != "assistant" and (files or text.strip()):
            found.append(Prefix(index, tokens, digest))
    return found


def likely_shared(request: ModelRequest, prefixes: Sequence[Prefix]) -> list[Prefix]:
    """The system prompt, any examples or history before the last message, and the whole prompt."""
    first = prefixes[0].last
    is_system = first == SHARED_START or request.messages[first]["role"] in ("system", "developer")
    return sorted({*prefixes[:is_system], *prefixes[-2:]})


def worth_writing(
    prefixes: Iterable[Prefix], is_reused: Callable[[Prefix], bool], cached: int, min_tokens: int
) -> list[Prefix]:
    """Those that are reused, and add enough to the `cached` tokens and to the one before."""
    chosen = []
    for prefix in prefixes:
        if prefix.tokens - cached >= min_tokens and is_reused(prefix):
            chosen.append(prefix)
            cached = prefix.tokens
    return chosen
