"""Client CPU time for one call, beside other clients, against a server that answers at once.

Run `python -m scripts.benchmarks.cpu_per_call`. It exits with 1 if a target is missed.

The server has no TLS. Each run is a fresh process that opens its connections and then times 4,096
calls. The table has the median of five interleaved runs. Ratios vary by about a fifth.
"""

from __future__ import annotations

import argparse
import asyncio
import functools
import importlib
import importlib.util
import multiprocessing
import os
import platform
import statistics
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any

from scripts.benchmarks import fast_server

Ask = Callable[[], Awaitable[object]]

PROMPT, MODEL, KEY = "When does the ferry leave?", "test-model", "sk-0123456789abcdefghij"
REQUEST: Any = {
    "model": MODEL,
    "messages": [{"role": "user", "content": PROMPT}],
    "max_tokens": 64,
}
FEW, USUAL, MANY = 16, 256, 1024
BASELINE = "OpenAI SDK"
TARGETS = {"Kit on httpx": 4.0, "Kit on aiohttp": 5.0}  # Times less CPU than the baseline.
MOST_GROWTH = 1.5


@asynccontextmanager
async def kit(transport: str, url: str) -> AsyncIterator[Ask]:
    from executionkit import Budget, Kit, Price, Provider

    provider = Provider(url, MODEL, KEY, price=Price(1, 4), transport=transport)

    async def ask() -> object:
        return (await session.complete(PROMPT, max_tokens=64)).value

    async with Kit(provider, max_cost=Budget(usd=100)) as session:
        yield ask


@asynccontextmanager
async def openai_sdk(url: str) -> AsyncIterator[Ask]:
    async def ask() -> object:
        return (await client.chat.completions.create(**REQUEST)).choices[0].message.content

    async with importlib.import_module("openai").AsyncOpenAI(base_url=url, api_key=KEY) as client:
        yield ask


@asynccontextmanager
async def langchain(url: str) -> AsyncIterator[Ask]:
    async def ask() -> object:
        return (await model.ainvoke(PROMPT)).content

    library = importlib.import_module("langchain_openai")
    model = library.ChatOpenAI(model=MODEL, base_url=url, api_key=KEY, max_tokens=64)
    yield ask


@asynccontextmanager
async def pydantic_ai(url: str) -> AsyncIterator[Ask]:
    async def ask() -> object:
        return (await agent.run(PROMPT, model_settings={"max_tokens": 64})).output

    os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY=KEY)
    agent = importlib.import_module("pydantic_ai").Agent(f"openai-chat:{MODEL}")
    yield ask


@asynccontextmanager
async def bare_aiohttp(url: str) -> AsyncIterator[Ask]:
    import aiohttp

    async def ask() -> object:
        async with session.post(f"{url}/chat/completions", json=REQUEST) as response:
            return (await response.json())["choices"][0]["message"]["content"]

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        yield ask


# Each with the module that it needs.
CLIENTS: dict[str, tuple[str, Callable[[str], AbstractAsyncContextManager[Ask]]]] = {
    "Kit on httpx": ("httpx", functools.partial(kit, "httpx")),
    "Kit on aiohttp": ("aiohttp", functools.partial(kit, "aiohttp")),
    BASELINE: ("openai", openai_sdk),
    "LangChain": ("langchain_openai", langchain),
    "Pydantic AI": ("pydantic_ai", pydantic_ai),
    "aiohttp alone": ("aiohttp", bare_aiohttp),
}


async def keep_in_flight(ask: Ask, in_flight: int, rounds: int) -> None:
    async def caller() -> None:
        for _ in range(rounds):
            if (answer := await ask()) != fast_server.ANSWER:
                raise RuntimeError(f"A client gave the wrong answer: {answer!r}")

    await asyncio.gather(*(caller() for _ in range(in_flight)))


def measure(name: str, url: str, in_flight: int, calls: int) -> float:
    """Milliseconds of CPU a call, once imports are done and connections are open."""

    async def run() -> float:
        rounds = max(1, calls // in_flight)
        async with CLIENTS[name][1](url) as ask:
            await keep_in_flight(ask, in_flight, 2)
            began = time.process_time()
            await keep_in_flight(ask, in_flight, rounds)
            return (time.process_time() - began) * 1000 / (rounds * in_flight)

    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1", LANGSMITH_TRACING="false")
    return asyncio.run(run())


def collect(names: list[str], calls: int, repeats: int) -> dict[tuple[str, int], float]:
    """Medians of interleaved runs. Each has a fresh process, so none pays for another's heap."""
    runs: dict[tuple[str, int], list[float]] = {
        (name, in_flight): []
        for name in names
        for in_flight in ((FEW, USUAL, MANY) if name in TARGETS else (USUAL,))
    }
    spawn = multiprocessing.get_context("spawn")
    with fast_server.running() as url, ProcessPoolExecutor(1, spawn, max_tasks_per_child=1) as pool:
        for _ in range(repeats):
            for (name, in_flight), times in runs.items():
                times.append(pool.submit(measure, name, url, in_flight, calls).result())
    return {key: statistics.median(times) for key, times in runs.items()}


def report(names: list[str], ms: dict[tuple[str, int], float]) -> bool:
    """Print the table and each target. Returns whether all were met."""
    print(f"Python {platform.python_version()}, {platform.machine()}, {os.cpu_count()} cores")
    print(f"\n| Client | ms at {FEW} | ms at {USUAL} | ms at {MANY:,} | {BASELINE} / client |")
    print("|---|--:|--:|--:|--:|")
    for name in names:
        cells = [f"{ms[name, n]:.2f}" if (name, n) in ms else "" for n in (FEW, USUAL, MANY)]
        print(f"| {name} | {' | '.join(cells)} | {ms[BASELINE, USUAL] / ms[name, USUAL]:.1f} |")
    met = []
    for name, target in TARGETS.items():
        ratio, growth = ms[BASELINE, USUAL] / ms[name, USUAL], ms[name, MANY] / ms[name, FEW]
        met.append(ratio >= target and growth < MOST_GROWTH)
        print(
            f"\n{name}: {ratio:.1f} times less CPU (target {target}), and {growth:.2f} times as "
            f"much at {MANY:,} as at {FEW} (limit {MOST_GROWTH}): {'met' if met[-1] else 'MISSED'}"
        )
    return all(met)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--calls", type=int, default=4096, help="timed calls in each run")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--quick", action="store_true", help="only the clients with a target")
    arguments = parser.parse_args()
    if min(arguments.calls, arguments.repeats) < 1:
        parser.error("--calls and --repeats must be at least 1")
    names = []
    for name in [*TARGETS, BASELINE] if arguments.quick else CLIENTS:
        if importlib.util.find_spec(module := CLIENTS[name][0]):
            names.append(name)
        elif name in (*TARGETS, BASELINE):
            parser.error(f"{module} is not installed. Install the bench and test groups.")
        else:
            print(f"{name} is left out, since {module} is not installed.")
    return 0 if report(names, collect(names, arguments.calls, arguments.repeats)) else 1


if __name__ == "__main__":
    raise SystemExit(main())
