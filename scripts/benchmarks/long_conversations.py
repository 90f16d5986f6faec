"""A long tool loop against stand-in vendors that have a context window and a prompt cache.

Usage: python -m scripts.benchmarks.long_conversations

The model calls a tool in each of 100 rounds, and each result has 12,000 characters. The stand-ins
count four characters as a token, and bill $3 and $15 a million, with a tenth of $3 for a cached
token. Exits with 1 if under 80% of a loop's input was read from the cache, or a summarizer ran more
than once in ten rounds. It then prints the bills of endless loops under a cap of $1.
"""

from __future__ import annotations

import contextlib
import json
import sys
from collections.abc import Callable
from decimal import Decimal
from typing import Any

import executionkit as ek
from scripts.vendors import (
    Answer,
    AnthropicVendor,
    Body,
    Failure,
    OpenAIVendor,
    ToolCall,
    Vendor,
    tool_results,
)
from scripts.vendors.prompt import prompt_tokens, read_blocks

WINDOW, ROUNDS = 128_000, 100
PRICE = ek.Price(3, 15, cached_input=0.3, cache_write=3.75)


def read_log(part: int) -> str:
    """Read one part of the build's log."""
    return f"Part {part}\n".ljust(11_990, ".") + f"\nend {part}"


def model(window: int = WINDOW, rounds: int = ROUNDS) -> Callable[[Body], Answer]:
    def answer(body: Body) -> Answer:
        if prompt_tokens(read_blocks(body, "cache_control")) > window:
            return Failure(400, "prompt is too long", code="context_length_exceeded")
        if not body.get("tools"):
            return "The log has no errors so far."
        results = tool_results(body)
        part = int(results[-1].rpartition(" ")[2]) + 1 if results else 1
        return ToolCall("read_log", {"part": part}) if part <= rounds else "Done."

    return answer


def provider_for(vendor: Vendor, **options: Any) -> ek.LLMProvider:
    options = {"api_key": vendor.api_key, "price": PRICE, **options}
    if isinstance(vendor, AnthropicVendor):
        return ek.AnthropicProvider("claude-sonnet-4-5", base_url=vendor.url, **options)
    return ek.Provider(vendor.url, "gpt-4.1", **options)


def summarizer_on(provider: ek.LLMProvider) -> Callable[[list[dict[str, Any]]], Any]:
    async def summarize(messages: list[dict[str, Any]]) -> str:
        return (await ek.complete(provider, f"Summarize:\n{json.dumps(messages)}")).value

    return summarize


def cached_share(vendor: Vendor) -> float:
    """Of all input, a summarizer's too."""
    read = sum(each.usage.cache_read for each in vendor.billed)
    return read / sum(each.usage.prompt for each in vendor.billed)


def share_of_cap(vendor: Vendor, price: ek.Price, chars: int = 12_000, **options: Any) -> Decimal:
    """The bill of a loop that never ends, under a cap of $1."""
    options |= {"max_rounds": 1000, "max_cost": ek.Budget(usd=1), "max_observation_chars": chars}
    with vendor, contextlib.suppress(ek.BudgetExhaustedError):
        ek.react_loop_sync(provider_for(vendor, price=price), "Read.", [read_log], **options)
    return vendor.usd


def main() -> None:
    is_met = True
    print("| Vendor | Window | Summarizer | Cached input | Summaries | Overflows | Bill |")
    for kind in OpenAIVendor, AnthropicVendor:
        for window, summarizes in (WINDOW, False), (None, False), (WINDOW, True), (None, True):
            with kind(model()) as vendor:
                provider = provider_for(vendor, profile=ek.ModelProfile(context_window=window))
                summarizer = summarizer_on(provider) if summarizes else None
                result = ek.react_loop_sync(
                    provider, "Read the log.", [read_log], max_rounds=101, summarizer=summarizer
                )
            share, summaries = cached_share(vendor), result.metadata["summarized"]
            is_met &= share >= 0.8 and summaries <= ROUNDS // 10
            overflows = len(vendor.requests) - len(vendor.billed)
            cells = kind.__name__, window or "unknown", summarizes, f"{share:.1%}", summaries
            print("|", *(f"{each} |" for each in (*cells, overflows, f"${vendor.usd:.2f}")))
    print("| Characters in a result | No cache | Cache | Cache, max_history_tokens=20_000 |")
    endless, price = model(rounds=1000), ek.Price(3, 15, cached_input=0.3)
    for chars in 1000, 4000, 12_000:
        bills = [
            share_of_cap(OpenAIVendor(endless, min_cache_tokens=10**9), price, chars),
            share_of_cap(OpenAIVendor(endless), price, chars),
            share_of_cap(OpenAIVendor(endless), price, chars, max_history_tokens=20_000),
        ]
        print(f"| {chars:,} |", *(f"${each:.2f} |" for each in bills))
    sys.exit(not is_met)


if __name__ == "__main__":
    main()
