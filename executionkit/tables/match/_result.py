"""The rows of a matching's result, and its summary."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from typing import TYPE_CHECKING, NamedTuple

from .._rows import free_names
from ._summary import Summary
from ._texts import NO_TEXT

if TYPE_CHECKING:
    from ._matching import Matching

_UNFINISHED = "Not finished, since the run stopped."
_MOST_GROUPS, _MOST_TEXTS, _TEXT_LENGTH = 5, 4, 50


class Line(NamedTuple):
    """A row of the result.

    Attributes:
        at: The position of the left row.
        match: That of the right row, or in one table the number of the group.
    """

    at: int
    match: int | None
    usd: float | None
    error: str | None


def right_names(right: Collection[object], left: Collection[object]) -> list[str]:
    """A name that the left table has gets `_right`."""
    taken, own = set(map(str, left)), set(map(str, right))
    names = []
    for name in map(str, right):
        if name in taken:
            [name] = free_names([f"{name}_right"], taken | own)
        taken.add(name)
        names.append(name)
    return names


def lines_of(matching: "Matching", reasons: Mapping[int, str] | None = None) -> Iterator[Line]:
    """`reasons` says why some rows that have no text were not sent. An empty row is no error."""
    is_counted, unfinished = bytearray(len(matching.rows)), matching.unfinished()
    groups = _number_groups(matching) if matching.is_one_table else None
    right_rows = matching.right.rows_by_text()
    for at, text in enumerate(matching.left.of_row):
        usd: float | None = 0.0
        matches: list[int | None] = []
        if text == NO_TEXT:
            error = f"Not sent, since {reasons[at]}." if reasons and at in reasons else None
        else:
            row = matching.rows[text]
            error = _UNFINISHED if text in unfinished else row.error
            # Equal rows are asked about once, and the first of them shows what that cost.
            usd, is_counted[text] = row.usd and (0.0 if is_counted[text] else row.usd), True
            matches = [] if groups else [*sorted(n for e in row.matches for n in right_rows[e])]
        for match in [groups[at]] if groups else matches or [None]:
            yield Line(at, match, usd, error)
            usd = usd and 0.0


def _number_groups(matching: "Matching") -> list[int]:
    """Each row's group, numbered from 1 in the table's order. An empty row has its own."""
    groups, numbers = matching.groups().tolist(), dict[int, int]()
    keys = (-1 - at if e == NO_TEXT else groups[e] for at, e in enumerate(matching.left.of_row))
    return [numbers.setdefault(key, len(numbers) + 1) for key in keys]


def summarize(matching: "Matching") -> Summary:
    groups = _number_groups(matching) if matching.is_one_table else None
    sizes, right_rows = Counter(groups), matching.right.rows_by_text()
    kinds, unfinished = Counter[str](), matching.unfinished()
    for at, text in enumerate(matching.left.of_row):
        if text == NO_TEXT:
            kinds["empty"] += 1
        elif text in unfinished:
            kinds["unfinished"] += 1
        elif (row := matching.rows[text]).error:
            kinds["failed"] += 1
        elif groups:
            kinds["matched" if sizes[groups[at]] > 1 else "unmatched"] += 1
        else:
            kinds["matched" if row.found else "unmatched"] += 1
            kinds["several"] += sum(len(right_rows[each]) for each in row.matches) > 1
    is_widened = matching.width > matching.first_width
    is_measured = matching.width < matching.others or is_widened
    return Summary(
        matched=kinds["matched"],
        several=kinds["several"],
        unmatched=kinds["unmatched"],
        failed=kinds["failed"],
        unfinished=kinds["unfinished"],
        empty=kinds["empty"],
        candidates=matching.width,
        missed=matching.missed(),
        widened_from=(matching.first_width, matching.missed_at_first()) if is_widened else None,
        sampled=len(matching.sample) * is_measured,
        largest=None if groups is None else _largest(matching, groups, sizes),
        by_meaning=bool(matching.search and matching.search.reads_meaning),
    )


def _largest(
    matching: "Matching", groups: list[int], sizes: Counter[int]
) -> tuple[tuple[int, int, tuple[str, ...]], ...]:
    members: dict[int, set[int]] = {
        n: set() for n, size in sizes.most_common(_MOST_GROUPS) if size > 1
    }
    for group, text in zip(groups, matching.left.of_row, strict=True):
        members.get(group, set()).add(text)

    def describe(texts: list[int]) -> tuple[str, ...]:
        """They are taken from across the group, so that a wrong link is likely to show."""
        places = {at * (len(texts) - 1) // (_MOST_TEXTS - 1) for at in range(_MOST_TEXTS)}
        rows = (matching.left.cells[texts[at]] for at in sorted(places))
        return tuple(" ".join(", ".join(filter(None, row)).split())[:_TEXT_LENGTH] for row in rows)

    return tuple((n, sizes[n], describe(sorted(texts))) for n, texts in members.items())
