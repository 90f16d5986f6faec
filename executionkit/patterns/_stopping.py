"""When a vote may stop early. Nothing here makes a call."""

from __future__ import annotations

import bisect
import math
from typing import NamedTuple

from ..types import TerminationReason


class Race(NamedTuple):
    """Where a vote stands."""

    first: float  # The votes for the leading answer.
    second: float
    answered: int
    failed: int
    left: int

    def verdict(self, confidence: float) -> TerminationReason | None:
        """Why the vote can stop now, if it can."""
        if self.first == self.second or self.answered <= self.failed:
            return None
        # The margin lets an exact 15/16 reach a confidence of 0.9375.
        if confidence < 1 and _doubt(self.first, self.second) <= (1 - confidence) * (1 + 1e-9):
            return TerminationReason.CONFIDENT
        return TerminationReason.DECIDED if 0 < self.left < self.first - self.second else None

    def next_wave(self, confidence: float) -> int:
        """The fewest samples that could end the vote, by all going to the leader."""

        def ends(more: int) -> bool:
            first, answered, left = self.first + more, self.answered + more, self.left - more
            return bool(Race(first, self.second, answered, self.failed, left).verdict(confidence))

        return bisect.bisect_left(range(self.left), True, key=ends)


def _doubt(first: float, second: float) -> float:
    """P(Beta(first + 1, second + 1) <= 1/2), for `first` above `second`.

    That is the chance of at most `second` heads in `first + second + 1` tosses of a fair coin.
    """
    tosses, heads = first + second + 1, second
    ways = math.lgamma(tosses + 1) - math.lgamma(heads + 1) - math.lgamma(tosses - heads + 1)
    term, total = math.exp(ways - tosses * math.log(2)), 0.0
    while term > total * 1e-17:  # The terms only shrink, and reach 0 below no heads.
        total += term
        term *= heads / (tosses - heads + 1)
        heads -= 1
    return total
