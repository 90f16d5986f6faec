"""The steps of a run: a first sample, training, an audit, and the cut.

The first sample is about 3 * sqrt(N) of the N rows. Known, corrected, empty and failed rows do not
count as wrong labels. A guess never replaces an answer of the model's.
"""

import hashlib
import math
from typing import NamedTuple

import numpy as np

from ._audit import allowance, find_cut
from ._training import FAILED, NOT_ASKED, Indexes, Sentences, Table, Trainer

_NONE = np.zeros(0, np.intp)
_FIRST_ROWS = 60, 1000  # The fewest and the most.


class Target(NamedTuple):
    agreement: float
    confidence: float
    most_rounds: int | None = None  # Of training, after the first sample.


class Frozen(NamedTuple):
    """All that is fixed before the audit is asked about.

    Attributes:
        order: The rows that the classifier may label, surest first.
        guesses: Its label for each of those.
        audit: The places in `order` that are drawn, sorted.
        allowed: How many labels may be wrong.
        given: The rows that had a person's label.
    """

    order: Indexes
    guesses: Indexes
    audit: Indexes
    allowed: int
    given: Indexes = _NONE


NOTHING_GUESSED = Frozen(_NONE, _NONE, _NONE, 0)


async def freeze(table: Table, text_of: Indexes, sentences: Sentences, target: Target) -> Frozen:
    """`text_of` has the number of each row's text, for the rows in a random order."""
    least, most = _FIRST_ROWS
    first = text_of[: min(max(round(3 * math.sqrt(len(text_of))), least), most)]
    await table.ask(np.unique(first), "First sample")
    counts = np.bincount(table.answers[first][table.answers[first] >= 0], minlength=1)

    def allowed() -> int:
        rows = int(np.sum(table.answers[text_of] != FAILED))
        return allowance(rows, target.agreement, counts.max() / counts.sum() if counts.any() else 1)

    if not allowed() or NOT_ASKED not in table.answers:
        return NOTHING_GUESSED
    trainer = Trainer(table, first, sentences, allowed(), target.confidence)
    await trainer.train(target.most_rounds)
    labels, margins = await trainer.guess()
    rows = np.flatnonzero(table.answers[text_of] == NOT_ASKED)
    order = rows[np.argsort(-margins[text_of[rows]], kind="stable")]
    guesses = labels[text_of[order]]
    size = trainer.forecast(margins[text_of[order]], np.ones(len(order))).audit
    seed = hashlib.blake2b(order.tobytes() + guesses.tobytes() + table.answers.tobytes()).digest()
    audit = np.random.default_rng(list(seed)).choice(len(order), size, replace=False)
    return Frozen(order, guesses, np.sort(audit), allowed())


def cut_of(frozen: Frozen, answers: Indexes, confidence: float) -> int:
    """How many rows of the order keep their guess, given the model's `answers` to the audit."""
    is_wrong = answers != frozen.guesses[frozen.audit]  # A row that failed counts as wrong.
    return find_cut(len(frozen.order), frozen.audit, is_wrong, frozen.allowed, confidence)
