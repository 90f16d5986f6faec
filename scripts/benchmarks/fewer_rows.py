"""What share of a table's rows does `agreement=0.95` send to the model, and what does BARGAIN?

    python -m scripts.benchmarks.fewer_rows FOLDER [--seeds 20] [--chart FILE.png]

FOLDER holds files named `*.csv` or `*.csv.gz`. Those with the columns `text` and `label` are used,
and a stand-in model answers each text with its label. BARGAIN gets our classifier, trained on a
random share of the rows, and is credited with the best of three shares. Its target is 95% on every
table, while ours is stricter where one label is most of the rows.

Each table's sentence vectors are computed once, and not once for each seed.
"""

import argparse
import math
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple
from unittest import mock

import BARGAIN
import numpy as np
import pandas as pd

from executionkit import LLMResponse, map_rows_sync
from executionkit.tables.learn._classifier import Classifier, Features, Grams, margins_of
from executionkit.tables.learn._sentences import SentenceModel

AGREEMENT = CONFIDENCE = 0.95
TRAINING_SHARES = 0.01, 0.05, 0.2


class Run(NamedTuple):
    asked: float
    agreement: float


class StandIn:
    def __init__(self, truth: dict[str, str]) -> None:
        self._truth = truth

    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        usage = {"input_tokens": 1, "output_tokens": 1}
        return LLMResponse(self._truth[messages[-1]["content"]], usage=usage)


class Remembering(SentenceModel):
    def __init__(self) -> None:
        super().__init__()
        self._known: dict[str, Any] = {}

    def vectors(self, texts: Sequence[str]) -> Any:
        if new := sorted(set(texts) - self._known.keys()):
            self._known.update(zip(new, super().vectors(new), strict=True))
        return np.array([self._known[each] for each in texts])


def ours(texts: list[str], truth: dict[str, str], seed: int) -> Run:
    labels, rows = sorted(set(truth.values())), [{"text": each} for each in texts]
    done = map_rows_sync(
        StandIn(truth), rows, "{text}", labels=labels, agreement=AGREEMENT, seed=seed
    )
    right = fmean(row["answer"] == truth[row["text"]] for row in done.value)
    return Run(done.metadata["asked"] / len(rows), right)


def bargain(features: Features, answers: Any, share: float, seed: int) -> Run:
    rows = len(answers)
    order, count = np.random.default_rng(seed).permutation(rows), math.ceil(share * rows)
    classifier, rest = Classifier(answers.max() + 1), order[count:]
    classifier.fit(features.take(order[:count]), answers[order[:count]])
    scores = classifier.scores(features.take(rest))
    guesses, margins, truth = scores.argmax(axis=1), margins_of(scores), answers[rest]
    proxy, oracle = BARGAIN.Proxy(verbose=False), BARGAIN.Oracle(verbose=False)
    proxy.proxy_func = lambda at: (guesses[at], margins[at])
    oracle.oracle_func = lambda at, guess: (guess == truth[at], truth[at])
    target = 1 - (1 - AGREEMENT) * rows / len(rest)  # The training rows are all right.
    method = BARGAIN.BARGAIN_A(proxy, oracle, target, 1 - CONFIDENCE, verbose=False, seed=seed)
    wrong = np.sum(np.array(method.process(list(range(len(rest))))) != truth)
    return Run((count + oracle.get_number_preds()) / rows, 1 - wrong / rows)


def measure(path: Path, seeds: int) -> tuple[int, int, list[Run], list[Run]]:
    table = pd.read_csv(path, dtype=str)
    texts, truth = list(table["text"]), dict(zip(table["text"], table["label"], strict=True))
    sentences = Remembering()
    features = Features(Grams(texts).of(texts), sentences.vectors(texts))
    answers = pd.factorize(table["text"].map(truth))[0]
    with mock.patch("executionkit.tables.learn.learner.SentenceModel", return_value=sentences):
        own = [ours(texts, truth, seed) for seed in range(seeds)]
    peers = (
        [bargain(features, answers, each, n) for n in range(seeds)] for each in TRAINING_SHARES
    )
    peer = min(peers, key=lambda runs: fmean(each.asked for each in runs))
    return len(texts), answers.max() + 1, own, peer


def draw(path: Path, shares: dict[str, float]) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 2.4), dpi=150, layout="constrained")
    axes, names = figure.subplots(), sorted(shares, key=lambda name: -shares[name])
    axes.barh(names, 1, color="#dddddd", label="Labelled on your machine")
    bars = axes.barh(names, [shares[each] for each in names], color="#4f7cf0", label="Paid for")
    axes.bar_label(bars, fmt="{:.0%}", padding=4)
    axes.set(xlim=(0, 1), xticks=[], frame_on=False)
    axes.tick_params(length=0)
    figure.legend(loc="outside upper center", ncols=2, frameon=False, reverse=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--chart", type=Path)
    given = parser.parse_args()
    paths = sorted(given.folder.glob("*.csv*"), key=lambda each: -each.stat().st_size)
    paths = [each for each in paths if {"text", "label"} <= set(pd.read_csv(each, nrows=0))]
    print("| Table | Rows | Labels | Rows asked | Range | Agreement | Runs under 95% | BARGAIN |")
    print("|---|--:|--:|--:|--:|--:|--:|--:|")
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each table has a process of its own.
    shares = {}
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        results = pool.map(measure, paths, [given.seeds] * len(paths))
        for path, (rows, labels, own, peer) in zip(paths, results, strict=True):
            name, asked = path.name.partition(".")[0], [each.asked for each in own]
            shares[name] = fmean(asked)
            print(
                f"| `{name}` | {rows:,} | {labels} | {fmean(asked):.1%} "
                f"| {min(asked):.1%} to {max(asked):.1%} | {fmean(e.agreement for e in own):.1%} "
                f"| {sum(each.agreement < AGREEMENT for each in own)} of {len(own)} "
                f"| {fmean(each.asked for each in peer):.1%} |",
                flush=True,
            )
    if given.chart:
        draw(given.chart, shares)


if __name__ == "__main__":
    main()
