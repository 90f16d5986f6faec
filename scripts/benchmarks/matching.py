"""How many true matches `match_rows` finds, and how its search grows with the tables.

Run `python -m scripts.benchmarks.matching FOLDER`, where FOLDER has the Abt-Buy tables as
`abt_buy_left.csv.gz`, `abt_buy_right.csv.gz` and `abt_buy_pairs.csv.gz`. With `--growth` in place
of a folder, it matches made-up products. The model is a stand-in that knows the true pairs. It
exits with 1 on a miss.
"""

import argparse
import json
import multiprocessing
import random
import resource
import string
import sys
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import pandas as pd

from executionkit import LLMResponse, PatternResult, match_rows_sync

LEAST_FOUND, MOST_CALLS, MOST_SECONDS, MOST_MEGABYTES = 0.99, 1.3, 600, 4000


class StandIn:
    """It knows which names are one thing, and counts what it is shown."""

    def __init__(self, pairs: Iterable[tuple[str, str]]) -> None:
        self.shown, self.matches = 0, defaultdict[str, set[str]](set)
        for left, right in pairs:
            self.matches[left.strip()].add(right.strip())

    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        lines = messages[-1]["content"].splitlines()
        row, *names = (json.loads(each.partition(" ")[2])["name"] for each in lines)
        self.shown += len(names)
        found = [number for number, name in enumerate(names, 1) if name in self.matches[row]]
        usage = {"input_tokens": 1, "output_tokens": 1}
        return LLMResponse(json.dumps({"matches": found}), usage=usage)


def match(
    left: pd.DataFrame, right: pd.DataFrame, pairs: set[tuple[int, int]], **options: Any
) -> tuple[PatternResult[pd.DataFrame], float, float]:
    """The result, the share of the pairs that it has, and the candidates shown for a row."""
    own, other = (dict(zip(each["id"], each["name"], strict=True)) for each in (left, right))
    model = StandIn((own[a], other[b]) for a, b in pairs)
    done = match_rows_sync(model, left, right, **options)
    joined = done.value.dropna(subset="id_right")
    found = pairs & set(zip(joined["id"], joined["id_right"], strict=True))
    return done, len(found) / len(pairs), model.shown / len(left)


def on_abt_buy(folder: Path) -> bool:
    left, right, true = (
        pd.read_csv(folder / f"abt_buy_{e}.csv.gz") for e in ("left", "right", "pairs")
    )
    pairs, is_met = set(zip(true["left"], true["right"], strict=True)), True
    print("| `on` | `candidates` | Found | Calls a row | Shown a row | Reported as missed |")
    for on, candidates in ("name", 10), (list(left.columns), 10), ("name", 1):
        done, found, shown = match(left, right, pairs, on=on, candidates=candidates)
        calls, (_, low, high) = done.cost.llm_calls / len(left), done.metadata["missed"]
        name = "`name`" if on == "name" else "All four columns"
        missed = f"{low:.1%} to {high:.1%}"
        print(f"| {name} | {candidates} | {found:.1%} | {calls:.2f} | {shown:.0f} | {missed} |")
        is_met &= found >= LEAST_FOUND and calls <= MOST_CALLS and low <= 1 - found <= high
    print(done.metadata["summary"])
    return is_met


def made_up(rows: int) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Two shops' products, with a name of about 45 characters and a description of about 190."""
    draw = random.Random(0)
    parts = [a + b for a in "bcdfghklmnprstvz" for b in ("a", "e", "i", "o", "u", "an", "er", "it")]
    words = ["".join(draw.choices(parts, k=draw.randint(2, 3))) for _ in range(20_000)]
    often = list(pd.Series(1 / n for n in range(1, len(words) + 1)).cumsum())

    def some(count: int) -> list[str]:
        return draw.choices(words, cum_weights=often, k=count)

    left, right = [], []
    for number in range(rows):
        letters, digits = "".join(draw.choices(string.ascii_uppercase, k=3)), draw.randrange(10**4)
        brand, name, text = draw.choice(words[500:900]), some(4), some(28)
        price = draw.randrange(500, 99_999) / 100
        left.append([number, f"{brand} {' '.join(name)} {letters}{digits}", " ".join(text), price])
        code = f"{letters}-{digits}" if draw.random() < 0.8 else ""
        name = [brand, code, *draw.sample(name, 3), *some(1)]
        text = draw.sample(text, 6) + some(22)
        right.append(
            [number, " ".join(name), " ".join(text), round(price * draw.uniform(0.9, 1.1), 2)]
        )
    columns = ["id", "name", "description", "price"]
    return pd.DataFrame(left, columns=columns), pd.DataFrame(right, columns=columns)


def measure(rows: int) -> tuple[float, float, float, float]:
    """Seconds of CPU, the process's peak megabytes, the share found, and the calls for a row."""
    left, right = made_up(rows)
    began, pairs = time.process_time(), {(number, number) for number in range(rows)}
    done, found, _ = match(left, right, pairs, on=["name", "description", "price"])
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    megabytes = peak / (2**20 if sys.platform == "darwin" else 2**10)
    return time.process_time() - began, megabytes, found, done.cost.llm_calls / rows


def growth(sizes: Sequence[int]) -> bool:
    is_met, first = True, 0.0
    print("| Rows in each table | CPU | Against the first | Peak memory | Found | Calls a row |")
    for rows in sizes:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
            seconds, megabytes, found, calls = pool.submit(measure, rows).result()
        first = first or seconds
        print(
            f"| {rows:,} | {seconds:.0f} s | {seconds / first:.1f} | {megabytes:,.0f} MB | "
            f"{found:.1%} | {calls:.2f} |",
            flush=True,
        )
        is_met &= seconds < MOST_SECONDS and megabytes < MOST_MEGABYTES
    return is_met


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    which = parser.add_mutually_exclusive_group(required=True)
    which.add_argument("folder", type=Path, nargs="?")
    which.add_argument("--growth", action="store_true")
    given = parser.parse_args()
    sys.exit(not (growth([10_000, 100_000]) if given.growth else on_abt_buy(given.folder)))
