"""Each label's share of a table, and its interval when only a sample of the rows is labelled."""

import bisect
import math
from collections.abc import Hashable, Mapping
from typing import NamedTuple

_TAIL = 0.025


class Share(NamedTuple):
    share: float
    low: float
    high: float

    def widened(self, by: float) -> "Share":
        return Share(self.share, max(self.low - by, 0.0), min(self.high + by, 1.0))


def shares_of(
    counts: Mapping[Hashable, int], known: Mapping[Hashable, int], drawn: int, among: int
) -> dict[Hashable, Share]:
    """The shares in a table that has the `known` rows, and `among` others.

    `drawn` of the others were taken at random, and have the `counts`. One that failed may have any
    label, so it widens every interval.
    """
    answered, total = sum(counts.values()), sum(known.values()) + among
    shares = {}
    for label in {**counts, **known}:
        count, sure = counts.get(label, 0), known.get(label, 0)
        least = _least(count, drawn, among)
        most = among - _least(answered - count, drawn, among)
        likely = among * count / answered if answered else 0
        shares[label] = Share(*((sure + each) / max(total, 1) for each in (likely, least, most)))
    return shares


def _least(hits: int, drawn: int, among: int) -> int:
    """The fewest rows of a kind with which `hits` of them in the sample is no rare event.

    This exact bound holds for a rare label too, where one from the normal curve does not.
    """

    def is_likely(rows: int) -> bool:
        return 1 - chance_of_at_most(hits - 1, among, rows, drawn) > _TAIL

    return bisect.bisect_left(range(among - drawn + hits), True, lo=hits, key=is_likely)


def chance_of_at_most(hits: int, rows: int, marked: int, drawn: int) -> float:
    """The hypergeometric distribution: of `rows`, some are `marked`, and some are `drawn`."""
    mean = drawn * marked / max(rows, 1)
    reach = 8 * math.sqrt(drawn) / 2  # Eight times the largest spread. Beyond it there is nothing.
    first = max(0, drawn + marked - rows, math.floor(mean - reach))
    last = min(hits, marked, drawn, math.ceil(mean + reach))
    every = _log_ways(rows, drawn)
    ways = (
        _log_ways(marked, n) + _log_ways(rows - marked, drawn - n) for n in range(first, last + 1)
    )
    return math.fsum(math.exp(each - every) for each in ways)


def _log_ways(count: int, chosen: int) -> float:
    return math.lgamma(count + 1) - math.lgamma(chosen + 1) - math.lgamma(count - chosen + 1)
