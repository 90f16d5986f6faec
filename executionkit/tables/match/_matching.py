"""One run of a matching: which candidates each row is shown, and what came of it.

A random sample is shown 90 more candidates, which decides how many every row gets, up to 200. A
row with five or more matches among ten gets more, up to 1,000. If all its candidates match, it is
also shown ten far rows, and it fails if those match too. If at most 5% of the rows have no match,
those rows are shown the next 90.
"""

import asyncio
import bisect
import hashlib
import heapq
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np
from scipy import sparse
from scipy.sparse.csgraph import connected_components

from ...errors import ExecutionKitError
from ...types import Outcome
from .._asking import Asker
from .._rows import describe_failure
from .._shares import Share
from . import _missed, _stored
from ._missed import MOST_CANDIDATES, NEXT
from ._question import prompt_for
from ._search import Positions, Search
from ._texts import Texts

T = TypeVar("T")

_IN_A_CALL = 100
_FIRST_DEPTH, _FULL_DEPTH = 150, MOST_CANDIDATES + _IN_A_CALL
_FEW_UNMATCHED = 0.05
_FAR_ROWS = 10  # So many far rows show whether the model takes any row for a match.
_ADVICE = "Make the question stricter, fill in this row, or use a stronger model."
_ANY_MATCHES = f"The model says that even far rows match this one, so none is kept. {_ADVICE}"
_MANY_MATCH = (
    f"Many of the nearest {MOST_CANDIDATES:,} rows match this one, and the others were not shown. "
    "Make the question stricter, or swap the two tables."
)


@dataclass(slots=True)
class RowState:
    """What is known of one of the left table's texts.

    Attributes:
        nearest: The right table's texts, nearest first. A rank is a position in this.
        seen: How many of those it has been given, or has no need to be.
        last: The first rank and the number of the candidates that it was last given.
        paid: How many of them an earlier run asked about. That may be more than `seen`.
        found: The rank of each that matches.
        is_tested: Whether it has been shown far rows.
        open_calls: How many of its questions have no outcome yet.
    """

    nearest: Positions = field(default_factory=lambda: np.empty(0, np.int32))
    seen: int = 0
    last: tuple[int, int] = (0, 0)
    paid: int = 0
    found: tuple[int, ...] = ()
    is_tested: bool = False
    open_calls: int = 0
    usd: float | None = 0.0
    error: str | None = None

    @property
    def matches(self) -> list[int]:
        return [int(self.nearest[rank]) for rank in self.found]

    @property
    def found_so_far(self) -> list[int]:
        """Only these decide what is asked next, so a run that resumes takes the same steps."""
        return [rank for rank in self.found if rank < self.seen]

    @property
    def is_full(self) -> bool:
        return bool(self.found) and _missed.is_full(self.found_so_far, *self.last)


class _Question(NamedTuple):
    row: int
    ranks: Sequence[int]
    is_test: bool = False


