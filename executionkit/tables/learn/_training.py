"""Training the classifier in rounds, each on the texts of which it is least sure."""

import asyncio
import math
from collections import deque
from collections.abc import Awaitable, Callable, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from ._audit import Forecast, chances_of_error, forecast
from ._classifier import Classifier, Features, Grams, Scores, margins_of

Indexes = NDArray[np.intp]
NOT_ASKED, FAILED = -1, -2

_POOL = 20_000  # The texts from which examples are chosen. The others are only scored, at the end.
_MOST_EXAMPLES = 4000  # A fit takes memory by their square.
_MOST_WITH_PROBES = 6000
_GROWTH = 0.3
_TEXTS_AT_ONCE = 1000
_FIRST_PROBE = 8  # Rows for each rare label.
_RARE_HITS = 0.1  # A rare label has stopped turning up once a smaller share of a probe has it.


class Sentences(Protocol):
    def vectors(self, texts: Sequence[str]) -> NDArray[np.float32]: ...


class Table(NamedTuple):
    """A table's different texts, in a random order.

    Attributes:
        rows: How many rows have each.
        answers: The number of the model's label for each, `NOT_ASKED` or `FAILED`.
        ask: Has the model answer some, which changes `answers`. It takes a name for the round.
        taught: Other texts whose label is known, each with that label's number.
    """

    texts: Sequence[str]
    rows: Indexes
    answers: Indexes
    labels: int
    ask: Callable[[Indexes, str], Awaitable[None]]
    taught: Sequence[tuple[str, int]]
    report: Callable[[str], None]


