"""An unreliable vendor that keeps its own bill, apart from the engine's."""

from __future__ import annotations

import asyncio
import random
import threading
import zlib
from collections import Counter
from collections.abc import AsyncIterator, Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from executionkit import (
    Budget,
    LLMResponse,
    PermanentError,
    Price,
    ProviderError,
    RateLimit,
    RateLimitError,
    RefusalError,
    TokenUsage,
    ToolCall,
)

FAULTS = ("429", "503", "400", "504", "cut", "timeout", "no usage", "refusal")
PRICE = Price(3, 15, cached_input=0.3, cache_write=3.75)


@dataclass(eq=False)
class Bill:
    """What the vendor billed inside one scope, beside what the library says of that scope."""

    name: str
    budget: Budget | None
    billed: Counter[str] = field(default_factory=Counter)
    usage: Callable[[], TokenUsage] = TokenUsage
    reserved: Callable[[], TokenUsage] = TokenUsage


BILLS: ContextVar[tuple[Bill, ...]] = ContextVar("bills", default=())
_LOCK = threading.Lock()


class Vendor:
    supports_tools = True
    price = PRICE

    def __init__(
        self,
        seed: int,
        faults: Sequence[str],
        tick: float,
        rate_limit: RateLimit | None,
        default_max_tokens: int | None,
    ) -> None:
        self.rate_limit, self.default_max_tokens = rate_limit, default_max_tokens
        self.gateway_timeouts, self._seed, self._sealed = 0, seed, dict[str, int]()
        self.on_request: Callable[[], None] = lambda: None
        self._dice, self._faults, self._tick = random.Random(seed), faults, tick

    async def complete(self, messages: Sequence[dict[str, Any]], **options: Any) -> LLMResponse:
        self.on_request()
        dice = self._dice
        fault = dice.choice(self._faults) if self._faults and dice.random() < 0.3 else None
        if fault in ("429", "503", "400"):
            _bill(llm_calls=1)
            await asyncio.sleep(self._tick * dice.random())
            if fault == "429":
                raise RateLimitError(fault, retry_after=dice.choice([None, self._tick]))
            raise ProviderError(fault, status=503) if fault == "503" else PermanentError(fault)
        response = self._generate(messages, options, report_usage=fault != "no usage")
        await asyncio.sleep(self._tick * dice.uniform(0, 10))
        if fault == "cut":
            raise ProviderError(fault)
        if fault == "504":
            self.gateway_timeouts += 1
            raise ProviderError(fault, status=dice.choice([504, 524]))
        if fault == "timeout":
            raise TimeoutError
        if fault == "refusal":
            raise RefusalError(fault, partial=response)
        return response

    async def stream(
        self, messages: Sequence[dict[str, Any]], **options: Any
    ) -> AsyncIterator[str | LLMResponse]:
        response = await self.complete(messages, **options)
        for _ in range(self._dice.choice([1, 12])):
            yield "text"
        if not self._faults or self._dice.random() < 0.9:
            yield response

    def _generate(
        self, messages: Sequence[dict[str, Any]], options: dict[str, Any], report_usage: bool
    ) -> LLMResponse:
        """Bill a reply before it is sent, anywhere up to the worst that a tokenizer could do."""
        dice = self._dice
        hidden = dice.choice([0, 1024 if options["tools"] else 0]) + dice.choice([1, 128])
        prompt = hidden + sum(map(self._tokens_of, messages))
        read, written = dice.choice([(0, 0), (prompt // 2, 0), (0, prompt)])
        wanted = dice.choice([5, 5, 20, 20, 60, 200, 200, 900])
        output = min(wanted, options["max_tokens"])
        micro = 3 * (prompt - read - written) + Decimal("0.3") * read + Decimal("3.75") * written
        usd = (micro + 15 * output) / 10**6
        _bill(llm_calls=1, input_tokens=prompt, output_tokens=output, usd=usd)
        usage = {
            "input_tokens": prompt - read - written,
            "cache_read_input_tokens": read,
            "cache_creation_input_tokens": written,
            "output_tokens": output,
        }
        tool = options["tools"] and options["tools"][0]["function"]["name"]
        calls = dice.randrange(3) + (tool == "read") if tool else 0
        echo = {}
        if tool == "read":
            # Only a reply with no usage must have a seal that is as long as its reasoning.
            seal = f"{dice.getrandbits(64):x}" * (1 if report_usage else output)
            self._sealed[seal], usage["reasoning_tokens"] = output, output
            echo = {"reasoning_details": [{"type": "reasoning.encrypted", "data": seal}]}
        return LLMResponse(
            dice.choice(["Score: 4", "Score: 9", "no idea"]),
            [ToolCall(str(n), tool, {}) for n in range(calls)],
            "stop" if output == wanted else "length",
            usage if report_usage else {},
            echo=echo,
        )

    def _tokens_of(self, message: dict[str, Any]) -> int:
        """As with a real tokenizer, a message has the same count in every request."""
        text = (message.get("content") or "").encode()
        seals = (each["data"] for each in message.get("reasoning_details", ()))
        reasoning = sum(self._sealed.get(each, 0) for each in seals)
        return reasoning + (len(text) + 8) // (1 if zlib.crc32(text, self._seed) % 2 else 4)


def _bill(**amounts: Any) -> None:
    amounts["total_tokens"] = amounts.get("input_tokens", 0) + amounts.get("output_tokens", 0)
    with _LOCK:
        for bill in set(BILLS.get()):
            bill.billed.update(amounts)
