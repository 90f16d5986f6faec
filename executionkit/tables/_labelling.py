"""One run over a table: which rows are asked, and what each row gets."""

import hashlib
import heapq
from array import array
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from .._util.checks import check_int, check_number
from .._util.process import require_extra
from ..errors import ExecutionKitError
from ..journal import journal_in
from ..types import Outcome
from ._asking import Asker
from ._rows import CLASSIFIER, Cells, RowJob
from ._shares import Share, shares_of
from ._template import RowPrompt

_NO_GROUP = -1
_UNFINISHED = Cells()


class Store(Protocol):
    """The part of a dict that is used here. The command keeps its own on disk."""

    def get(self, key: Any, default: Any, /) -> Any: ...

    def __setitem__(self, key: Any, value: Any, /) -> None: ...


class Choice(NamedTuple):
    """What decides which rows are asked.

    Attributes:
        may_merge: Whether equal prompts may share one answer, as they may at temperature 0.
    """

    sample: int | None = None
    seed: int = 0
    may_merge: bool = True
    agreement: float | None = None
    confidence: float = 0.95

    def check(self, job: RowJob) -> None:
        check_int("sample", self.sample, optional=True)
        check_int("seed", self.seed, 0)
        if self.agreement is None:
            if self.confidence != Choice().confidence:
                raise ValueError("confidence is that of agreement, which is not given.")
            return
        for name, share in ("agreement", self.agreement), ("confidence", self.confidence):
            check_number(name, share)
            if not 0.5 <= share < 1:
                raise ValueError(f"{name} must be from 0.5 to below 1, such as 0.95, not {share}.")
        if not job.labels:
            raise ValueError("agreement needs labels, since a classifier chooses among them.")
        if self.sample:
            raise ValueError("agreement is for a whole table, so it cannot go with sample.")
        for module in "sklearn", "onnxruntime", "tokenizers", "huggingface_hub":
            require_extra(module, "learn")


class Tally(NamedTuple):
    """How many of the result's rows there are of each kind.

    Attributes:
        failed: Those that were sent, and have an error.
        skipped: Those that could not be sent.
        sources: Those with an answer, by who gave it.
        labels: The same rows by their label, if the job has labels.
    """

    failed: int
    skipped: int
    unfinished: int
    sources: Counter[str]
    labels: Counter[Hashable]
    shares: dict[Hashable, Share]


