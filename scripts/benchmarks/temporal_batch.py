"""A large batch on Temporal, on mock replies: its speed, and its histories beside the limits.

Run `python -m scripts.benchmarks.temporal_batch HOST:PORT` against a server of your own.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import time
import uuid
from typing import Any

from temporalio.client import Client

import executionkit as ek
from executionkit.integrations.temporal import batch_worker, submit_batch


class Echo:
    """Unlike `MockProvider`, it keeps no list of its calls."""

    async def complete(self, messages: Any, **options: Any) -> ek.LLMResponse:
        usage = {"input_tokens": 50, "output_tokens": 50}
        return ek.LLMResponse(messages[-1]["content"], usage=usage)


def prompt(index: int) -> str:
    return f"Ticket {index}: ".ljust(200, "x")


def work(address: str, task_queue: str) -> None:
    async def serve() -> None:
        client = await Client.connect(address)
        await batch_worker(client, {"echo": Echo()}, task_queue=task_queue).run()

    asyncio.run(serve())


async def measure(address: str, task_queue: str, items: int, group_size: int) -> None:
    client = await Client.connect(address)
    began = time.monotonic()
    prompts = map(prompt, range(items))
    job = await submit_batch(client, "echo", prompts, task_queue=task_queue, group_size=group_size)
    submitted = time.monotonic()
    async for progress in job.follow():
        assert progress.error is None, progress.error
    ran, count = time.monotonic(), 0
    async for outcome in job.outcomes():
        assert (outcome.index, str(outcome.result)) == (count, prompt(count))
        count += 1
    assert count == items == progress.cost.llm_calls
    read = time.monotonic()
    print(f"{items:,} items in groups of {group_size}, each with one outcome")
    print(f"submit {submitted - began:.0f} s, run {ran - submitted:.0f} s, read {read - ran:.0f} s")
    print(f"{items / (ran - submitted):,.0f} items a second")

    await asyncio.sleep(2)  # The list of workflows lags behind them.
    runs = [run.raw_info async for run in client.list_workflows(f"TaskQueue = '{task_queue}'")]
    print(f"{len(runs):,} workflow runs, {sum(run.history_length for run in runs):,} events")
    print(f"longest history {max(run.history_length for run in runs):,} events (limit 51,200)")
    print(f"largest history {max(run.history_size_bytes for run in runs) / 1e6:.2f} MB (limit 50)")
    print(f"all histories {sum(run.history_size_bytes for run in runs) / 1e6:.0f} MB")

    began = time.monotonic()
    await ek.batch(Echo(), map(prompt, range(items)), max_concurrency=256)
    local = time.monotonic() - began
    print(f"batch() in one process: {local:.1f} s, {(ran - submitted) / local:.1f} times as fast")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("address")
    parser.add_argument("--items", type=int, default=100_000)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--group-size", type=int, default=16)
    arguments = parser.parse_args()
    where = arguments.address, f"benchmark-{uuid.uuid4().hex}"
    spawn = multiprocessing.get_context("spawn")
    workers = [spawn.Process(target=work, args=where) for _ in range(arguments.workers)]
    for worker in workers:
        worker.start()
    try:
        asyncio.run(measure(*where, arguments.items, arguments.group_size))
    finally:
        for worker in workers:
            worker.terminate()


if __name__ == "__main__":
    main()
