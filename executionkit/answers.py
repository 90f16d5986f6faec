"""Keys for `consensus`: each gives what a sample is voted on, or `None` to abstain."""

from __future__ import annotations

import re
import unicodedata

__all__ = ["normalized"]

_WRAPPERS = [
    *((mark, mark) for mark in ("```", "**", "__", "*", "_", "`", '"', "'", "$$", "$")),
    ("\u201c", "\u201d"),
    ("\u2018", "\u2019"),
    ("\\(", "\\)"),
    ("\\[", "\\]"),
]
_FENCE = re.compile(r"```[\w+-]*[ \t]*\n(.*)```", re.DOTALL)
_TAG = re.compile(r"<([a-z]+)>(.*)</\1>")
_HEADING = re.compile(r"#{1,6} ")
_MAX_WRAPPINGS = 16


def normalized(text: str) -> str | None:
    """The default key: the text, less case, spacing, surrounding markup and a final full stop.

    "Billing" and "**billing.**" agree. Signs, decimal points and other punctuation count, so
    -5 and 5, or 1.5 and 15, do not. Empty text abstains.
    """
    text = text.strip()
    if fenced := _FENCE.fullmatch(text):
        text = fenced[1]
    text = " ".join(unicodedata.normalize("NFC", text).casefold().split())
    for _ in range(_MAX_WRAPPINGS):
        inner = _unwrap(text).strip()
        if inner == text:
            break
        text = inner
    return text or None


def _unwrap(text: str) -> str:
    if text.endswith((".", "\u3002")) and not text.endswith(".."):
        return text[:-1]
    for left, right in _WRAPPERS:
        inner = text[len(left) : -len(right)]
        # In `"a" or "b"`, the outer quotes are no pair.
        if inner and text == left + inner + right and (left not in inner or left in ("**", "'")):
            return inner
    if tag := _TAG.fullmatch(text):
        return tag[2]
    return text[heading.end() :] if (heading := _HEADING.match(text)) else text
