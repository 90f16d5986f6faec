"""Asking the user's summarizer about messages that are no longer sent."""

from collections.abc import Awaitable, Callable, Iterator
from dataclasses import replace
from typing import TypeAlias

from ..._attachments import text_of
from ..._request import without_trimming
from ..._util.callbacks import call_inline
from ..._util.checks import check_type
from ...engine.deltas import private_calls
from ...engine.messages import user_message
from ...engine.scope import Scope
from ...errors import ContextLengthError
from ...journal import journal_in
from ...journal.actions import next_note_name
from .._run import judge_context
from ._record import Trimming
from ._window import SHORT_CHARS, Message, Transcript, cut_results, text_tokens

Summarizer: TypeAlias = Callable[[list[Message]], Awaitable[str]]

_PREFIX = "Summary of earlier messages:\n"
_SMALLEST_PIECE = 200  # In tokens.


async def summarize_some(
    summarizer: Summarizer, said: Transcript, done: Trimming, end: int, limit: int | None
) -> Trimming:
    """Summarize toward `end`, as far as about `limit` tokens reach. Call it until it is there."""
    while True:
        most = min(filter(None, (limit, done.summarizer_fits)), default=None)
        stop = _reach(said, done.skipped, end, most)
        new = [_as_shown(said[at]) for at in said.dropped(done.skipped, stop)]
        later = replace(done, skipped=stop)
        try:
            for piece in _pieces(new, most):
                text = await _ask(summarizer, [*later.summary, *piece])
                later.summaries += 1
                if text.strip():
                    later.summary = [user_message(_PREFIX + text)]
                else:  # The summary so far is better than none.
                    later.has_gap = True
            return later
        except ContextLengthError as error:
            tokens = sum(map(text_tokens, piece))
            if (half := min(tokens, most or tokens) // 2) < _SMALLEST_PIECE:
                raise ContextLengthError(
                    "The summarizer's prompt is too long, even with one short piece of the "
                    "conversation. Have it write shorter summaries, leave files out of its prompt, "
                    f"or give it a model with a larger window. Its error was: {error}",
                    status=error.status,
                ) from error
            done = replace(done, summarizer_fits=half)


def _reach(said: Transcript, start: int, end: int, most: int | None) -> int:
    """Tools' results count in their short form, since they are cut to fit."""
    tokens, stop = 0, start
    for at in range(start, end + 1) if most else ():
        if said[at]["role"] != "tool" or at == end:
            if tokens > (most or 0) and said.dropped(start, stop):
                return stop
            stop = at
        tokens += said.between(at, at + 1, shortened=len(said) * (said[at]["role"] == "tool"))
    return end


def _pieces(messages: list[Message], most: int | None) -> Iterator[list[Message]]:
    """Tools' results are cut, longest first. Any other long text is given in parts."""
    shown, chars = messages, max((len(text_of(each)) for each in messages), default=0)
    while most and sum(map(text_tokens, shown)) > most and chars > SHORT_CHARS["tool"]:
        shown = cut_results(messages, chars := max(chars * 3 // 4, SHORT_CHARS["tool"]))
    piece, tokens = list[Message](), 0
    for message in (part for each in shown for part in _parts(each, most)):
        tokens += (own := text_tokens(message))
        if most and tokens > most and piece and message["role"] != "tool":
            yield piece
            piece, tokens = [], own
        piece.append(message)
    if piece:
        yield piece


def _parts(message: Message, most: int | None) -> list[Message]:
    if not most or message["role"] == "tool" or (tokens := text_tokens(message)) <= most:
        return [message]
    text, others = text_of(message), {k: v for k, v in message.items() if k != "content"}
    size = max(len(text) * most // tokens, _SMALLEST_PIECE)
    *texts, last = [text[at : at + size] for at in range(0, len(text), size)] or [""]
    parts = [{"role": message["role"], "content": each} for each in texts]
    return [*parts, {**others, "content": last}]


async def _ask(summarizer: Summarizer, messages: list[Message]) -> str:
    """A journal has the calls that a summarizer makes through the engine, or else its text."""
    journal, name = journal_in(), next_note_name("summary", messages, is_personal=True)
    if journal and name and (note := await journal.read_note(name)):
        return str(note["text"])
    with judge_context(), private_calls(), Scope() as inside:
        text: str = await call_inline(summarizer, messages)
    check_type("What summarizer returns", text, str, optional=False)
    if journal and name and not inside.usage.llm_calls:
        journal.write_note(name, text=text)
        await journal.has_note(name)  # It is then on disk.
    return text


def _as_shown(message: Message) -> Message:
    """A summarizer may put a result in its prompt, where base64 would be billed as text."""
    has_parts = message["role"] == "tool" and isinstance(message.get("content"), list)
    return without_trimming({**message, "content": text_of(message)} if has_parts else message)
