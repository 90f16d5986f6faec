"""Asking the user's summarizer about messages that are no longer sent."""

from collections.abc import Awaitable, Callable
from typing import TypeAlias

from ..._attachments import text_of
from ..._util.callbacks import call_inline
from ..._util.checks import check_type
from ...engine.deltas import private_calls
from ...engine.scope import Scope
from ...journal import journal_in
from ...journal.actions import name_of_place
from .._run import judge_context
from ._stored import without_trimming
from ._window import SHORT_CHARS, Message, cut_middle, text_tokens

Summarizer: TypeAlias = Callable[[list[Message]], Awaitable[str]]

SUMMARY_PREFIX = "Summary of earlier messages:\n"


def to_summarize(messages: list[Message], tokens: int | None) -> list[Message]:
    """Copies that have at most about `tokens`. Tools' results are cut first, longest first."""
    shown = [_without_tool_files(without_trimming(each)) for each in messages]
    for roles in ("tool",), ("user", "assistant"):
        uncut, chars = shown, max(len(text_of(each)) for each in shown)
        while tokens and sum(map(text_tokens, shown)) > tokens and chars > SHORT_CHARS:
            chars = max(chars * 3 // 4, SHORT_CHARS)
            shown = [_cut(each, chars) if each["role"] in roles else each for each in uncut]
    return shown


async def summary_of(summarizer: Summarizer, messages: list[Message]) -> str:
    """A journal has the calls that a summarizer makes through the engine, or else its text."""
    if journal := journal_in():
        from ...journal.format import digest

        name = f"summary {digest([name_of_place(), messages])}"
        if note := await journal.read_note(name):
            return str(note["text"])
    with judge_context(), private_calls(), Scope() as inside:
        text: str = await call_inline(summarizer, messages)
    check_type("What summarizer returns", text, str, optional=False)
    if journal and not inside.usage.llm_calls:
        journal.write_note(name, text=text)
    return text


def _cut(message: Message, chars: int) -> Message:
    is_text = isinstance(text := message.get("content"), str)
    return {**message, "content": cut_middle(str(text), chars)} if is_text else message


def _without_tool_files(message: Message) -> Message:
    """A summarizer may put a result in its prompt, where base64 would be billed as text."""
    has_parts = message["role"] == "tool" and isinstance(message.get("content"), list)
    return {**message, "content": text_of(message)} if has_parts else message
