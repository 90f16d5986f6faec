"""Finding each row's nearest rows on this machine, with no model call.

Each column ranks the other table's rows by their runs of characters, and so do all the columns
together. A sentence model ranks them by meaning. The ranks are merged, and not the scores, so that
a long description cannot outweigh a short name.

A row's result depends only on itself and on the right table. So more left rows change no prompt.
"""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray
from scipy import sparse
from sklearn.feature_extraction.text import HashingVectorizer
from sklearn.neighbors import NearestNeighbors
from sparse_dot_topn import sp_matmul_topn

from ..learn._sentences import SentenceModel
from ._texts import Texts

Positions = NDArray[np.int32]

_SMALL = 100  # Rows. The check of the search shows the model all of these.
_LARGE = 20_000  # Above this, the sentence model would take too long, and less of a row is read.
_CHARACTERS, _CHARACTERS_IF_LARGE, _LEAST_CHARACTERS = 4000, 600, 60
_CHARACTERS_FOR_MEANING = 120
_COMPARISONS = 150_000  # For a row. Its commonest runs of characters are left out to fit.
_RESULTS_AT_ONCE = 500_000
_ROWS_AT_ONCE = 1000
_RANK_OFFSET = 2  # A rank counts 1 / (offset + rank), so one ranking's first is always shown.

_ACCENTS = re.compile("[\u0300-\u036f]")
_PUNCTUATION = re.compile(r"[^\w\s]|_")
_IDEOGRAPHS = re.compile("[\u2e80-\u9fff]+")


def _grams(text: str) -> list[str]:
    """Runs of three characters, inside words and across them. So "PS-LX 350" is like "PSLX350"."""
    words = _PUNCTUATION.sub("", _ACCENTS.sub("", unicodedata.normalize("NFKD", text))).casefold()
    spaced, joined = f" {' '.join(words.split())} ", "".join(words.split())
    grams = [each[at : at + 3] for each in (spaced, joined) for at in range(len(each) - 2)]
    if not text.isascii():  # A word of Chinese or Japanese has only one or two.
        runs = _IDEOGRAPHS.findall(joined)
        grams += [run[at : at + size] for run in runs for size in (1, 2) for at in range(len(run))]
    return grams


_HASHER = HashingVectorizer(
    analyzer=_grams, n_features=2**20, binary=True, norm=None, dtype=np.float32
)


class _GramIndex:
    """Cosine likeness, in which a rare run of characters counts for much more than a common one."""

    def __init__(self, grams: Any, comparisons: int) -> None:
        self._counts = np.bincount(grams.indices, minlength=grams.shape[1]).astype(np.int32)
        weights = np.square(np.log((1 + grams.shape[0]) / (1 + self._counts)) + 1, dtype=np.float32)
        squares = np.square(weights)
        lengths = np.sqrt(np.maximum(grams @ squares, 1))
        self._rows = grams.T.tocsr()
        self._rows.data = np.repeat(squares, self._counts) / lengths[self._rows.indices]
        self._comparisons = comparisons

    def nearest(self, grams: Any, depth: int) -> Any:
        rows, counts = _row_of_each(grams), self._counts[grams.indices]
        order = np.lexsort((counts, rows))
        before = np.concatenate([[0], np.cumsum(counts[order], dtype=np.int64)])
        kept = order[before[:-1] - before[grams.indptr[rows]] < self._comparisons]
        rare = sparse.csr_matrix((grams.data[kept], (rows[kept], grams.indices[kept])), grams.shape)
        return sp_matmul_topn(rare, self._rows, depth)


