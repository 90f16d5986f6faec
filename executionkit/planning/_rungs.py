"""Choosing a cascade's rule from a pilot, by fixed-sequence testing.

The rungs are tested in an order that no pilot can change, and the walk stops at the first that
fails. So the chance of passing any bad rung is at most that of passing the first bad one.
"""

import math
from collections.abc import Hashable, Sequence
from statistics import fmean
from typing import NamedTuple

from ..patterns._cascade_plan import Answers, Rule


class Rung(NamedTuple):
    share: float
    rule: Rule


class PilotItem(NamedTuple):
    """One item's answers, and what each cost. An answer that could not be read is `None`."""

    cheap: Answers
    cheap_costs: Sequence[float]
    strong: Hashable | None
    strong_cost: float


RUNGS = (
    *(Rung(tenths / 10, Rule(3, 3)) for tenths in range(1, 11)),
    *(Rung(1.0, Rule(2, cap)) for cap in (2, 4, 8)),
    Rung(1.0, Rule(2, 8, escalates=False)),
    Rung(1.0, Rule(1, 1)),
)
STRONG_ALONE = Rung(0.0, Rule(3, 3))
_RULES = {rung.rule for rung in RUNGS}
FIRST_SAMPLES = max(rule.lead for rule in _RULES)
MOST_SAMPLES = max(rule.cap for rule in _RULES)


def needs_more_samples(answers: Answers) -> bool:
    """Whether any rung's vote would go on after these cheap answers."""
    return any(rule.samples_used(answers) > len(answers) for rule in _RULES)


def choose_rung(
    items: Sequence[PilotItem], failed: int, agreement: float, confidence: float
) -> tuple[Rung, float]:
    """The cheapest rung that passes, and its cost where the strong model alone costs 1.

    Nothing is known of the `failed` items, so each counts as a disagreement at every rung.
    """
    strong_cost = fmean(each.strong_cost for each in items)
    best, least = STRONG_ALONE, strong_cost
    trials = {rule: [follow(rule, each) for each in items] for rule in _RULES}
    for rung in RUNGS:
        disagreements, costs = zip(*trials[rung.rule], strict=True)
        wrong, count = sum(disagreements) + failed, len(items) + failed
        if binomial_cdf(wrong, count, _tolerance(agreement, rung.share)) > 1 - confidence:
            break
        if (cost := rung.share * fmean(costs) + (1 - rung.share) * strong_cost) < least:
            best, least = rung, cost
    return best, least / strong_cost if strong_cost else 1.0


def follow(rule: Rule, item: PilotItem) -> tuple[bool, float]:
    """Whether the rule accepts an answer that is not the strong model's, and what it costs."""
    drawn = rule.samples_used(item.cheap)
    answer, cost = rule.accepted(item.cheap[:drawn]), sum(item.cheap_costs[:drawn])
    return (False, cost + item.strong_cost) if answer is None else (answer != item.strong, cost)


def least_pilot(agreement: float, confidence: float, share: float) -> int:
    """The fewest items with which a rung of that share passes, if none of them disagrees."""
    if (tolerance := _tolerance(agreement, share)) == 1:
        return 1
    return max(1, math.ceil(math.log(1 - confidence) / math.log1p(-tolerance)))


def _tolerance(agreement: float, share: float) -> float:
    """How often the items in the share may disagree, since all the others agree."""
    return min(1.0, (1 - agreement) / share)


def binomial_cdf(most: int, count: int, chance: float) -> float:
    if chance == 1:
        return float(most >= count)

    def log_term(hits: int) -> float:  # In logarithms, since a large pilot would overflow a float.
        ways = math.lgamma(count + 1) - math.lgamma(hits + 1) - math.lgamma(count - hits + 1)
        return ways + hits * math.log(chance) + (count - hits) * math.log1p(-chance)

    return math.fsum(math.exp(log_term(hits)) for hits in range(most + 1))
