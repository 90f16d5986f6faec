"""How often does `agreement=0.95` leave more than 5% of a table's labels wrong?

    python -m scripts.benchmarks.fewer_rows_guarantee [--tables 1000]

Each table is made from its seed, and goes through `map_rows`. Every sentence gets the same vector,
so the classifier has only its n-grams. It exits with 1 if the guarantee is broken more often than
5% and sampling error allow.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import random
import zlib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from statistics import fmean
from typing import Any
from unittest import mock

import numpy as np

from executionkit import map_rows_sync
from executionkit.tables.learn._classifier import Classifier
from scripts.benchmarks.fewer_rows import AGREEMENT, CONFIDENCE, StandIn

KINDS = "sorted", "duplicated", "skewed", "unlearnable", "noisy", "confidently wrong"


class SameVector:
    def vectors(self, texts: Sequence[str]) -> Any:
        return np.ones((len(texts), 1), np.float32)


class ConfidentlyWrong(Classifier):
    """It looks right on its examples, and is as sure as ever of 7% of rows that it gets wrong."""

    def scores(self, features: Any) -> Any:
        scores = super().scores(features)
        hashes = np.array([zlib.crc32(row.indices.tobytes()) for row in features.grams])
        scores[hashes % 100 < 7] = np.roll(scores[hashes % 100 < 7], 1, axis=1)
        return scores


def make_table(kind: str, draw: random.Random) -> tuple[list[str], dict[str, str]]:
    """Most kinds have a little more than 5% of errors that no classifier can avoid."""
    labels = ["a", "b", "c"][: 3 if kind == "skewed" else draw.choice([2, 3])]
    weights = draw.choice([[90, 7, 3], [49, 49, 2]]) if kind == "skewed" else None
    noise = {"unlearnable": 1, "confidently wrong": 0}.get(kind, draw.uniform(0.08, 0.25))
    truth = {}
    for number in range(draw.randrange(400, 1500)):
        label, other = draw.choices(labels, weights, k=2)
        truth[f"{label * 4}{draw.randrange(5)} row {number}"] = (
            other if draw.random() < noise else label
        )
    texts = list(truth)
    if kind == "duplicated":
        # One text, which looks as if it had another label, is 6% of the table.
        truth["aaaa0 row"] = "b"
        texts += draw.choices(texts[:100], k=800)
        texts += ["aaaa0 row"] * (len(texts) // 16)
    if kind == "sorted":
        texts.sort(key=lambda text: (text[0] != truth[text], truth[text]))
    return texts, truth


def simulate(seed: int) -> tuple[bool, float]:
    """Whether the guarantee was broken, and the share of the rows that the model answered."""
    texts, truth = make_table(kind := KINDS[seed % len(KINDS)], random.Random(seed))
    rows, labels = [{"text": each} for each in texts], sorted(set(truth.values()))
    with contextlib.ExitStack() as patches:
        patches.enter_context(
            mock.patch("executionkit.tables.learn.learner.SentenceModel", SameVector)
        )
        if kind == "confidently wrong":
            name = "executionkit.tables.learn._training.Classifier"
            patches.enter_context(mock.patch(name, ConfidentlyWrong))
        done = map_rows_sync(
            StandIn(truth), rows, "{text}", labels=labels, agreement=AGREEMENT, seed=seed
        )
    right = fmean(row["answer"] == truth[row["text"]] for row in done.value)
    return right < AGREEMENT, done.metadata["asked"] / len(rows)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tables", type=int, default=1000)
    count, chance = parser.parse_args().tables, 1 - CONFIDENCE
    os.environ["OPENBLAS_NUM_THREADS"] = "1"
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = list(pool.map(simulate, range(count), chunksize=10))
    print("| Kind | Tables | Broken | Rows asked |\n|---|--:|--:|--:|")
    groups = [(kind, results[at :: len(KINDS)]) for at, kind in enumerate(KINDS)]
    for kind, some in [*groups, ("all", results)]:
        broken, asked = map(fmean, zip(*some, strict=True))
        print(f"| {kind.capitalize()} | {len(some):,} | {broken:.1%} | {asked:.0%} |")
    return int(broken > chance + 2 * math.sqrt(chance * (1 - chance) / count))


if __name__ == "__main__":
    raise SystemExit(main())
