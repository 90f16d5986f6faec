"""Reading a judge's score from its reply, without guessing."""

from __future__ import annotations

import re

_NUMBER = r"(?<![\w.,])-?\d{1,6}(?:[.,]\d{1,6})?(?![.,]?\d)"
_MARKUP = re.compile(r"[*_`#\"']")
_SCALE = re.compile(
    rf"(?:(?:scale|range)\s(?:of\s|from\s)?|from\s|between\s|\()({_NUMBER})\s?"
    rf"(?:-|\u2013|to|and)\s?(\d{{1,6}})(?!\d)\)?|\b([01])\s?(?:-|\u2013|to)\s?(10|100)\b(?:\sscale)?"
)
_VALUE = rf"({_NUMBER})(?:\s?(?:/|out\sof)\s?(\d{{1,6}}(?:\.0)?)|\s?(%))?"
# A value that is hedged, or runs on into a range, such as "7 or 8".
_HEDGE = re.compile(r"\s?(?:-|\u2013|to\s|or\s)\s?\d")
_LABELLED = re.compile(rf"\b(?:score|rating|grade)\s{{0,3}}[:=]\s{{0,3}}{_VALUE}")
_STATED = re.compile(
    r"\b(?:(?:score|rating|grade)\s(?:is\s|of\s|would\sbe\s)?"
    r"|(?:give|rate|score|award)s?\s(?:it|this|(?:the|this)\s\w+)\s)"
    rf"(?:an?\s)?(?:solid\s)?{_VALUE}"
)
_FRACTION = re.compile(rf"({_NUMBER})\s?(?:/|out\sof)\s?(10|100)(?![\d/])()")
_ALONE = re.compile(rf"\A\W*?{_VALUE}[\s.!]*(?:\n|\Z)")


def read_score(reply: str) -> float | None:
    """The score, from 0 to 1, or `None` if the reply has none or could mean several.

    The judge was asked for 0 to 10, and is taken at that unless it names another scale.
    """
    text = re.sub(r"[^\S\n]+", " ", _MARKUP.sub("", reply.rpartition("</think>")[2].lower()))
    tops = {float(m[2] or m[4]) for m in _SCALE.finditer(text) if (m[1] or m[3]) in ("0", "1")}
    text = _SCALE.sub(lambda m: "" if (m[1] or m[3]) in ("0", "1") else m[0], text).strip()
    for pattern in (_LABELLED, _STATED, _ALONE, _FRACTION):
        found = {_value(match, tops) for match in pattern.finditer(text)}
        if found:
            return found.pop() if len(found) == 1 else None
    return None


def _value(match: re.Match[str], tops: set[float]) -> float | None:
    if _HEDGE.match(match.string, match.end()):
        return None
    if re.search(r"\d\s?(?:-|\u2013|to|or)\s?\Z", match.string[: match.start()][-8:]):
        return None
    number = float(match[1].replace(",", "."))
    if match[2] or match[3]:
        top = float(match[2] or 100)
    elif len(tops) > 1 or (not tops and 0 < number < 1):
        return None  # A bare 0.9 may be nine tenths, or less than one point in ten.
    else:
        top = next(iter(tops), 10)
    return round(number / top, 10) if top and 0 <= number <= top else None
