"""The bill for one labelling job after each saving: a tuned cascade, caching, and vendor batches.

    python -m scripts.benchmarks.savings FOLDER [--items 10000] [--pilots 5]

FOLDER holds `gsm8k_gpt4omini.jsonl`, in the format that `votes.py` reads. Its questions repeat to
fill the job, each time with its recorded answers in a new order.
Each pilot gives its own plan, so the table has their mean and their range.
The prices, the lengths and the cache are modelled, by a stand-in for Anthropic on loopback.

The cheap model costs $0.20 and $1 a million tokens, and the strong model $3 and $15. A call has a
shared system prompt of 2,000 tokens, a question of 60 and a reply of 150. A vendor batch is at half
price, and four in five of its requests find the cache.
"""

import argparse
import json
import random
import sys
import tempfile
import time
from collections import Counter
from decimal import Decimal
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

import executionkit as ek
from scripts.vendors import AnthropicVendor, Body, Rates, last_user_text

RATES = {"cheap": (Decimal("0.2"), Decimal(1)), "strong": (Decimal(3), Decimal(15))}
SYSTEM = "word" * 2000  # The stand-in counts four characters as a token.
QUESTION, WORKING = "word" * 60, "word" * 150
BATCH_CACHE_HITS = 0.8
STAGES = ("Strong model alone", "With a tuned cascade", "And caching", "And vendor batches")


def answer_in(text: str) -> str | None:
    return text.partition("|")[2] or None


def make_vendor(rows: list[dict[str, Any]]) -> AnthropicVendor:
    source, drawn = random.Random(0), Counter[int]()
    samples = [source.sample(row["samples"], len(row["samples"])) for row in rows]

    def answer(body: Body) -> str:
        number = int(last_user_text(body).partition(" ")[0])
        if body["model"] == "strong":
            return f"{WORKING}|{rows[number]['strong'] or ''}"
        drawn[number] += 1
        return f"{WORKING}|{samples[number][drawn[number] - 1] or ''}"

    rates = {model: Rates(*pair) for model, pair in RATES.items()}
    vendor = AnthropicVendor(answer, rates=rates, batch_cache_share=BATCH_CACHE_HITS)
    # Each batch takes an hour, so none reads what an earlier one wrote to the cache.
    vendor.clock = lambda: time.time() + 3600 * len(vendor.batches)
    return vendor


def make_provider(url: str, model: str, is_batched: bool) -> ek.LLMProvider:
    rate_in, rate_out = (each / (1 + is_batched) for each in RATES[model])
    price = ek.Price(rate_in, rate_out, rate_in / 10, rate_in * 5 / 4)
    live = ek.AnthropicProvider(model, "key", base_url=url, price=price)
    return ek.BatchedProvider(live, poll_seconds=0.1) if is_batched else live


class Run(NamedTuple):
    usd: Decimal
    calls: int
    accuracy: float


def run_stage(
    stage: int, rows: list[dict[str, Any]], seed: int, plans: dict[int, ek.CascadePlan]
) -> Run:
    """The bill is the vendor's own. Each stage pays for a pilot, and keeps a seed's first plan."""
    prompts = [f"{number} {QUESTION}" for number in range(len(rows))]
    settings = ek.ModelSettings(cache=None if stage >= 2 else False)
    with make_vendor(rows) as vendor, tempfile.TemporaryDirectory() as folder:
        tiers = [make_provider(vendor.url, model, stage == 3) for model in RATES]
        journal = ek.Journal(Path(folder, "job.journal"))
        with journal, ek.scope(journal=journal, settings=settings) as books:
            if stage == 0:
                job = ek.batch_sync(tiers[1], prompts, system=SYSTEM)
            else:
                tuned = ek.tune_cascade_sync(
                    tiers, prompts, key=answer_in, system=SYSTEM, seed=seed
                )
                plan = plans.setdefault(seed, tuned.value)
                print(plan, file=sys.stderr)
                step = partial(ek.cascade, key=answer_in, plan=plan)
                job = ek.batch_sync(tiers, prompts, step, system=SYSTEM)
    if books.usage.usd != vendor.usd:
        raise SystemExit(f"The books say {books.usage.usd}, and the vendor billed {vendor.usd}.")
    answers = [each.result and answer_in(each.result.value) for each in job.value]
    right = sum(answer == row["gold"] for answer, row in zip(answers, rows, strict=True))
    return Run(vendor.usd, len(vendor.billed), right / len(rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--items", type=int, default=10_000)
    parser.add_argument("--pilots", type=int, default=5)
    arguments = parser.parse_args()
    lines = (arguments.folder / "gsm8k_gpt4omini.jsonl").read_text("utf-8").splitlines()
    rows, first = list(islice(cycle(map(json.loads, lines)), arguments.items)), None
    plans: dict[int, ek.CascadePlan] = {}
    print("| Job | Calls | Bill | Share | Its range | Accuracy |\n|---|--:|--:|--:|--:|--:|")
    for stage, name in enumerate(STAGES):
        seeds = range(arguments.pilots if stage else 1)
        runs = [run_stage(stage, rows, seed, plans) for seed in seeds]
        first = first or runs[0].usd
        shares = sorted(each.usd / first for each in runs)
        usd, calls, accuracy = map(fmean, zip(*runs, strict=True))
        print(
            f"| {name} | {calls:,.0f} | ${usd:.2f} | {fmean(shares):.3f} "
            f"| {shares[0]:.3f} to {shares[-1]:.3f} | {accuracy:.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
