"""How many matches a search misses, as measured on a sample of rows that are shown more."""

import math
from collections.abc import Collection, Hashable, Sequence

from .._shares import Share, shares_of

NEXT = 90  # A row of the sample is shown this many more candidates.
MOST_CANDIDATES = 1000  # For a row, in all its calls.
WIDTHS = (2, 5, 10, 20, 50, 100, 200)
TOO_MANY = 0.02  # If a larger share of the matches is missed, the search is widened.

_FEW_ENOUGH = 0.005
_MOST_FULL = 0.1  # Each such row takes another call.
_LEAST_SAMPLE = 10
_MANY = 5  # The merged ranking has some far rows near its top, so not all need match.

Ranks = Collection[int]  # Where a row's matches are among its nearest rows, from 0.


def sample_size(rows: int) -> int:
    return max(_LEAST_SAMPLE, min(rows // 5, round(3 * math.sqrt(rows))))


def is_full(ranks: Ranks, start: int, shown: int) -> bool:
    """Whether so many of the last candidates matched that the next ones may match too."""
    return shown > 0 and sum(rank >= start for rank in ranks) >= min(shown, max(_MANY, shown / 3))


def reach(ranks: Ranks, width: int) -> int:
    """How many candidates a row with these matches would be shown, outside the sample."""
    start = 0
    while is_full([rank for rank in ranks if rank < width], start, width - start):
        start, width = width, 2 * width
    return width


def better_width(sample: Sequence[Ranks], width: int, *, counts_full_rows: bool) -> int:
    """`width` if it is enough for the sample, or else the least one that is well enough."""

    def is_enough(width: int, most_missed: float) -> bool:
        reaches = [reach(ranks, width) for ranks in sample]
        missed = sum(
            rank >= end for ranks, end in zip(sample, reaches, strict=True) for rank in ranks
        )
        full = sum(end > width for end in reaches) * counts_full_rows
        return missed <= most_missed * sum(map(len, sample)) and full <= _MOST_FULL * len(sample)

    if is_enough(width, TOO_MANY) or not (wider := [each for each in WIDTHS if each > width]):
        return width
    return next((each for each in wider if is_enough(each, _FEW_ENOUGH)), wider[-1])


def missed_share(missed: Sequence[int], drawn: int, rows: int, found: int) -> Share:
    """The share of all matches that are missed, with a 95% interval.

    Args:
        missed: For each row of the sample that did not fail, how many of its matches were missed.
        drawn: The size of the sample.
        rows: How many rows it was drawn from.
        found: How many of all those rows' matches were not missed.
    """
    sizes = [each for each in missed if each]
    counts: dict[Hashable, int] = {True: len(sizes), False: len(missed) - len(sizes)}
    # Rows are drawn, and not matches. So the exact interval is for the rows that miss any.
    share, low, high = (
        each * rows - len(sizes) for each in shares_of(counts, {}, drawn, rows)[True]
    )
    usual = sum(sizes) / len(sizes) if sizes else 1
    most = max([*sizes, 1, found / rows])
    others = share * usual, low * min(sizes, default=1), high * most
    totals = (sum(sizes) + max(each, 0) for each in others)
    return Share(*(each / (each + found) if each else 0.0 for each in totals))