class Search:
    """Making one may download the sentence model, and raises `ValueError` if that fails.

    Attributes:
        others: How many rows each row can be matched with.
    """

    def __init__(self, left: Texts, right: Texts) -> None:
        self._left, self._right = left, right
        self.others = len(right) - (left is right)
        self._sentences = SentenceModel() if _SMALL < self.others <= _LARGE else None
        self._width = len(right.cells[0])
        in_all = _CHARACTERS if self.others <= _LARGE else _CHARACTERS_IF_LARGE
        self._characters = max(in_all // self._width, _LEAST_CHARACTERS)
        self._indexes: list[_GramIndex] = []
        self._vectors = np.empty(0, np.float32)

    @property
    def reads_meaning(self) -> bool:
        return self.others <= _LARGE

    def index(self) -> Iterator[None]:
        """Read the right table, in short steps, so that it can be stopped between them."""
        columns: list[list[Any]] = [[] for _ in range(self._width + (self._width > 1))]
        vectors = []
        for start in range(0, len(self._right), _ROWS_AT_ONCE):
            rows = self._right.cells[start : start + _ROWS_AT_ONCE]
            for parts, grams in zip(columns, self._grams_of(rows), strict=True):
                parts.append(grams)
            vectors += self._vectors_of(rows)
            yield
        for number, parts in enumerate(columns):
            # Half of the work goes to the ranking by all columns, which is the last.
            share = 2 * self._width if number < self._width else 2
            comparisons = _COMPARISONS // (share if self._width > 1 else 1)
            self._indexes.append(_GramIndex(sparse.vstack(parts, "csr"), comparisons))
            parts.clear()
            yield
        self._vectors = np.array(vectors)

    def nearest(self, rows: Sequence[int], depth: int) -> Iterator[dict[int, Positions]]:
        """The right rows that are nearest to each of these left ones, some at a time."""
        depth = min(depth, self.others)
        size = min(max(_RESULTS_AT_ONCE // (depth * len(self._indexes)), 1), _ROWS_AT_ONCE)
        for start in range(0, len(rows), size):
            some = np.array(rows[start : start + size])
            points = sum(self._rankings(some, depth + (self._left is self._right)))
            yield {row: self._best(row, points, at, depth) for at, row in enumerate(some.tolist())}

    def _rankings(self, rows: Positions, depth: int) -> Iterator[Any]:
        cells = [self._left.cells[at] for at in rows]
        own = rows if self._left is self._right else None
        *columns, whole = zip(self._indexes, self._grams_of(cells), strict=True)
        for index, grams in columns:
            yield _points(index.nearest(grams, depth), own, ties_go_last=True)
        yield _points(whole[0].nearest(whole[1], depth), own) * (1 if columns else 2)
        if self._sentences:
            vectors = np.array(self._vectors_of(cells)) if own is None else self._vectors[own]
            finder = NearestNeighbors(n_neighbors=depth, algorithm="brute").fit(self._vectors)
            likeness = finder.kneighbors_graph(vectors, mode="distance")
            likeness.data = 3 - likeness.data.round(4)  # No two of them are more than 2 apart.
            yield _points(likeness, own)

    def _best(self, row: int, points: Any, at: int, depth: int) -> Positions:
        part = slice(*points.indptr[at : at + 2])
        best = points.indices[part][np.lexsort((points.indices[part], -points.data[part]))][:depth]
        if len(best) < depth:  # Rows with nothing in common come last: "UK" may be "Britain".
            taken = [*best, *[row] * (self._left is self._right)]
            rest = np.setdiff1d(np.arange(min(depth + 1, len(self._right))), taken)
            best = np.concatenate([best, rest])[:depth]
        return np.array(best, np.int32)

    def _grams_of(self, rows: Sequence[Sequence[str]]) -> list[Any]:
        """For each column, and then for all of them together."""
        cut = ([cell[: self._characters] for cell in column] for column in zip(*rows, strict=True))
        columns = [_HASHER.transform(each) for each in cut]
        return [*columns, sum(columns[1:], columns[0]).sign()] if self._width > 1 else columns

    def _vectors_of(self, rows: Sequence[Sequence[str]]) -> list[NDArray[np.float32]]:
        """One row at a time, since the model's rounding depends on what else is in a batch."""
        if not self._sentences:
            return []
        each = _CHARACTERS_FOR_MEANING // min(self._width, 2)
        texts = (" ".join(cell[:each] for cell in row)[:_CHARACTERS_FOR_MEANING] for row in rows)
        return [self._sentences.vectors([text])[0] for text in texts]


def _points(likeness: Any, own: Positions | None, *, ties_go_last: bool = False) -> Any:
    """What each neighbour's rank counts, leaving out the row's `own` position.

    With `ties_go_last`, rows that tie all get the last of their ranks. So a column with few values,
    such as a country, does not bring its first rows forward.
    """
    rows, others, scores = _row_of_each(likeness), likeness.indices, likeness.data
    order = np.lexsort((others, -scores, rows))
    order = order if own is None else order[others[order] != own[rows[order]]]
    rows, others, places = rows[order], others[order], np.arange(len(order))
    if ties_go_last:
        ends = np.flatnonzero(np.diff(rows, append=-1) | (np.diff(scores[order], append=0) != 0))
        places = ends[np.searchsorted(ends, places)]
    ranks = places - np.searchsorted(rows, rows) + 1
    return sparse.csr_matrix((1 / (_RANK_OFFSET + ranks), (rows, others)), likeness.shape)


def _row_of_each(matrix: Any) -> NDArray[np.intp]:
    """The row of each value that a sparse matrix stores."""
    return np.repeat(np.arange(matrix.shape[0]), np.diff(matrix.indptr))