class Labelling:
    """Rows that share one answer are a group, which is known by the position of its first row.

    Args:
        read_rows: Starts a pass over what `RowJob.read` gives for each row.
        new_store: Makes a dict, or something like one.

    Attributes:
        corrections: What a person gave, by the row's position. These rows are not asked.
        also_kept: The positions of rows that are in the result even if they are not in the sample.
        doubted: The positions of rows that a person wants the model itself to answer.
        keys: If rows are to be drawn, a random number for each.
        groups: Each row's group, or -1 if it has no prompt.
        skipped: How many rows cannot be sent.
        answered: How many prompts the model has answered.
        guesses: A classifier's cells, by the row's position. A model's answer comes before them.
        allowed: How many of those may be wrong.
    """

    def __init__(
        self,
        job: RowJob,
        read_rows: Callable[[], Iterable[RowPrompt | Cells]],
        choice: Choice,
        new_store: Callable[[], Store] = dict,
    ) -> None:
        choice.check(job)
        self.job, self.choice, self.read_rows = job, choice, read_rows
        self.corrections: Mapping[int, Cells] = {}
        self.also_kept: Iterable[int] = ()
        self.doubted: Iterable[int] = ()
        self._known_examples: dict[int, Cells] = {}
        self._cells, self.groups, self.keys = new_store(), array("i"), array("Q")
        self._known: Counter[Hashable] = Counter()
        self._sample: set[int] | None = None
        self.guesses: Sequence[Cells | None] = ()
        self.skipped = self.answered = self.allowed = 0
        self._group_rows(new_store())
        self._is_answered = bytearray(len(self.groups))
        if choice.sample:
            drawn = heapq.nsmallest(choice.sample, self.open_rows(), self.keys.__getitem__)
            self._sample = set(drawn)

    def _group_rows(self, seen: Store) -> None:
        """A row's key is a hash of its prompt and of its number among equal ones.

        So equal rows are drawn one by one, and a row keeps its key when the table grows.
        """
        learns = self.choice.agreement is not None
        is_merged = learns or (self.job.is_one_choice and self.choice.may_merge)
        is_drawn = learns or self.choice.sample is not None
        for at, row in enumerate(self.read_rows()):
            group, digest, number = at, b"", 0
            if learns and isinstance(row, Cells) and row.prompt:
                # It keeps its key, so that the job is the same one after a row becomes known.
                self._known_examples[at], row = row, row.prompt
            if isinstance(row, Cells):
                group, self._cells[at] = _NO_GROUP, row
                self._known.update([row.lines[0][0]] if row.lines and self.job.labels else ())
                self.skipped += not row.lines
            elif learns and not isinstance(row, str):
                raise ValueError(
                    "agreement is only for text, and a row has an image or a document. Ask about "
                    "every row, or take that column out of the template."
                )
            elif is_merged or is_drawn:
                first, number = seen.get(digest := _digest(row), (at, 0))
                group, seen[digest] = first if is_merged else at, (first, number + 1)
            self.groups.append(group)
            if is_drawn:
                key = b"%b %d %d" % (digest, number, self.choice.seed)
                self.keys.append(int.from_bytes(hashlib.blake2b(key, digest_size=8).digest()))

    @property
    def is_whole(self) -> bool:
        """Whether the result has every row."""
        return self._sample is None

    @property
    def given(self) -> Mapping[int, Cells]:
        """A person's cells, for the rows that also have a group."""
        return {**self._known_examples, **self.corrections}

    def open_rows(self) -> Iterator[int]:
        """The positions of the rows whose answer is to come from a model."""
        rows = range(len(self.groups)) if self._sample is None else sorted(self._sample)
        given = self.given
        return (at for at in rows if self.groups[at] != _NO_GROUP and at not in given)

    def prompts(self, rows: Iterable[int] | None = None) -> "Prompts":
        """What must be sent to answer these rows, or all open ones."""
        is_wanted = bytearray(len(self.groups))
        for at in self.open_rows() if rows is None else rows:
            is_wanted[self.groups[at]] = not self._is_answered[self.groups[at]]
        groups = array("i", (at for at, each in enumerate(is_wanted) if each))
        return Prompts(groups, self.read_rows)

    async def ask(self, asker: Asker, prompts: "Prompts") -> None:
        def keep(index: int, outcome: Outcome[Any]) -> None:
            self._keep(prompts.groups[index], outcome)

        try:
            await asker.ask(prompts, keep, has_succeeded=bool(self.answered))
        except ExecutionKitError as error:
            if work := error.metadata.get("interrupted"):
                error.metadata["interrupted"] = tuple((prompts.groups[n], w) for n, w in work)
            raise

    async def run(self, asker: Asker) -> None:
        await self.check_journal(asker)
        await self.ask(asker, self.prompts())

    async def check_journal(self, asker: Asker) -> None:
        """A journal warns if a run's first requests are all new, as they are after a sample."""
        session = journal_in()
        if session and session.unmatched is not None and not session.store.batches:
            await self.replay(asker, most=1)

    async def replay(self, asker: Asker, most: int | None = None) -> None:
        """Take the answers that the journal has for the open rows. Nothing is sent."""
        every = self.prompts()

        def select(indexes: Sequence[int]) -> Prompts:
            return Prompts(array("i", (every.groups[at] for at in indexes)), self.read_rows)

        await asker.replay(every, select, lambda at, done: self._keep(every.groups[at], done), most)

    def _keep(self, group: int, outcome: Outcome[Any]) -> None:
        self._cells[group] = self.job.cells(outcome)
        self._is_answered[group] = True
        self.answered += outcome.ok

    def answer_to(self, at: int) -> Cells | None:
        """The model's answer to a row's prompt, or its failure."""
        group = self.groups[at]
        return self._cells.get(group, None) if self._is_answered[group] else None

    def rows(self) -> Iterator[tuple[int, Cells]]:
        """The position and the new cells of each row of the result."""
        is_counted, given = bytearray(len(self.groups)), self.given
        kept = {*(self._sample or ()), *self.corrections, *self.also_kept}
        for at in range(len(self.groups)) if self._sample is None else sorted(kept):
            group = self.groups[at]
            own = at if group == _NO_GROUP else group
            cells = given.get(at) or (
                self._cells.get(at, None) if group == _NO_GROUP else self.answer_to(at)
            )
            cells = cells or (self.guesses[at] if self.guesses else None) or _UNFINISHED
            if cells.usd:  # Only the first row of a group shows what its answer cost.
                cells = cells._replace(usd=0.0) if is_counted[own] else cells
                is_counted[own] = True
            yield at, cells

    def tally(self) -> Tally:
        kinds, sources = Counter[str](), Counter[str]()
        choices = self.job.labels.values if self.job.labels else ()
        labels = Counter[Hashable](dict.fromkeys(choices, 0))
        drawn = labels.copy()
        for at, cells in self.rows():
            is_drawn = self._sample is None or at in self._sample
            if cells.source:
                sources[cells.source] += 1
                if self.job.labels:
                    labels[cells.lines[0][0]] += 1
                    drawn[cells.lines[0][0]] += is_drawn
            elif is_drawn and self.groups[at] == _NO_GROUP:
                kinds["skipped"] += 1
            elif is_drawn:
                kinds["failed" if cells.error else "unfinished"] += 1
        if self._sample is None:
            shares = shares_of(labels, {}, labels.total(), labels.total())
            if wrong := min(self.allowed, sources[CLASSIFIER]):
                by = wrong / labels.total()
                shares = {label: each.widened(by) for label, each in shares.items()}
        else:
            among = len(self.groups) - self.groups.count(_NO_GROUP)
            shares = shares_of(drawn, self._known, len(self._sample), among)
        counts = kinds["failed"], kinds["skipped"], kinds["unfinished"]
        return Tally(*counts, sources, labels, shares)


class Prompts:
    """The prompts of some groups, in the table's order. It holds none of them."""

    def __init__(self, groups: Sequence[int], read_rows: Callable[[], Iterable[Any]]) -> None:
        self.groups, self._read_rows = groups, read_rows

    def __len__(self) -> int:
        return len(self.groups)

    def __iter__(self) -> Iterator[Any]:
        rows = enumerate(self._read_rows())
        for group in self.groups:
            row = next(row for at, row in rows if at == group)
            yield row.prompt if isinstance(row, Cells) else row


def _digest(prompt: RowPrompt) -> bytes:
    whole = hashlib.blake2b(digest_size=16)
    for part in [prompt] if isinstance(prompt, str) else prompt:
        data = part if isinstance(part, str) else part.source
        data = data if isinstance(data, bytes) else str(data).encode(errors="surrogatepass")
        whole.update(f"{type(part).__name__} {getattr(part, 'detail', '')} {len(data)} ".encode())
        whole.update(data)
    return whole.digest()
