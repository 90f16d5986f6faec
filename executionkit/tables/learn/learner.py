"""A `Labelling` in which the model answers only some rows, and a classifier the others."""

import hashlib
from collections import Counter
from collections.abc import Callable

import numpy as np

from ..._request import openai_fields
from ...engine.provider_info import read_providers
from ...journal.format import digest
from ...patterns.batch._runner import each_provider
from .._asking import Asker
from .._labelling import Labelling
from .._rows import CLASSIFIER, MODEL, Cells
from . import _stored
from ._plan import NOTHING_GUESSED, Frozen, Target, cut_of, freeze
from ._sentences import SentenceModel
from ._summary import Summary
from ._training import FAILED, NOT_ASKED, Indexes, Table

_LEAST_TEXTS = 200  # With fewer, the first sample and the audit would be most of the table.
_MOST_REOPENED = 100  # If more rows have lost a person's label, it pays to learn again.
_BATCHED_ROUNDS = 2  # With the first sample, the audit and the rest, that makes five.
_START, _END = 1500, 500  # The classifier reads this many characters at each end of a long row.


class Learner:
    """Making one may download the sentence model, and raises `ValueError` if that fails.

    Rows are taken in the order of their random keys, so the table's own order changes nothing.
    """

    def __init__(self, labelling: Labelling, report: Callable[[str], None]) -> None:
        assert labelling.job.labels
        assert labelling.choice.agreement
        self._labelling, self._report = labelling, report
        self._labels, self._agreement = labelling.job.labels, labelling.choice.agreement
        self._numbers = {label: number for number, label in enumerate(self._labels.values)}
        self._groups, keys = np.asarray(labelling.groups), np.asarray(labelling.keys)
        rows = np.flatnonzero(self._groups >= 0)
        self._rows = rows[np.argsort(keys[rows], kind="stable")]
        self._keys_digest = hashlib.blake2b(keys[self._rows].astype("<u8").tobytes()).hexdigest()
        is_large = len(np.unique(self._groups[rows])) >= _LEAST_TEXTS
        self._sentences = SentenceModel() if is_large else None
        self._audited: Counter[tuple[int, int]] = Counter()

    async def run(self, asker: Asker) -> None:
        """The guesses count only at the very end, so a run that stops has none."""
        labelling, self._asker = self._labelling, asker.in_rounds()
        if self._sentences is None:
            await labelling.run(asker)
            return
        await labelling.replay(asker)
        frozen = await self._load_or_freeze()
        order = self._rows[frozen.order]
        await self._ask(order[frozen.audit], "Audit")
        answers = self._answers(order[frozen.audit])
        cut = cut_of(frozen, answers, labelling.choice.confidence)
        trusted = np.setdiff1d(order[:cut], list(labelling.doubted))
        await self._ask(np.setdiff1d(self._rows[self._open_places()], trusted), "The hard rows")
        inside = frozen.audit < cut
        guesses = frozen.guesses[frozen.audit[inside]]
        self._audited.update(zip(guesses.tolist(), answers[inside].tolist(), strict=True))
        cells = [Cells([[label]], CLASSIFIER, usd=0.0) for label in self._labels.values]
        by_row: list[Cells | None] = [None] * len(self._groups)
        for at, number in zip(order[:cut], frozen.guesses, strict=False):
            by_row[at] = cells[number]
        labelling.guesses, labelling.allowed = by_row, frozen.allowed

    async def _load_or_freeze(self) -> Frozen:
        labelling, run = self._labelling, self._asker.run
        models = [e for each in each_provider(self._asker.provider) for e in read_providers(each)]
        rounds = _BATCHED_ROUNDS if any(each.is_batched for each in models) else None
        target = Target(self._agreement, labelling.choice.confidence, rounds)
        # A person's labels are left out. They only replace others, so the audit still holds.
        about = [self._keys_digest, self._labels.instruction, labelling.job.votes, *target[:2]]
        how = [run._system, run._temperature, openai_fields(run.settings)]
        job = digest([*about, *how, [each.name for each in models]])
        frozen = await _stored.load(job)
        if frozen and len(np.intersect1d(frozen.given, self._open_places())) <= _MOST_REOPENED:
            return frozen
        frozen = await self._freeze(target)
        if len(frozen.audit):  # Otherwise a later run may try again, if its rows fail less.
            _stored.store(job, frozen)
        return frozen

    def _open_places(self) -> Indexes:
        """The places in the random order of the rows that no person has labelled."""
        return np.flatnonzero(~np.isin(self._rows, list(self._labelling.given)))

    async def _freeze(self, target: Target) -> Frozen:
        assert self._sentences
        places = self._open_places()
        groups, firsts, text_of = np.unique(
            self._groups[self._rows[places]], return_index=True, return_inverse=True
        )
        by_key = np.argsort(firsts)
        groups, text_of = groups[by_key], np.argsort(by_key)[text_of]
        if len(groups) < _LEAST_TEXTS:
            return NOTHING_GUESSED
        texts, taught = self._read_texts()
        answers = self._answers(groups)

        async def ask(some: Indexes, name: str) -> None:
            await self._ask(groups[some], name)
            answers[some] = self._answers(groups[some])

        texts, counts = [texts[at] for at in groups], np.bincount(text_of)
        table = Table(texts, counts, answers, len(self._numbers), ask, taught, self._report)
        frozen = await freeze(table, text_of, self._sentences, target)
        given = np.setdiff1d(np.arange(len(self._rows)), places)
        return frozen._replace(order=places[frozen.order], given=given)

    def _read_texts(self) -> tuple[list[str], list[tuple[str, int]]]:
        """Each row's text, and the examples that labels, known rows and corrections give."""
        labelling, given, texts, examples = self._labelling, self._labelling.given, [], []
        for at, row in enumerate(labelling.read_rows()):
            prompt = row.prompt if isinstance(row, Cells) else row
            text = labelling.job.template.cells_in(prompt) if isinstance(prompt, str) else ""
            texts.append(text if len(text) <= _START + _END else f"{text[:_START]} {text[-_END:]}")
            if at in given and text.strip() and (label := given[at].lines[0][0]) in self._numbers:
                examples.append((texts[-1], self._numbers[label]))
        named = [(text.replace("_", " "), n) for n, text in enumerate(self._labels.in_words)]
        # Only some may be used, and in a sorted table the first would all be alike.
        return texts, named + sorted(examples, key=digest)

    async def _ask(self, rows: Indexes, name: str) -> None:
        if prompts := self._labelling.prompts(rows.tolist()):
            so_far = self._labelling.answered
            self._report(f"{name}: asking about {len(prompts):,} rows, after {so_far:,} so far.")
            await self._labelling.ask(self._asker, prompts)

    def _answers(self, rows: Indexes) -> Indexes:
        found = map(self._labelling.answer_to, rows.tolist())
        numbers = (
            NOT_ASKED if each is None else self._numbers[each.lines[0][0]] if each.lines else FAILED
            for each in found
        )
        return np.fromiter(numbers, np.intp, len(rows))

    def summary(self) -> Summary:
        labelling, labels = self._labelling, self._labels.values
        rows: Counter[str | None] = Counter()
        calls = {MODEL: set[int](), CLASSIFIER: set[int]()}
        usd = 0.0
        for at, cells in labelling.rows():
            rows[cells.source] += 1
            if cells.source in calls:
                calls[cells.source].add(labelling.groups[at])
                usd += cells.usd or 0
        wrong = [(pair, count) for pair, count in self._audited.most_common() if pair[0] != pair[1]]
        return Summary(
            rows[MODEL],
            rows[CLASSIFIER],
            usd / len(calls[MODEL]) * len(calls[CLASSIFIER]) if usd else None,
            self._agreement,
            labelling.choice.confidence,
            labelling.allowed,
            self._audited.total(),
            tuple((labels[a], labels[b] if b >= 0 else None, count) for (a, b), count in wrong),
        )
