"""How often does a quote's interval hold the true bill, on recorded reply lengths?

    python scripts/benchmarks/quotes.py FOLDER [--pilots 1000] [--pilot 50]

FOLDER holds `mean_output_tokens.json`: for each set, a list of each question's mean output tokens.
Only output is priced and all prompts have one size, so nothing but the pilot tells what an item
costs. docs/planning.md names the sources.

For each set, it prints how often the interval held the bill, how often the bill was above it, its
median width and the median error as shares of the bill, and how often a plain t interval held.
"""

from __future__ import annotations

import argparse
import asyncio
import json
import math
import random
from collections.abc import Sequence
from pathlib import Path
from statistics import NormalDist, fmean, median, stdev
from typing import Any

from executionkit import LLMResponse, Price, batch, quote

LEAST_ITEMS = 190
MAX_TOKENS = 1_000_000  # Above every recorded length, so that no reply is cut.


class Lengths:
    """A provider whose reply to the prompt "7" is as long as the recorded reply to question 7."""

    price = Price(0, 1_000_000)  # A dollar a token.

    def __init__(self, lengths: Sequence[int]) -> None:
        self._lengths = lengths

    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        tokens = self._lengths[int(messages[-1]["content"])]
        return LLMResponse("a", usage={"input_tokens": 1, "output_tokens": tokens})


def plain_interval(costs: Sequence[float], items: int) -> tuple[float, float]:
    """The textbook t interval of the total, for comparison."""
    z, count = NormalDist().inv_cdf(0.975), len(costs)
    t = z + (z**3 + z) / (4 * (count - 1))
    half = t * stdev(costs) * math.sqrt((1 - count / items) / count)
    return items * (fmean(costs) - half), items * (fmean(costs) + half)


async def measure(name: str, lengths: Sequence[int], pilots: int, pilot: int) -> str:
    provider, prompts = Lengths(lengths), [f"{n:06}" for n in range(len(lengths))]
    bill = float((await batch(provider, prompts, max_tokens=MAX_TOKENS)).cost.usd or 0)
    covered, too_low, plain, widths, errors = 0, 0, 0, [], []
    for seed in range(pilots):
        random.Random(f"{name}/{seed}").shuffle(prompts)  # A pilot always has the first item.
        result = await quote(provider, prompts, pilot=pilot, seed=seed, max_tokens=MAX_TOKENS)
        found = result.value
        low, usd, high = (float(each or 0) for each in (found.low, found.usd, found.high))
        covered += low <= bill <= high
        too_low += high < bill
        widths.append((high - low) / bill)
        errors.append(abs(usd - bill) / bill)
        costs = [float(each.cost.usd) for each in result.metadata["outcomes"]]
        low, high = plain_interval(costs, len(prompts))
        plain += low <= bill <= high
    shares = covered / pilots, too_low / pilots, median(widths), median(errors), plain / pilots
    return f"| `{name}` | {len(lengths):,} | {' | '.join(f'{each:.1%}' for each in shares)} |"


async def report(sets: dict[str, list[float]], pilots: int, pilot: int) -> None:
    print("| Set | Items | Covered | Bill above `high` | Median width | Median error | Plain t |")
    print("|---|---|---|---|---|---|---|")
    for name, means in sorted(sets.items()):
        if len(means) >= LEAST_ITEMS:
            print(await measure(name, [round(each) for each in means], pilots, pilot), flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path)
    parser.add_argument("--pilots", type=int, default=1000, help="how many quotes for each set")
    parser.add_argument("--pilot", type=int, default=50, help="how many items each one runs")
    args = parser.parse_args()
    if not (path := args.folder / "mean_output_tokens.json").exists():
        parser.error(f"{args.folder} does not hold {path.name}")
    if args.pilots < 1 or not 3 <= args.pilot < LEAST_ITEMS:
        parser.error(f"--pilots must be at least 1, and --pilot from 3 to {LEAST_ITEMS - 1}")
    asyncio.run(report(json.loads(path.read_text("utf-8")), args.pilots, args.pilot))


if __name__ == "__main__":
    main()
