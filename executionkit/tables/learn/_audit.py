"""The audit that proves the guarantee, and the forecast that chooses its size.

The rows that a frozen classifier may label are put in order, surest first, and some are drawn at
random and asked about. Suppose that we keep its labels up to the (w + 1)th disagreement among
those. More than E wrong labels are then left only if the audit drew at most w of the first
E + 1 + w wrong ones. That chance is hypergeometric, whatever the classifier and the table are.
The forecast only decides what this costs.
"""

import math
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special, stats

_TOLERATED = np.unique(np.geomspace(1, 5000, 40).astype(int)) - 1  # The values of w to try.
_LUCK = (np.arange(10) + 0.5) / 10  # Evenly spread chances, over which a forecast takes its mean.
_MISJUDGED = np.array([[0.7], [1.0], [1.6]])  # The true rate of errors, over the forecast one.
_MOST_WRONG = 1 / 3  # Labels that are wrong more often are of no use, even if they are few.
_LEAST_CHANCE = 0.005  # No classifier is surer than this, since the model itself is not.


def allowance(rows: int, agreement: float, commonest_share: float) -> int:
    """How many labels may be wrong. Where one label is most of the table, fewer may."""
    return math.floor((1 - agreement) * rows * min(1, 2 * (1 - commonest_share)) + 1e-9)


def tolerated(rows: int, drawn: int, allowed: int, confidence: float) -> int:
    """The largest w for an audit of `drawn` among `rows`, or -1 if not even 0 would do."""
    low, high = -1, min(drawn, max(rows - allowed - 1, -1))
    while low < high:
        middle = (low + high + 1) // 2
        is_safe = stats.hypergeom.cdf(middle, rows, allowed + 1 + middle, drawn) <= 1 - confidence
        low, high = (middle, high) if is_safe else (low, middle - 1)
    return low


def find_cut(
    rows: int, drawn: NDArray[np.intp], is_wrong: NDArray[np.bool_], allowed: int, confidence: float
) -> int:
    """How many of the ordered rows may keep the classifier's label. `drawn` has sorted places."""
    most, wrong = tolerated(rows, len(drawn), allowed, confidence), drawn[is_wrong]
    if rows - len(drawn) <= allowed:  # Too few are left to break the guarantee.
        most = len(drawn)
    cut = 0 if most < 0 else int(wrong[most]) if most < len(wrong) else rows
    audited = is_wrong[drawn < cut]
    return cut if len(audited) and audited.mean() <= _MOST_WRONG else 0


class Forecast(NamedTuple):
    """In rows: the audit's best size, those past the cut, and those left to the classifier."""

    audit: int
    uncertain: float
    saved: float


def chances_of_error(
    margins: NDArray[np.float32], seen: NDArray[np.float32], was_wrong: NDArray[np.bool_]
) -> NDArray[np.float64]:
    """From a logistic curve through the margins that have been `seen`, which never rises."""
    seen, wrong = np.append(seen, [0, 0, 1]), np.append(was_wrong, [1, 0, 0.05])

    def loss(curve: NDArray[np.float64]) -> float:
        odds = curve[0] - curve[1] * seen
        return float((np.logaddexp(0, odds) - wrong * odds).sum())

    start, slope = optimize.minimize(loss, [0, 3], bounds=[(None, None), (0, None)]).x
    return np.asarray(np.maximum(special.expit(start - slope * margins), _LEAST_CHANCE))


def forecast(
    chances: NDArray[np.float64], weights: NDArray[np.float64], allowed: int, confidence: float
) -> Forecast:
    """For rows with these chances of a wrong label, each of which stands for `weights` rows."""
    order, total = np.argsort(chances), round(weights.sum())
    rows = np.append(0, np.cumsum(weights[order]))
    errors = np.append(0, np.cumsum((chances * weights)[order]))
    best = Forecast(0, total, 0)
    for most in _TOLERATED:
        share = special.betaincinv(most + 1, allowed + 1, confidence)  # The least for this w.
        passed = special.gammaincinv(most + 1, _LUCK) / share  # The errors before the cut.
        saved = np.interp(passed / _MISJUDGED, errors, rows).mean() * (1 - share)
        if saved > best.saved:
            cut = np.interp((most + 1) / share, errors, rows)
            best = Forecast(math.ceil(share * total), float(total - cut), float(saved))
    return best
