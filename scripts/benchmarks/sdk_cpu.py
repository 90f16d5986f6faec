"""The CPU time that metering adds to a call of OpenAI's SDK, against a server that answers at once.

Run `python -m scripts.benchmarks.sdk_cpu`. It exits with 1 if the target is missed.

Rounds of 256 calls alternate between a plain client and a metered client, and the table has the
median of 11 pairs. Streams are not measured. The sync client also pays to pass each call to another
thread. On other machines the ratios can be 1.7 times as high.
"""

import asyncio
import itertools
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from typing import Any

import openai

from executionkit import Budget, Price, scope
from executionkit.integrations.sdk import metered_async_client, metered_client
from scripts.benchmarks import fast_server
from scripts.benchmarks.cpu_per_call import KEY, REQUEST, keep_in_flight

TARGET, CALLS, ROUNDS = 0.3, 256, 11
TURNS = [{"role": role, "content": "A sentence of a chat. " * 20} for role in ("user", "assistant")]
TOOL = {"description": "Looks it up.", "parameters": {"type": "object", "properties": {}}}
# With no limit of its own, as most apps send it, a request has to be written again.
REQUESTS: dict[str, Any] = {
    "One message": {"messages": REQUEST["messages"]},
    "11 messages, 3 tools": {
        "messages": [*TURNS * 5, TURNS[0]],
        "tools": [{"type": "function", "function": {"name": name, **TOOL}} for name in "abc"],
    },
}
Round = Callable[[], object]


def async_round(stack: ExitStack, url: str, http: Any, in_flight: int, asked: Any) -> Round:
    async def ask() -> object:
        return (await sdk.chat.completions.create(**asked)).choices[0].message.content

    runner = stack.enter_context(asyncio.Runner())
    sdk = openai.AsyncOpenAI(base_url=url, api_key=KEY, http_client=http)
    stack.callback(lambda: runner.run(sdk.close()))
    return lambda: runner.run(keep_in_flight(ask, in_flight, CALLS // in_flight))


def sync_round(stack: ExitStack, url: str, http: Any, in_flight: int, asked: Any) -> Round:
    def ask(count: int) -> None:
        for _ in range(count):
            answer = sdk.chat.completions.create(**asked).choices[0].message.content
            if answer != fast_server.ANSWER:
                raise RuntimeError(f"The client gave the wrong answer: {answer!r}")

    sdk = stack.enter_context(openai.OpenAI(base_url=url, api_key=KEY, http_client=http))
    threads = stack.enter_context(ThreadPoolExecutor(in_flight))
    return lambda: list(threads.map(ask, [CALLS // in_flight] * in_flight))


CLIENTS = {
    "AsyncOpenAI": (async_round, metered_async_client),
    "OpenAI": (sync_round, metered_client),
}


def milliseconds(run: Round) -> float:
    """Of CPU for one call, in all threads."""
    began = time.process_time()
    run()
    return (time.process_time() - began) * 1000 / CALLS


def compare(url: str, client: str, in_flight: int, asked: Any) -> tuple[float, float]:
    """The SDK's own time, and the share added. Rounds alternate, since a machine's speed drifts."""
    make_round, metered = CLIENTS[client]
    with ExitStack() as stack:
        clients = None, metered(scope(Budget(usd=1000)), price=Price(1, 4))
        runs = [make_round(stack, url, http, in_flight, asked) for http in clients]
        _warm_up, *pairs = [list(map(milliseconds, runs)) for _ in range(1 + ROUNDS)]
    return statistics.median(a for a, _ in pairs), statistics.median(b / a - 1 for a, b in pairs)


def main() -> int:
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    print("| Client | Request | In flight | SDK alone, ms | Added / SDK |\n|---|---|--:|--:|--:|")
    shares = []
    with fast_server.running() as url:
        for client, name, in_flight in itertools.product(CLIENTS, REQUESTS, (1, 32)):
            asked = {"model": REQUEST["model"], **REQUESTS[name]}
            alone, share = compare(url, client, in_flight, asked)
            print(f"| `{client}` | {name} | {in_flight} | {alone:.2f} | {share:.2f} |", flush=True)
            shares.append(share)
    print(f"\nTarget {TARGET}: met in {sum(each <= TARGET for each in shares)} of {len(shares)}")
    return int(max(shares) > TARGET)


if __name__ == "__main__":
    raise SystemExit(main())