class Matching:
    """Making one may download the sentence model, and raises `ValueError` if that fails.

    Args:
        right: For one table, it is `left` itself.
        report: Takes a line about each stage of the work.

    Attributes:
        rows: The state of each of the left table's texts.
        width: How many candidates each row is to be shown.
    """

    def __init__(
        self, left: Texts, right: Texts, candidates: int, seed: int, report: Callable[[str], None]
    ) -> None:
        self.left, self.right, self._report = left, right, report
        self.is_one_table = left is right
        self.others = max(len(right) - self.is_one_table, 0)
        self.search = Search(left, right) if left and self.others else None
        self.first_width = self.width = min(candidates, self.others)
        self.rows = [RowState() for _ in left.cells]
        self._answered = self._looks_again = self._is_over = False

        def key(row: int) -> bytes:
            return hashlib.blake2b(f"{seed} {left.lines[row]}".encode(), digest_size=8).digest()

        size = _missed.sample_size(len(left)) * (self.width < self.others)
        self.sample = sorted(heapq.nsmallest(size, range(len(left)), key))

    async def run(self, asker: Asker) -> None:
        if not self.search:
            return
        self._asker, every = asker, range(len(self.rows))
        self._report(f"Searching {len(self.right):,} rows for those nearest to each row.")
        await _in_steps(self.search.index(), lambda _: None)
        await self._find(every, min(_FIRST_DEPTH, self.others))
        await self._replay()
        await self._choose_width()
        await self._ask("The nearest rows", self._next(every, self.width))
        await self._show_more_to_full_rows()
        rows = self._to_look_at_again()
        self._looks_again = rows is not None
        await self._ask("Rows with no match", self._next(rows or (), self.width + NEXT))
        await self._show_more_to_full_rows()
        self._is_over = True

    def _to_look_at_again(self) -> list[int] | None:
        """Where nearly every row has a match, one with none has probably been missed."""
        asked = ((at, row) for at, row in enumerate(self.rows) if row.seen and not row.open_calls)
        unmatched = [at for at, row in asked if not (row.error or row.found_so_far)]
        if len(unmatched) > _FEW_UNMATCHED * len(self.rows):
            return None
        return sorted(set(unmatched) - set(self.sample))

    async def _choose_width(self) -> None:
        """The sample goes first, so that a wider search takes no more calls for the other rows."""
        end, first = self.width + NEXT, self._next(self.sample, self.width)
        while self.sample:
            await self._ask("Checking the search", [*first, *self._next(self.sample, end)])
            ranks = [self.rows[at].found_so_far for at in self.sample if not self.rows[at].error]
            wider = _missed.better_width(ranks, self.width, counts_full_rows=not self.is_one_table)
            self.width, first = min(wider, self.others), []
            if end >= min(self.width + NEXT // 2, self.others):
                return
            end = self.width + NEXT

    async def _replay(self) -> None:
        """Take each row's recorded answers, from its nearest candidates on."""
        for ranks in await _stored.load():
            rows = [at for at, row in enumerate(self.rows) if row.paid == ranks.start]
            if rows and ranks.stop <= self.others:
                await self._replay_questions([_Question(at, ranks) for at in rows])

    async def _replay_questions(self, questions: list[_Question]) -> None:
        def keep(index: int, outcome: Outcome[Any]) -> None:
            row = self.rows[questions[index].row]
            row.paid, row.open_calls = questions[index].ranks[-1] + 1, 1
            self._keep(questions[index], outcome)

        def prompts_of(indexes: Iterable[int]) -> _Prompts:
            return _Prompts([questions[at] for at in indexes], self._prompt)

        await self._find_deeper(questions)
        await self._asker.replay(_Prompts(questions, self._prompt), prompts_of, keep)

    async def _show_more_to_full_rows(self) -> None:
        """Each time, a row gets as many more as it has had. It needs none of its own group."""
        while full := [at for at, row in enumerate(self.rows) if self._wants_more(row)]:
            seen = {at: row.seen for at, row in enumerate(self.rows)} if self.is_one_table else {}
            groups, questions = self.groups(seen) if seen else None, []
            if groups is not None:
                await self._find(full, min(_FULL_DEPTH, self.others))
            for at in full:
                row = self.rows[at]
                if groups is None:
                    questions += self._next([at], min(2 * row.seen, MOST_CANDIDATES))
                else:
                    outside = np.flatnonzero(groups[row.nearest[row.seen :]] != groups[at])
                    ranks = (outside[: max(self.width, 10)] + row.seen).tolist()
                    questions += self._give(at, ranks)
            await self._ask("Rows with many matches", questions)
        for row in self.rows if not self.is_one_table else ():
            if row.is_full and row.seen < self.others:
                row.error = row.error or _MANY_MATCH

    def _wants_more(self, row: RowState) -> bool:
        return row.is_full and not row.error and row.seen < min(self.others, MOST_CANDIDATES)

    def _next(self, rows: Iterable[int], end: int) -> list[_Question]:
        """The questions that take these rows up to a rank."""
        end = min(end, self.others)
        behind = (at for at in rows if self.rows[at].seen < end and not self.rows[at].error)
        return [each for at in behind for each in self._give(at, range(self.rows[at].seen, end))]

    def _give(self, at: int, ranks: Sequence[int]) -> list[_Question]:
        row = self.rows[at]
        row.last, row.seen = (row.seen, len(ranks)), ranks[-1] + 1 if ranks else row.seen
        unpaid = ranks[bisect.bisect_left(ranks, row.paid) :]
        starts = range(0, len(unpaid), _IN_A_CALL)
        row.open_calls += len(starts)
        return [_Question(at, unpaid[start : start + _IN_A_CALL]) for start in starts]

    async def _find(self, rows: Iterable[int], depth: int) -> None:
        """A deeper search may order the first rows otherwise, and those keep their ranks."""

        def keep(found: dict[int, Positions]) -> None:
            for at, nearest in found.items():
                if len(known := self.rows[at].nearest):
                    nearest = np.concatenate([known, nearest[~np.isin(nearest, known)]])[:depth]
                self.rows[at].nearest = nearest

        assert self.search
        if short := sorted({at for at in rows if len(self.rows[at].nearest) < depth}):
            await _in_steps(self.search.nearest(short, depth), keep)

    async def _find_deeper(self, questions: list[_Question]) -> None:
        deep = (each.row for each in questions if each.ranks[-1] >= _FIRST_DEPTH)
        await self._find(deep, min(_FULL_DEPTH, self.others))

    async def _ask(self, name: str, questions: list[_Question]) -> None:
        """A row that has matched all that it was shown is then shown the farthest rows too."""
        await self._send(name, questions)
        depth, tests = min(_FULL_DEPTH, self.others), []
        for at, row in enumerate(self.rows):
            if self._needs_test(row):
                row.is_tested, row.open_calls = True, row.open_calls + 1
                tests.append(_Question(at, list(range(depth - _FAR_ROWS, depth)), is_test=True))
        await self._send("Rows that match all their candidates", tests)

    def _needs_test(self, row: RowState) -> bool:
        is_large = self.others >= 3 * _FAR_ROWS and row.seen >= _FAR_ROWS
        matches_all = len(row.found) >= _FAR_ROWS and len(row.found_so_far) == row.seen
        return is_large and matches_all and not (row.is_tested or row.error)

    async def _send(self, name: str, questions: list[_Question]) -> None:
        if not questions:
            return
        await self._find_deeper(questions)
        await _stored.add({each.ranks for each in questions if isinstance(each.ranks, range)})
        self._report(f"{name}: asking about {len({each.row for each in questions}):,} rows.")
        try:
            await self._asker.ask(
                _Prompts(questions, self._prompt),
                lambda index, outcome: self._keep(questions[index], outcome),
                has_succeeded=self._answered,
            )
        except ExecutionKitError as error:
            error.metadata.pop("interrupted", None)  # Its indexes are of questions, not of rows.
            raise

    def _in_order(self, question: _Question) -> list[int]:
        """The nearest comes first. The others go by their text, so that a prompt seldom changes."""
        nearest, (first, *others) = self.rows[question.row].nearest, question.ranks
        return [first, *sorted(others, key=nearest.tolist().__getitem__)]

    def _prompt(self, question: _Question) -> str:
        shown = self.rows[question.row].nearest[self._in_order(question)].tolist()
        return prompt_for(self.left.lines[question.row], [self.right.lines[at] for at in shown])

    def _keep(self, question: _Question, outcome: Outcome[Any]) -> None:
        row, usd = self.rows[question.row], outcome.cost.usd
        row.open_calls -= 1
        row.usd = None if usd is None or row.usd is None else round(row.usd + float(usd), 12)
        if outcome.result is None:
            row.error = row.error or describe_failure(outcome)
        elif question.is_test:
            if len(outcome.result.value) == len(question.ranks):
                row.found, row.error = (), _ANY_MATCHES
        else:
            ranks, self._answered = self._in_order(question), True
            row.found = tuple(sorted([*row.found, *(ranks[at] for at in outcome.result.value)]))

    def unfinished(self) -> set[int]:
        """The texts that a run which stopped would have asked about again."""
        if self._is_over or not self.search:
            return set()
        waiting = {at for at in self._to_look_at_again() or () if self.rows[at].seen < self.others}
        waiting -= {at for at in waiting if self.rows[at].seen >= self.width + NEXT}
        for at, row in enumerate(self.rows):
            is_behind = row.seen < self.width or self._wants_more(row) or self._needs_test(row)
            if not row.error and (row.open_calls or is_behind):
                waiting.add(at)
        return waiting

    def groups(self, ends: dict[int, int] | None = None) -> Positions:
        """Each text's group, in one table. `ends` leaves out some rows' matches from a rank on."""
        links = [
            (at, row.nearest[rank])
            for at, row in enumerate(self.rows)
            for rank in row.found
            if rank < (ends or {}).get(at, _FULL_DEPTH)
        ]
        pairs = np.array(links, np.int32).reshape(-1, 2).T
        graph = sparse.coo_matrix((np.ones(len(links)), tuple(pairs)), (len(self.rows),) * 2)
        return np.asarray(connected_components(graph, directed=False)[1], np.int32)

    def missed(self) -> Share:
        """Of the sample's matches, those that a row outside the sample would not have got."""

        def end(ranks: Sequence[int]) -> int:
            looks_again = self._looks_again and min(ranks, default=0) >= self.width
            return _missed.reach(ranks, self.width + NEXT * looks_again)

        ends = {at: end(self.rows[at].found) for at in self.sample}
        # In one table, two rows may be in one group through others.
        groups = self.groups(ends) if self.is_one_table else None

        def count(at: int, row: RowState) -> int:
            later = [row.nearest[rank] for rank in row.found if rank >= ends[at]]
            return sum(groups is None or bool(groups[each] != groups[at]) for each in later)

        return self._share(count, sum(len(row.found) for row in self.rows), are_found=True)

    def missed_at_first(self) -> Share:
        """The matches that lie in the next ranks after the first width."""
        start, end = self.first_width, self.first_width + NEXT
        found = sum(rank < start for row in self.rows for rank in row.found)
        return self._share(lambda _, row: sum(start <= rank < end for rank in row.found), found)

    def _share(
        self, count: Callable[[int, RowState], int], found: int, *, are_found: bool = False
    ) -> Share:
        if not self.sample:
            return Share(0.0, 0.0, 0.0)
        rows = ((at, self.rows[at]) for at in self.sample)
        missed = [count(at, row) for at, row in rows if not (row.error or row.open_calls)]
        found -= sum(missed) * are_found
        return _missed.missed_share(missed, len(self.sample), len(self.rows), found)


class _Prompts:
    """The prompts of some questions. It holds none of them."""

    def __init__(self, questions: Sequence[_Question], make: Callable[[_Question], str]) -> None:
        self._questions, self._make = questions, make

    def __len__(self) -> int:
        return len(self._questions)

    def __iter__(self) -> Iterator[str]:
        return map(self._make, self._questions)


async def _in_steps(steps: Iterator[T], keep: Callable[[T], None]) -> None:
    """Each step runs in a thread. So other tasks go on, and a cancellation waits for only one."""
    while some := await asyncio.to_thread(lambda: list(itertools.islice(steps, 1))):
        keep(some[0])
