"""A batch under a small cap, at default settings and with a hand-set `max_tokens`.

Run `python -m scripts.benchmarks.default_limits`. It exits with 1 if a target is missed.

1,000 rows run under a cap of $0.25, at $2.50 and $10 a million tokens. A reply takes half a second
and has 15 tokens. In a second case three replies have 1,000 tokens, which the hand-set limit cuts.
"""

import asyncio
import itertools
import os
import time

from executionkit import Budget, Price, Provider, batch
from scripts.benchmarks import metered_server

ROWS, SHORT, LONG, HAND_SET, REPLY_SECONDS = 1000, 15, 1000, 64, 0.5
MOST_RATIO = 1.5


async def run(url: str, long_rows: tuple[int, ...], max_tokens: int | None) -> tuple[int, float]:
    """How many rows were answered whole, and the seconds that the batch took."""
    lengths = [LONG if n in long_rows else SHORT for n in range(ROWS)]
    prompts = [f"{length} tokens on ticket {n}, please." for n, length in enumerate(lengths)]
    async with Provider(url, "m", price=Price(2.5, 10)) as provider:
        began = time.monotonic()
        result = await batch(provider, prompts, max_tokens=max_tokens, max_cost=Budget(usd=0.25))
        return result.metadata["succeeded"], time.monotonic() - began


def main() -> int:
    os.environ.update(NO_PROXY="127.0.0.1", no_proxy="127.0.0.1")
    print("| Long replies | `max_tokens` | Answered whole | Tokens billed | Seconds | Ratio |")
    print("|--:|---|--:|--:|--:|--:|")
    met, base = True, 0.0
    for long_rows, max_tokens in itertools.product([(), (50, 300, 550)], [HAND_SET, None]):
        with metered_server.running(reply_seconds=REPLY_SECONDS) as meter:
            whole, seconds = asyncio.run(run(meter.url, long_rows, max_tokens))
        base = seconds if max_tokens else base
        print(
            f"| {len(long_rows)} | {max_tokens or 'Default'} | {whole:,} | "
            f"{meter.output_tokens.value:,} | {seconds:.1f} | {seconds / base:.2f} |"
        )
        met &= bool(max_tokens) or (whole == ROWS and seconds <= MOST_RATIO * base)
    return 0 if met else 1


if __name__ == "__main__":
    raise SystemExit(main())
