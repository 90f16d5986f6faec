"""The local classifier: kernel ridge regression on n-grams and sentence vectors.

One factorisation fits every label, and also gives each example's scores as if it had been left
out. So the first, random rows can both teach it and measure it.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import linalg, sparse
from sklearn.feature_extraction.text import TfidfVectorizer

Scores = NDArray[np.float32]  # A row for each text, and a column for each label.

_MOST_GRAMS = 60_000
_ROWS_AT_ONCE = 2000
_MOST_TO_TUNE = 1500  # Examples. With more, the kernel that was last chosen stays.


class Features(NamedTuple):
    grams: Any  # A sparse matrix.
    vectors: NDArray[np.float32]

    @classmethod
    def of_grams(cls, grams: Any) -> "Features":
        return cls(grams, np.ones((grams.shape[0], 1), np.float32))

    def take(self, rows: Any) -> "Features":
        return Features(self.grams[rows], self.vectors[rows])


class Grams:
    """The words and the runs of characters in some texts. It needs no knowledge of the language."""

    def __init__(self, texts: Sequence[str]) -> None:
        common = {"sublinear_tf": True, "max_features": _MOST_GRAMS, "dtype": np.float32}
        self._kinds = [
            TfidfVectorizer(ngram_range=(1, 2), token_pattern=r"\w+|\S", **common),
            TfidfVectorizer(ngram_range=(1, 4), analyzer="char_wb", lowercase=False, **common),
        ]
        for each in self._kinds:
            each.fit(texts)

    def of(self, texts: Sequence[str]) -> Any:
        return sparse.hstack([each.transform(texts) for each in self._kinds], "csr")


class _Kernel(NamedTuple):
    """The weight of the n-grams, how fast the likeness of two vectors falls, and the ridge."""

    grams: float
    sharpness: float
    ridge: float


_KERNELS = _Kernel(0.15, 2.5, 0.15), _Kernel(0.5, 2.5, 1.5), _Kernel(1.0, 1.0, 0.3)


class Classifier:
    def __init__(self, labels: int) -> None:
        self._labels, self._kernel = labels, _KERNELS[0]

    def fit(self, examples: Features, answers: NDArray[np.intp]) -> Scores:
        """Returns each example's scores from a fit to all the others."""
        targets = np.zeros((len(answers), self._labels), np.float32)
        targets[np.arange(len(answers)), answers] = 1
        self._means, self._vectors = targets.mean(axis=0), examples.vectors
        products = (examples.grams @ examples.grams.T).toarray()
        kernels = _KERNELS if len(answers) <= _MOST_TO_TUNE else [self._kernel]
        fits = [(each, *self._solve(each, products, targets)) for each in kernels]
        self._kernel, self._weights, errors = min(fits, key=lambda fit: np.square(fit[2]).sum())
        self._gram_weights = examples.grams.T @ (self._weights * self._kernel.grams)
        return np.asarray(targets - errors)

    def _solve(self, kernel: _Kernel, products: Scores, targets: Scores) -> tuple[Scores, Scores]:
        """The examples' weights, and their errors when each is left out."""
        matrix = self._likeness(self._vectors, kernel)
        matrix += kernel.grams * products
        matrix[np.diag_indices_from(matrix)] += kernel.ridge
        factor = linalg.cholesky(matrix, lower=True, overwrite_a=True, check_finite=False)
        inverse, _ = linalg.lapack.strtri(factor, lower=True, overwrite_c=True)
        weights = inverse.T @ (inverse @ (targets - self._means))
        return weights, weights / np.einsum("ij,ij->j", inverse, inverse)[:, None]

    def _likeness(self, vectors: NDArray[np.float32], kernel: _Kernel) -> Scores:
        likeness: Scores = vectors @ self._vectors.T
        likeness -= 1
        likeness *= kernel.sharpness
        return np.exp(likeness, out=likeness)

    def scores(self, features: Features) -> Scores:
        scores: Scores = features.grams @ self._gram_weights + self._means
        for start in range(0, len(scores), _ROWS_AT_ONCE):
            some = slice(start, start + _ROWS_AT_ONCE)
            scores[some] += self._likeness(features.vectors[some], self._kernel) @ self._weights
        return scores


def margins_of(scores: Scores) -> NDArray[np.float32]:
    """By how much each row's best label leads its second."""
    top = np.partition(scores, -2, axis=1)
    return np.asarray(top[:, -1] - top[:, -2])
