"""The CPU that a journal adds to each item of a batch, as a share of an OpenAI SDK call's.

Run `python -m scripts.benchmarks.journal_cpu`. It exits with 1 if the target is missed.

The figure is the median of five batches of 4,096 items, with 32 in flight.
"""

from __future__ import annotations

import asyncio
import multiprocessing
import statistics
import tempfile
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

from executionkit import Budget, Journal, Price, Provider, batch, scope
from scripts.benchmarks import cpu_per_call, fast_server

CALLS, IN_FLIGHT, REPEATS, TARGET = 4096, 32, 5, 0.3


def measure(url: str, journaled: bool) -> float:
    """Milliseconds of CPU an item, the journal's thread included."""

    async def run(journal: Journal | None) -> float:
        prompts = [f"{cpu_per_call.PROMPT} {number}" for number in range(CALLS)]
        async with Provider(url, "m", price=Price(1, 4)) as provider:
            with scope(Budget(usd=100), journal=journal):
                await batch(provider, ["warm up"] * 2 * IN_FLIGHT, max_tokens=64)
                began = time.process_time()
                result = await batch(provider, prompts, max_concurrency=IN_FLIGHT, max_tokens=64)
        assert result.metadata["succeeded"] == CALLS
        return (time.process_time() - began) * 1000 / CALLS

    with tempfile.TemporaryDirectory() as folder, Journal(Path(folder, "j")) as journal:
        return asyncio.run(run(journal if journaled else None))


def main() -> int:
    rounds = []
    spawn = multiprocessing.get_context("spawn")
    with fast_server.running() as url, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for _ in range(REPEATS):
            ours = [pool.submit(measure, url, journaled).result() for journaled in (False, True)]
            sdk = pool.submit(cpu_per_call.measure, cpu_per_call.BASELINE, url, IN_FLIGHT, CALLS)
            rounds.append([*ours, sdk.result()])
    plain, journaled, theirs = (statistics.median(each) for each in zip(*rounds, strict=True))
    print(f"ms a call: {plain:.2f} alone, {journaled:.2f} with a journal, {theirs:.2f} OpenAI SDK")
    share = (journaled - plain) / theirs
    print(f"The journal adds {share:.2f} times the SDK's CPU (target {TARGET}).")
    return int(share > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
