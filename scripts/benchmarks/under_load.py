"""A burst against a rate limit, and a burst against a token cap, beside other clients.

Run `python -m scripts.benchmarks.under_load`. It exits with 1 if a target is missed.

The rate-limited server allows a burst of 50, and answers other requests with `Retry-After: 1`.
Under the cap, all of Pydantic AI's runs share one `RunUsage`.
"""

from __future__ import annotations

import asyncio
import importlib
import os
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any

from executionkit import Budget, Kit, Provider
from scripts.benchmarks import metered_server
from scripts.benchmarks.metered_server import REPLY_TOKENS

Ask = Callable[[], Awaitable[object]]

PROMPT, MODEL, KEY = "When does the ferry leave?", "test-model", "sk-0123456789abcdefghij"
BURST, RATE, IDEAL_SECONDS = 500, 50, 9
SAMPLES, CAP = 200, 1000


@asynccontextmanager
async def kit(url: str, cap: int | None) -> AsyncIterator[Ask]:
    async with Kit(Provider(url, MODEL, KEY), max_cost=Budget(output_tokens=cap)) as session:
        yield lambda: session.complete(PROMPT, max_tokens=REPLY_TOKENS)


@asynccontextmanager
async def openai_sdk(url: str, cap: int | None) -> AsyncIterator[Ask]:
    """The SDK has no budget, so this adds the usual check of the spend so far."""
    spent = 0

    async def ask() -> None:
        nonlocal spent
        if cap is not None and spent >= cap:
            raise RuntimeError("Over the cap.")
        messages = [{"role": "user", "content": PROMPT}]
        create = client.chat.completions.create
        reply = await create(model=MODEL, messages=messages, max_tokens=REPLY_TOKENS)
        spent += reply.usage.completion_tokens

    async with importlib.import_module("openai").AsyncOpenAI(base_url=url, api_key=KEY) as client:
        yield ask


@asynccontextmanager
async def pydantic_ai(url: str, cap: int | None) -> AsyncIterator[Ask]:
    """With a cap, all runs share one usage object under one `UsageLimits`."""
    os.environ.update(OPENAI_BASE_URL=url, OPENAI_API_KEY=KEY)
    library = importlib.import_module("pydantic_ai")
    options: dict[str, Any] = {"model_settings": {"max_tokens": REPLY_TOKENS}}
    if cap is not None:
        limits = library.UsageLimits(output_tokens_limit=cap, request_limit=None)
        options.update(usage=library.RunUsage(), usage_limits=limits)
    async with library.Agent(f"openai-chat:{MODEL}") as agent:
        yield lambda: agent.run(PROMPT, **options)


CLIENTS = {"executionkit": kit, "OpenAI SDK": openai_sdk, "Pydantic AI": pydantic_ai}


async def burst(name: str, url: str, calls: int, cap: int | None) -> tuple[int, float]:
    """How many of the calls gave an answer, and the seconds that they all took."""
    async with CLIENTS[name](url, cap) as ask:
        began = time.monotonic()
        endings = await asyncio.gather(*(ask() for _ in range(calls)), return_exceptions=True)
        return sum(not isinstance(each, Exception) for each in endings), time.monotonic() - began


def main() -> int:
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    met = True
    print(f"| {SAMPLES} calls, cap of {CAP:,} tokens | Answers | Tokens billed | Billed / cap |")
    print("|---|--:|--:|--:|")
    for name in CLIENTS:
        with metered_server.running() as meter:
            answers, _ = asyncio.run(burst(name, meter.url, SAMPLES, CAP))
        billed = meter.output_tokens.value
        print(f"| {name} | {answers} | {billed:,} | {billed / CAP:.1f} |")
        met &= name != "executionkit" or billed <= CAP
    print(f"\n| {BURST} calls, {RATE} a second | Answers | 429s | Seconds | Time / ideal |")
    print("|---|--:|--:|--:|--:|")
    for name in CLIENTS:
        with metered_server.running(RATE) as meter:
            answers, seconds = asyncio.run(burst(name, meter.url, BURST, None))
        rejected, ratio = meter.rejected.value, seconds / IDEAL_SECONDS
        shown = f"{ratio:.2f}" if answers == BURST else "unfinished"
        print(f"| {name} | {answers} | {rejected:,} | {seconds:.1f} | {shown} |")
        met &= name != "executionkit" or (answers == BURST and rejected <= 600 and ratio <= 1.4)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
