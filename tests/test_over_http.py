"""The promises, against a loopback vendor that keeps its own bill."""

import asyncio
import random
from decimal import Decimal

import pytest

from executionkit import (
    Budget,
    BudgetExhaustedError,
    Kit,
    Price,
    Provider,
    TokenUsage,
    complete,
    complete_sync,
    consensus,
)
from executionkit.cost import CostTracker
from executionkit.engine.messages import user_message
from executionkit.patterns.base import checked_complete
from executionkit.types import PatternResult
from tests.loopback import Vendor, in_thread
from tests.support import NO_WAIT

pytestmark = pytest.mark.parametrize("transport", ["httpx", "aiohttp"])


async def users_pattern(provider, prompt, *, max_cost=None, retry=None, trace=None):
    tracker = CostTracker()
    messages = [user_message(prompt)]
    reply = await checked_complete(
        provider, messages, tracker, max_cost, retry, trace, max_tokens=9
    )
    return PatternResult(reply.content, cost=tracker.to_usage())


async def test_a_users_pattern_obeys_the_enclosing_kit(transport):
    async with Vendor() as vendor:
        provider = Provider(vendor.url, "m", transport=transport)
        async with Kit(provider, max_cost=Budget(llm_calls=20)) as kit:
            runs = [kit.run(users_pattern, "q") for _ in range(200)]
            outcomes = await asyncio.gather(*runs, return_exceptions=True)
    assert vendor.billed_calls == 20
    assert [type(each) for each in outcomes].count(BudgetExhaustedError) == 180
    assert kit.usage == TokenUsage(200, 100, 20)


@pytest.mark.parametrize("max_tokens", [None, 70])
async def test_200_samples_stay_under_an_output_cap(transport, max_tokens):
    options = {"num_samples": 200, "max_concurrency": 200, "max_tokens": max_tokens}
    async with (
        Vendor(output_tokens=70) as vendor,
        Provider(vendor.url, "m", transport=transport) as provider,
    ):
        with pytest.raises(BudgetExhaustedError) as caught:
            await consensus(provider, "q", max_cost=Budget(output_tokens=1000), **options)
    assert vendor.billed_output == caught.value.cost.output_tokens == 1000
    assert caught.value.partial.metadata["votes"] == {"ok": 14}


async def test_a_dollar_cap_holds_and_is_mostly_used_through_faults_and_cancellations(transport):
    dice, calls = random.Random(3), []
    doomed = set(dice.sample(range(300), 60))

    class Faulty(Vendor):
        async def serve(self, request):
            number, roll = int(request.json["messages"][0]["content"]), dice.random()
            if roll < 0.1:
                return await request.respond({"error": {"message": "busy"}}, 503)
            if number in doomed:
                calls[number].cancel()
            elif roll < 0.2:
                request.cut()
            return await super().serve(request)

    cap = Decimal("0.25")  # About 120 of the 300 calls.
    async with Faulty(output_tokens=200) as vendor:
        provider = Provider(vendor.url, "m", price=Price(2.5, 10), transport=transport)
        async with Kit(provider, max_cost=Budget(usd=cap), retry=NO_WAIT) as kit:
            calls += [asyncio.create_task(kit.complete(str(n), max_tokens=200)) for n in range(300)]
            await asyncio.gather(*calls, return_exceptions=True)
    billed = (vendor.billed_input * Decimal("2.5") + vendor.billed_output * 10) / 10**6
    print(f"billed {billed / cap:.0%} of the cap")
    assert kit.usage.usd <= billed <= kit.usage.usd + kit.usage.unconfirmed.usd <= cap
    assert billed >= cap * Decimal("0.6")


async def test_cancelling_at_any_point_leaves_nothing_behind(transport):
    async def drained():
        async with asyncio.timeout(10):
            for _ in range(10):  # Time for the server to accept what is in its backlog.
                await asyncio.sleep(0)
            while vendor.open_connections:  # noqa: ASYNC110
                await asyncio.sleep(0)

    async with Vendor() as vendor:
        provider = Provider(vendor.url, "m", transport=transport)
        await complete(provider, "the first call loads the transport")
        await provider.aclose()
        await drained()
        before, endings = asyncio.all_tasks(), set()
        for steps in range(1000):
            received = vendor.billed_calls
            async with Kit(provider, max_cost=Budget(output_tokens=25)) as kit:
                vote = asyncio.create_task(kit.consensus("q", num_samples=3, max_tokens=10))
                for _ in range(steps):
                    await asyncio.sleep(0)
                vote.cancel()
                await asyncio.gather(vote, return_exceptions=True)
            await drained()
            assert kit.usage.llm_calls == vendor.billed_calls - received, steps
            assert kit.reserved == TokenUsage()
            assert asyncio.all_tasks() == before
            endings.add((kit.usage.llm_calls, bool(kit.usage.unconfirmed)))
            if not vote.cancelled() and not vote.exception():
                break
    assert {(0, False), (2, True), (3, False)} <= endings


def test_one_provider_serves_sync_calls_a_running_loop_and_asyncio_run(transport):
    async def inside_a_loop():
        return complete_sync(provider, "q")

    with in_thread(Vendor()) as vendor:
        provider = Provider(vendor.url, "m", transport=transport)
        results = [complete_sync(provider, "q"), complete_sync(provider, "q")]
        results += [asyncio.run(inside_a_loop()), asyncio.run(complete(provider, "q"))]
        assert [result.value for result in results] == ["ok"] * 4
        assert vendor.connections == 2  # The three sync calls share one.
