"""Whole calls a second under one `RedisBudget`, beside the same calls under a local `Budget`.

Each call reserves and settles. Run `python -m scripts.benchmarks.redis_budget URL` against a
server of your own that nothing else is using.
"""

from __future__ import annotations

import argparse
import asyncio
import multiprocessing
import time
import uuid
from typing import Any

from redis import Redis

import executionkit as ek
from executionkit.integrations.redis import RedisBudget

CAP = ek.Budget(total_tokens=10**12)
ASK = [ek.user_message("question")]


class Instant:
    reply = ek.LLMResponse("answer", usage={"input_tokens": 50, "output_tokens": 50})

    async def complete(self, messages: Any, **options: Any) -> ek.LLMResponse:
        return self.reply


def work(budget: ek.BudgetLike, callers: int, start: float, seconds: float) -> int:
    provider, tracker = Instant(), ek.CostTracker()

    async def call() -> None:
        while time.time() < start + seconds:
            await ek.checked_complete(provider, ASK, tracker, budget, None)

    async def run() -> None:
        if isinstance(budget, RedisBudget):
            await budget.read_usage()  # Connect before the clock starts.
        await asyncio.sleep(start - time.time())
        await asyncio.gather(*(call() for _ in range(callers)))
        if isinstance(budget, RedisBudget):
            await budget.read_usage()

    asyncio.run(run())
    return tracker.call_count


def count_calls(budget: ek.BudgetLike, processes: int, callers: int, seconds: float) -> int:
    with multiprocessing.get_context("spawn").Pool(processes) as pool:
        job = budget, callers, time.time() + 2 + processes, seconds
        return sum(pool.starmap(work, [job] * processes, chunksize=1))


def server_cpu(url: str) -> float:
    with Redis.from_url(url) as client:
        info: Any = client.info("cpu")
    return float(info["used_cpu_sys"] + info["used_cpu_user"])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("url")
    parser.add_argument("--seconds", type=float, default=5)
    arguments = parser.parse_args()
    url, seconds = arguments.url, arguments.seconds
    print("processes  callers each  Redis/s  local/s  ratio  server CPU a call")
    for processes, callers in (1, 1), (1, 64), (4, 1), (4, 64):
        budget, cpu = RedisBudget(url, uuid.uuid4().hex, CAP, period="month"), server_cpu(url)
        shared = count_calls(budget, processes, callers, seconds)
        cpu = server_cpu(url) - cpu
        assert ek.run_sync(budget.read_usage()).llm_calls == shared
        local = count_calls(CAP, processes, callers, seconds)
        print(
            f"{processes:9}  {callers:12}  {shared / seconds:7,.0f}  {local / seconds:7,.0f}"
            f"  {shared / local:5.2f}  {cpu / shared * 1e6:14.0f} µs"
        )


if __name__ == "__main__":
    main()
