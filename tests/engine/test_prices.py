import asyncio
import threading
from decimal import Decimal

import genai_prices
import pytest
from genai_prices.data_snapshot import get_snapshot

from executionkit import (
    Budget,
    BudgetExhaustedError,
    Kit,
    LLMResponse,
    MockProvider,
    Price,
    checked_complete,
    complete,
    scope,
    user_message,
)

OPENAI, ANTHROPIC = "https://api.openai.com/v1", "https://api.anthropic.com/v1"


def listed(base_url, model, usage=None, **attributes):
    """A mock that looks like a hosted model. Nothing is ever sent to the URL."""
    provider = MockProvider([LLMResponse("a", usage=usage or {})])
    vars(provider).update(base_url=base_url, model=model, **attributes)
    return provider


async def test_dollars_are_exact():
    kit = Kit(MockProvider(["a"], price=Price(0.1, 0.2)), max_cost=Budget(usd=0.1))
    for _ in range(10):
        await kit.complete("q")
    assert kit.usage.usd == Decimal("0.000003")
    assert kit.remaining.usd == Decimal("0.099997")


async def test_cached_input_and_cache_writes_have_their_own_rates():
    usage = {
        "input_tokens": 10,
        "cache_read_input_tokens": 100,
        "cache_creation_input_tokens": 20,
        "output_tokens": 1,
    }
    provider = MockProvider([LLMResponse("a", usage=usage)], price=Price(3, 15, 0.3, 3.75))
    cost = (await complete(provider, "q")).cost
    assert (cost.input_tokens, cost.cached_tokens, cost.usd) == (130, 100, Decimal("0.00015"))


async def test_the_reservation_takes_the_dearest_input_rate():
    provider = MockProvider([LLMResponse("no usage")], price=Price(1, 2, cache_write=10))
    cost = (await complete(provider, "q", max_tokens=5)).cost
    assert (cost.usd, cost.unconfirmed.usd) == (0, Decimal(137 * 10 + 5 * 2) / 10**6)


async def test_a_dollar_budget_clamps_the_output_after_the_input_bound():
    provider = MockProvider(["a"], price=Price(1, 10))
    await complete(provider, "q", max_cost=Budget(usd=0.000237))
    assert provider.last_call.max_tokens == 10
    with pytest.raises(BudgetExhaustedError, match=r"\$0 of \$0.0001, .* need \$0.000147"):
        await complete(provider, "q", max_cost=Budget(usd=0.0001))


async def test_a_free_model_runs_under_a_budget_of_nothing():
    provider = MockProvider(["a"], price=Price(0, 0))
    assert (await complete(provider, "q", max_cost=Budget(usd=0))).cost.usd == 0


@pytest.mark.parametrize("prompt_tokens", [1000, 200_000, 200_001, 600_000])
@pytest.mark.parametrize(
    ("base_url", "model"),
    [
        (OPENAI, "gpt-4o-mini"),
        (OPENAI, "o3"),
        (ANTHROPIC, "claude-sonnet-4-5"),
        ("https://generativelanguage.googleapis.com/v1beta/openai", "gemini-2.5-pro"),
        ("https://api.perplexity.ai", "sonar"),
        ("https://api.perplexity.ai", "sonar-deep-research"),
    ],
)
async def test_table_prices_match_the_tables_own_sums(base_url, model, prompt_tokens):
    usage = {
        "input_tokens": prompt_tokens - 500,
        "cache_read_input_tokens": 300,
        "cache_creation_input_tokens": 200,
        "cache_creation": {"ephemeral_1h_input_tokens": 50},
        "output_tokens": 70,
        "output_tokens_details": {"reasoning_tokens": 40},
    }
    theirs = genai_prices.Usage(
        input_tokens=prompt_tokens,
        cache_read_tokens=300,
        cache_write_tokens=200,
        cache_write_1h_tokens=50,
        output_tokens=70,
        output_reasoning_tokens=40,
    )
    expected = genai_prices.calc_price(theirs, model, provider_api_url=base_url).total_price
    cost = (await complete(listed(base_url, model, usage), "q")).cost
    assert cost.usd == expected > 0


async def test_a_long_prompt_reserves_at_the_long_context_rate():
    async def dollars_an_output_token(prompt):
        provider = listed(ANTHROPIC, "claude-sonnet-4-5")
        one, two = [await complete(provider, prompt, max_tokens=n) for n in (1, 2)]
        return two.cost.unconfirmed.usd - one.cost.unconfirmed.usd

    assert await dollars_an_output_token("q" * 250_000) > await dollars_an_output_token("q")


async def test_a_priority_tier_is_priced_as_one():
    usage = {"prompt_tokens": 100, "completion_tokens": 10}
    plain = listed(OPENAI, "gpt-4o-mini", usage)
    priority = listed(OPENAI, "gpt-4o-mini", usage, extra_body={"service_tier": "priority"})
    with scope() as by_argument:
        ask = [user_message("q")]
        await checked_complete(plain, ask, None, None, None, service_tier="priority")
    dear, cheap = await complete(priority, "q"), await complete(plain, "q")
    assert by_argument.usage.usd == dear.cost.usd > cheap.cost.usd


async def test_a_given_price_outranks_the_table_and_may_change():
    provider = listed(OPENAI, "gpt-4o", {"prompt_tokens": 1, "completion_tokens": 0})
    for rate in (1, 2):
        provider.price = Price(rate * 10**6, 0)
        assert (await complete(provider, "q")).cost.usd == rate


@pytest.mark.parametrize(
    ("base_url", "model"),
    [
        (None, "gpt-4o"),
        ("http://127.0.0.1:1/v1", "gpt-4o"),
        ("https://llm.example/v1", "gpt-4o"),
        ("https://api.openai.com.example/v1", "gpt-4o"),
        ("https://api.openai.company/v1", "gpt-4o"),
        (OPENAI, "no-such-model"),
    ],
)
async def test_a_dollar_budget_with_no_price_is_refused_before_any_call(base_url, model):
    provider = listed(base_url, model, {"prompt_tokens": 1, "completion_tokens": 1})
    with pytest.raises(ValueError, match="price="):
        await complete(provider, "q", max_cost=Budget(usd=1))
    assert provider.call_count == 0
    assert (await complete(provider, "q")).cost.usd is None


async def test_the_table_is_read_once_off_the_loop_and_survives_a_cancelled_caller(monkeypatch):
    threads, go = [], threading.Event()

    def slow_snapshot():
        threads.append(threading.current_thread())
        go.wait()
        return get_snapshot()

    monkeypatch.setattr("genai_prices.data_snapshot.get_snapshot", slow_snapshot)
    provider = listed(OPENAI, "gpt-4o", {"prompt_tokens": 1, "completion_tokens": 1})
    first, *others = [asyncio.create_task(complete(provider, "q")) for _ in range(5)]
    await asyncio.sleep(0)
    first.cancel()
    go.set()
    assert all(result.cost.usd for result in await asyncio.gather(*others))
    await complete(provider, "q")
    assert len(threads) == 1
    assert threads[0] is not threading.current_thread()


async def test_an_unreadable_table_means_no_price(monkeypatch, caplog):
    monkeypatch.setattr("genai_prices.data_snapshot.get_snapshot", lambda: 1 / 0)
    with pytest.raises(ValueError, match="price="):
        await complete(listed(OPENAI, "gpt-4o"), "q", max_cost=Budget(usd=1))
    assert "price table" in caplog.text
