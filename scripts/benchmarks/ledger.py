"""What a ledger adds to a call, what four processes settle, and the cost of a long history.

Run `python -m scripts.benchmarks.ledger`. Add a Redis URL, of a database that nothing else uses, to
measure that in place of a SQLite file. It exits with 1 if SQLite misses a target.
"""

import asyncio
import functools
import multiprocessing
import random
import statistics
import sys
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import executionkit as ek
from executionkit._amounts import Charge, Spend
from executionkit.ledger import _history
from executionkit.ledger._records import Records

MOST_MILLISECONDS, LEAST_CALLS, MOST_SLOWDOWN, MOST_REPORT_SECONDS = 1, 500, 1.2, 1
CAP, ASK = ek.Budget(usd=1_000_000), [ek.user_message("question")]
DAYS, CALLS, TENANTS = 30, 1_000_000, 1000


class Instant:
    price = ek.Price(1, 5)
    reply = ek.LLMResponse("answer", usage={"input_tokens": 50, "output_tokens": 50})

    async def complete(self, messages: Any, **options: Any) -> ek.LLMResponse:
        return self.reply


def budget_in(path: str) -> ek.LedgerBudget:
    return ek.Ledger(path).budget("tenant 1", day=CAP, month=CAP)


async def spend(budget: ek.BudgetLike, callers: int, seconds: float) -> int:
    provider, tracker, end = Instant(), ek.CostTracker(), time.monotonic() + seconds

    async def call() -> None:
        while time.monotonic() < end:
            await ek.checked_complete(provider, ASK, tracker, budget, None)

    with ek.scope(tags={"feature": "chat"}):
        await asyncio.gather(*(call() for _ in range(callers)))
    return tracker.call_count


def milliseconds(budgets: list[ek.BudgetLike], callers: int) -> list[float]:
    """Each one's CPU for a call, in all threads. They take turns, and this is the median of 5."""

    def once(budget: ek.BudgetLike) -> float:
        began = time.process_time()
        calls = asyncio.run(spend(budget, callers, 0.5))
        return (time.process_time() - began) * 1000 / calls

    rounds = [list(map(once, budgets)) for _ in range(5)]
    return list(map(statistics.median, zip(*rounds, strict=True)))


def work(path: str, callers: int, start: float) -> int:
    asyncio.run(spend(budget := budget_in(path), 1, 0.05))
    time.sleep(start - time.time())
    return asyncio.run(spend(budget, callers, 4))


async def fill(ledger: ek.Ledger) -> None:
    """It adds each call to the history as a settlement does, many to a transaction."""
    draw, charge = random.Random(0), Charge(Spend(1, 500, 100, 0, 10**15))
    weights = [1 / rank for rank in range(1, TENANTS + 1)]

    async def add(at: float, records: Records) -> None:
        entries: list[_history.Entry] = []
        for tenant in draw.choices(range(TENANTS), weights, k=CALLS // DAYS + 1):
            model, tags = draw.choice("ABC"), {"feature": draw.choice(["chat", "search", "mail"])}
            entries += _history.entries_of({f"tenant {tenant}": "UTC"}, model, tags, at)
        await records.load(each.address for each in entries)
        for each in entries:
            _history.add(records, each, charge, 0)

    for day in range(DAYS):
        await ledger._edit(functools.partial(add, time.time() - day * 86_400))


def main(new: str, long: str) -> bool:
    added = []
    for callers in 1, 64:
        local, lasting = milliseconds([CAP, budget_in(new)], callers)
        added.append(lasting - local)
        print(
            f"{callers} in flight: {lasting:.2f} ms a call, {lasting / local:.1f} times a Budget's."
        )
        print(f"  It adds {added[-1]:.2f} ms.")
    rates = []
    with ProcessPoolExecutor(4, multiprocessing.get_context("spawn")) as pool:
        for callers in 1, 64:
            start = time.time() + 4
            rates.append(sum(pool.map(work, [new] * 4, [callers] * 4, [start] * 4)) / 4)
            print(f"Four processes with {callers} in flight each: {rates[-1]:,.0f} calls a second.")
    asyncio.run(fill(ledger := ek.Ledger(long)))
    empty, full = milliseconds([budget_in(new), budget_in(long)], 1)
    print(f"With {CALLS:,} calls in the history, a call takes {full / empty:.2f} times the CPU.")
    seconds = []
    for by, budget in ("budget", None), ("day model feature", None), ("day", "tenant 1"):
        began = time.perf_counter()
        rows = asyncio.run(ledger.report(by.split(), budget))
        seconds.append(time.perf_counter() - began)
        print(f"A report of {budget or 'all'} by {by}: {len(rows):,} rows, {seconds[-1]:.2f} s.")
    is_quick = max(added) <= MOST_MILLISECONDS and min(rates) >= LEAST_CALLS
    return is_quick and full / empty <= MOST_SLOWDOWN and max(seconds) < MOST_REPORT_SECONDS


if __name__ == "__main__":
    if sys.argv[1:]:
        main(sys.argv[1], sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            sys.exit(not main(f"{folder}/new.db", f"{folder}/long.db"))