class Trainer:
    """Its slow work runs in a thread, a little at a time, so that a run can be stopped.

    Args:
        first: The text of each row of the first, random sample.
    """

    def __init__(
        self, table: Table, first: Indexes, sentences: Sentences, allowed: int, confidence: float
    ) -> None:
        self._table, self._sentences = table, sentences
        self._first = first[table.answers[first] >= 0]
        # For the last rounds, the rows' margins before they were asked, and which were wrong.
        self._trials: deque[tuple[NDArray[np.float32], NDArray[np.bool_]]] = deque(maxlen=2)
        self._allowed, self._confidence = allowed, confidence
        self._classifier, self._taught = (
            Classifier(table.labels),
            table.taught[: _MOST_EXAMPLES // 2],
        )
        # Answers that an earlier run paid for may lie anywhere.
        answered = np.flatnonzero(table.answers >= 0)[:_MOST_EXAMPLES]
        self._pool = np.union1d(np.arange(min(len(table.texts), _POOL)), answered)
        self._probes = np.full(table.labels, _FIRST_PROBE)

    async def train(self, most_rounds: int | None) -> None:
        texts = [*(self._table.texts[at] for at in self._pool), *(text for text, _ in self._taught)]
        self._table.report(f"Reading {len(self._pool):,} rows on this machine.")
        self._grams = await asyncio.to_thread(Grams, texts)
        vectors = [await asyncio.to_thread(self._sentences.vectors, e) for e in _in_parts(texts)]
        self._features = Features(
            await asyncio.to_thread(self._grams.of, texts), np.vstack(vectors)
        )
        rounds = 0
        while True:
            await asyncio.to_thread(self._fit)
            left = None if most_rounds is None else most_rounds - rounds
            if left == 0:
                return
            probes, expected = self._probe_rare_labels(), await asyncio.to_thread(self._forecast)
            chosen = np.union1d(self._least_sure(expected, left), np.hstack([[], *probes.values()]))
            if not len(chosen):
                return
            rounds += 1
            await self._table.ask(self._pool[chosen := chosen.astype(np.intp)], "Learning")
            self._trials.append(self._trial(chosen))
            for label, places in probes.items():
                hits = np.sum(self._table.answers[self._pool[places]] == label)
                self._probes[label] = 3 * hits if hits >= _RARE_HITS * len(places) else 0

    def _fit(self) -> None:
        size, answers = len(self._pool), self._table.answers[self._pool]
        own = np.flatnonzero(answers >= 0)[: _MOST_WITH_PROBES - len(self._taught)]
        places = np.append(own, size + np.arange(len(self._taught)))
        labels = np.append(answers[own], [label for _, label in self._taught]).astype(np.intp)
        left_out = self._classifier.fit(self._features.take(places), labels)[: len(own)]
        self._fitted = places, labels
        self._scores: Scores = self._classifier.scores(self._features)[:size]
        self._scores[own] = left_out
        self._open, self._examples = np.flatnonzero(answers == NOT_ASKED), len(places)

    def _trial(self, places: Indexes) -> tuple[NDArray[np.float32], NDArray[np.bool_]]:
        scores, answers = self._scores[places], self._table.answers[self._pool[places]]
        return margins_of(scores), scores.argmax(axis=1) != answers

    def _forecast(self) -> Forecast:
        """The pool also stands for the rows outside it."""
        table = self._table
        rows, is_open = table.rows[self._pool], table.answers == NOT_ASKED
        inside = rows * is_open[self._pool]
        outside = (table.rows[is_open].sum() - inside.sum()) / rows.sum()
        return self.forecast(margins_of(self._scores), inside + outside * rows)

    def forecast(self, margins: NDArray[np.float32], weights: NDArray[np.float64]) -> Forecast:
        return forecast(self._chances(margins), weights, self._allowed, self._confidence)

    def _chances(self, margins: NDArray[np.float32]) -> NDArray[np.float64]:
        """An example that was chosen for being hard would show too many errors when left out."""
        seen = zip(self._trial(np.unique(self._first)), *self._trials, strict=True)
        return chances_of_error(margins, *map(np.hstack, seen))

    def _least_sure(self, expected: Forecast, rounds_left: int | None) -> Indexes:
        """Rows that would be asked about in any case. Asked now, they also teach the classifier."""
        step = _GROWTH * self._examples
        if rounds_left:  # Grow evenly to about the size at which small steps would end.
            final = min(self._examples + expected.uncertain / 2, _MOST_EXAMPLES)
            step = self._examples * ((final / self._examples) ** (1 / rounds_left) - 1)
        count = min(step, expected.uncertain / 2, _MOST_EXAMPLES - self._examples)
        if count < 0.05 * self._examples:
            return self._open[:0]
        return self._open[np.argsort(margins_of(self._scores[self._open]))[: math.ceil(count)]]

    def _probe_rare_labels(self) -> dict[int, Indexes]:
        """For each rare label, the rows that are likeliest to have it and to be given another."""
        answers, best = self._table.answers[self._pool], self._scores.argmax(axis=1)
        labels = np.where(answers >= 0, answers, best)
        counts = np.bincount(labels, self._table.rows[self._pool], self._table.labels)
        drawn = np.bincount(self._table.answers[self._first], minlength=self._table.labels)
        is_rare = (
            np.maximum(counts / counts.sum(), drawn / drawn.sum()) < 1 / self._table.labels / 4
        )
        probes = {}
        for label in np.flatnonzero(is_rare & (self._probes > 0)):
            missed = self._open[best[self._open] != label]
            if len(missed) and self._examples < _MOST_WITH_PROBES:
                count = max(self._probes[label], _FIRST_PROBE)
                probes[int(label)] = missed[np.argsort(-self._scores[missed, label])[:count]]
        return probes

    async def guess(self) -> tuple[Indexes, NDArray[np.float32]]:
        """The classifier's label and its margin, for each text that has not been asked about."""
        table = self._table
        labels = np.zeros(len(table.texts), np.intp)
        margins = np.zeros(len(table.texts), np.float32)
        labels[self._pool], margins[self._pool] = self._scores.argmax(1), margins_of(self._scores)
        others = np.setdiff1d(np.flatnonzero(table.answers == NOT_ASKED), self._pool)
        if len(others):
            await asyncio.to_thread(self._fit_quick)
        for start in range(0, len(others), _TEXTS_AT_ONCE):
            if not start % _POOL:
                table.report(f"Reading the other rows: {start:,} of {len(others):,}.")
            some = others[start : start + _TEXTS_AT_ONCE]
            scores = await asyncio.to_thread(self._score, [table.texts[at] for at in some])
            labels[some], margins[some] = scores.argmax(axis=1), margins_of(scores)
        # The n-grams were listed from the pool, so margins outside it have another scale. Both are
        # random rows, so each gets the margin that its rank has in the pool.
        places, in_pool = np.linspace(0, len(self._pool) - 1, len(others)), margins[self._pool]
        ranked = np.interp(places, np.arange(len(in_pool)), np.sort(in_pool))
        margins[others[np.argsort(margins[others])]] = ranked
        return labels, margins

    def _fit_quick(self) -> None:
        """Sentence vectors take nearly all the time, and a plain row needs only its n-grams.

        A second classifier has the n-grams alone, and a row is plain if its margin there is large.
        In the pool, such rows must get the whole classifier's label, and must seldom be wrong.
        """
        plain, (places, labels) = Features.of_grams(self._features.grams), self._fitted
        self._quick = Classifier(self._table.labels)
        self._quick.fit(plain.take(places), labels)
        quick, whole = self._quick.scores(plain.take(self._open)), self._scores[self._open]
        order, rows = np.argsort(-margins_of(quick)), np.arange(1, len(quick) + 1)
        differ = np.cumsum((quick.argmax(axis=1) != whole.argmax(axis=1))[order]) / rows
        wrong = np.cumsum(self._chances(margins_of(whole))[order]) / rows
        allowed = self._allowed / self._table.rows.sum()
        is_plain = (differ <= allowed / 20) & (wrong <= 0.7 * allowed)
        self._plain_margin = margins_of(quick)[order][is_plain].min(initial=np.inf)

    def _score(self, texts: Sequence[str]) -> Scores:
        scores = self._quick.scores(Features.of_grams(grams := self._grams.of(texts)))
        if len(hard := np.flatnonzero(margins_of(scores) < self._plain_margin)):
            vectors = self._sentences.vectors([texts[at] for at in hard.tolist()])
            scores[hard] = self._classifier.scores(Features(grams[hard], vectors))
        return scores


def _in_parts(texts: Sequence[str]) -> list[Sequence[str]]:
    return [texts[at : at + _TEXTS_AT_ONCE] for at in range(0, len(texts), _TEXTS_AT_ONCE)]
