"""How CPU and memory grow with ten times the work: waiters on a budget, and items in a batch.

Run `python -m scripts.benchmarks.growth waiters`, or `... batch`. It exits with 1 on a miss.

Each run is a fresh process. The waiters' figures are means of interleaved runs, and each batch runs
once. With many waiters, the garbage collector's work grows faster than their number.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import resource
import statistics
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

from executionkit import Budget, Kit, LLMResponse, Price, iter_batch


class Instant:
    """A mock that, unlike `MockProvider`, keeps no list of its calls."""

    price = Price(1, 4)

    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        await asyncio.sleep(0)
        return LLMResponse("billing", usage={"input_tokens": 14, "output_tokens": 1})


async def waiters(count: int) -> None:
    """Each call reserves over half of the budget, so all but one are waiting."""
    kit = Kit(Instant(), max_cost=Budget(output_tokens=100_000))
    await asyncio.gather(*(kit.complete("q", max_tokens=60_000) for _ in range(count)))
    assert kit.usage.llm_calls == count


async def batch(count: int) -> None:
    prompts = (f"Ticket {number}: I was charged twice." for number in range(count))
    succeeded = 0
    async with iter_batch(Instant(), prompts, max_cost=Budget(usd=1000)) as outcomes:
        async for outcome in outcomes:
            succeeded += outcome.ok
    assert succeeded == count


# The work, its smaller size, rounds, small runs in each, and the most that memory may grow. Ten
# small runs last as long as one large one, so a machine whose speed drifts treats both alike.
CASES = {"waiters": (waiters, 1000, 10, 10, None), "batch": (batch, 100_000, 1, 1, 1.2)}
MOST_CPU_GROWTH = 12


def measure(case: str, count: int) -> tuple[float, float]:
    """Seconds of CPU, and peak megabytes of the whole process."""
    work = CASES[case][0]
    asyncio.run(work(10))
    began = time.process_time()
    asyncio.run(work(count))
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return time.process_time() - began, peak / (2**20 if sys.platform == "darwin" else 2**10)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("case", choices=CASES)
    case = parser.parse_args().case
    _, size, rounds, small_runs, most_memory_growth = CASES[case]
    runs: dict[int, list[tuple[float, float]]] = {size: [], 10 * size: []}
    spawn = multiprocessing.get_context("spawn")
    with ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for count in ([size] * small_runs + [10 * size]) * rounds:
            runs[count].append(pool.submit(measure, case, count).result())
    means = [[statistics.fmean(each) for each in zip(*r, strict=True)] for r in runs.values()]
    for count, (seconds, megabytes) in zip(runs, means, strict=True):
        print(f"{count:>9,}: {seconds:.2f} s of CPU, peak {megabytes:.1f} MB")
    cpu, memory = (large / small for small, large in zip(*means, strict=True))
    print(f"Ten times the work took {cpu:.1f} times the CPU and {memory:.2f} times the memory.")
    return int(cpu > MOST_CPU_GROWTH or memory > (most_memory_growth or memory))


if __name__ == "__main__":
    raise SystemExit(main())
