"""Shared budgets and rate limits, on a real Redis."""

import asyncio
import contextlib
import functools
import gc
import json
import logging
import pickle
import random
import subprocess
import sys
import uuid
from datetime import UTC, datetime
from decimal import Decimal

import pytest

import executionkit as ek
from executionkit import Budget, BudgetExhaustedError, MockProvider, RateLimit, TokenUsage
from executionkit.integrations.redis import (
    RedisBudget,
    RedisRateLimit,
    RedisUnavailableError,
    _background,
    _budget,
    _connection,
    _queue,
)
from scripts.simulation.plan import draw_plan
from scripts.simulation.world import MEASURES, run_on_threads
from scripts.vendors import OpenAIVendor
from tests.integrations.sdk.apps import KEY, ask, sdk_for
from tests.loopback import Server, Vendor
from tests.services import HOST, free_port, redis_server
from tests.support import NO_RETRY, NO_WAIT, Held, reply

redis = pytest.importorskip("redis")
pytestmark = pytest.mark.integration

DURABLE = "--appendonly", "yes", "--appendfsync", "always"
TEN = {"count_tokens": lambda messages, tools: 10}


@pytest.fixture(scope="module")
def server():
    with redis_server() as service:
        yield service


@pytest.fixture
def url(server):
    return server.url


@pytest.fixture
def raw(url):
    with redis.Redis.from_url(url, decode_responses=True) as client:
        yield client


@pytest.fixture
def name():
    return uuid.uuid4().hex


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_queue, "MAX_WAIT_SECONDS", 0.2)
    monkeypatch.setattr(_connection, "TIMEOUT_SECONDS", 0.5)


@pytest.fixture
def set_clock(raw, monkeypatch):
    """Redis's clock cannot be set, so have the scripts read a key in its place."""
    load = _connection.load_script

    @functools.cache
    def load_with_clock(script):
        text = load(script)[0].replace("redis.call('TIME')", "{redis.call('GET', 'clock'), 0}")
        return text, raw.script_load(text)

    monkeypatch.setattr(_connection, "load_script", load_with_clock)
    return lambda when: raw.set("clock", int(datetime.fromisoformat(when + "Z").timestamp()))


@pytest.fixture
def warned(caplog, monkeypatch):
    """Gives the library's warnings that hold some text."""
    monkeypatch.setattr(_connection, "_warned_servers", set())  # A port may be used again.
    return lambda text: [
        message
        for logger, level, message in caplog.record_tuples
        if (logger, level) == ("executionkit", logging.WARNING) and text in message
    ]


def evicting(policy, maxmemory="100mb"):
    return "--maxmemory", maxmemory, "--maxmemory-policy", policy


def elsewhere(url, number=1):
    """The same server under another URL, which is served as another process would be."""
    return f"{url}?client_name=process{number}"


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.005)


async def begin(provider, budget, prompt="q", max_tokens=40):
    """Start a call, and return once it is in flight or waiting for the budget."""
    events, sent = [], len(provider.sent)
    options = {"max_tokens": max_tokens, "retry": NO_RETRY, "trace": events.append}
    task = asyncio.create_task(ek.complete(provider, prompt, max_cost=budget, **options))
    await until(
        lambda: (
            task.done() or len(provider.sent) > sent or any(e.kind == "budget_wait" for e in events)
        )
    )
    return task


async def end(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


class Wire(Server):
    """A connection to Redis that can be cut, or made to lose or hold up what passes."""

    def __init__(self, port):
        super().__init__(None)
        self.port, self.is_cut, self.loses_reply_to = port, False, None
        self.held, self.holds, self.dropped = [], None, 0

    async def __aenter__(self):
        await super().__aenter__()
        self.url = self.url.replace("http", "redis").removesuffix("/v1")
        return self

    async def _serve(self, reader, writer):
        self._open[asyncio.current_task()] = writer
        back, forth = await asyncio.open_connection(HOST, self.port)
        try:
            while data := await reader.read(1 << 20):
                if self.holds and self.holds in data:
                    self.held.append(data)
                elif self.is_cut:
                    self.dropped += 1
                else:
                    forth.write(data)
                    answer = await self._answer(back)
                    if self.loses_reply_to and self.loses_reply_to in data:
                        self.loses_reply_to = None
                        return
                    writer.write(answer)
        except (ConnectionError, asyncio.CancelledError):
            pass
        finally:
            writer.close()
            forth.close()
            del self._open[asyncio.current_task()]

    async def _answer(self, back):
        answer = await back.read(1 << 20)
        with contextlib.suppress(TimeoutError):  # There may be more, to commands sent together.
            answer += await asyncio.wait_for(back.read(1 << 20), 0.01)
        return answer


# Budgets


async def test_spend_is_shared_and_any_process_can_read_it(url, name):
    cap = Budget(usd=1, llm_calls=3)
    provider = MockProvider([reply()], price=ek.Price(3, 15))
    here, there = RedisBudget(url, name, cap), RedisBudget(elsewhere(url), name, cap)
    costs = [(await ek.complete(provider, "q", max_cost=each)).cost for each in (here, there, here)]
    await there.read_usage()
    assert await here.read_usage() == sum(costs, TokenUsage())
    assert await there.read_remaining() == Budget(usd=Decimal("0.999685"), llm_calls=0)
    assert ek.Kit(provider, max_cost=there).remaining.llm_calls == 0
    with pytest.raises(BudgetExhaustedError, match=f'"{name}" has used 3 of 3 calls') as caught:
        await ek.complete(provider, "q", max_cost=there)
    assert (provider.call_count, caught.value.metadata["budget"]) == (3, name)


async def test_it_nests_with_local_budgets_and_counts_once_when_given_twice(url, name):
    team, user = (RedisBudget(url, name + n, Budget(llm_calls=int(n))) for n in "21")
    provider = MockProvider([reply()])
    with ek.scope(Budget(llm_calls=5)) as local, ek.scope(team), ek.scope(user):
        await ek.complete(provider, "q", max_cost=pickle.loads(pickle.dumps(team)))
        with pytest.raises(BudgetExhaustedError):
            await ek.complete(provider, "q")
    assert await team.read_usage() == await user.read_usage() == local.usage == TokenUsage(10, 5, 1)
    assert await team.read_reserved() == local.reserved == TokenUsage()
    assert len({team, pickle.loads(pickle.dumps(team)), user}) == 2


async def test_two_different_budgets_of_one_name_are_refused_before_a_call(url, name):
    provider = MockProvider()
    daily, monthly = (RedisBudget(url, name, Budget(), period=each) for each in ("day", "month"))
    with ek.scope(daily), pytest.raises(ValueError, match="different names"):
        await ek.complete(provider, "q", max_cost=monthly)
    assert not provider.calls


async def test_max_tokens_is_clamped_by_settled_spend_and_never_by_leases(url, name):
    budget, provider = RedisBudget(url, name, Budget(total_tokens=100)), Held(**TEN)
    first, second = await begin(provider, budget), await begin(provider, budget, max_tokens=500)
    assert provider.sent == [("q", 40)]
    await provider.release()
    await until(lambda: len(provider.sent) == 2)
    assert provider.sent[1] == ("q", 75)
    await provider.release(reply(output_tokens=75, finish_reason="length"))
    await first
    with pytest.raises(BudgetExhaustedError, match="room for only 75"):
        await second


async def test_a_large_waiter_is_not_starved_by_small_calls_of_another_process(url, name):
    here, there = (RedisBudget(u, name, Budget(total_tokens=1000)) for u in (url, elsewhere(url)))
    provider = Held(**TEN)
    tasks = [await begin(provider, here, "first", 490), await begin(provider, there, "large", 900)]
    tasks += [await begin(provider, here, f"small{n}", 190) for n in range(2)]
    assert provider.prompts == ["first"]
    for sent in 2, 4:
        await provider.release()
        await until(lambda sent=sent: len(provider.sent) == sent)
    assert provider.prompts == ["first", "large", "small0", "small1"]
    await end(*tasks)


async def test_a_thousand_waiters_cost_redis_as_much_as_one(url, name, raw, monkeypatch):
    monkeypatch.setattr(_queue, "FIRST_POLL", 3600)  # So only new waiters could cause a request.
    monkeypatch.setattr(_queue, "LAST_POLL", 3600)
    budget, provider = RedisBudget(url, name, Budget(total_tokens=60)), Held(**TEN)
    tasks, events = [await begin(provider, budget) for _ in range(2)], []
    call = lambda: ek.complete(provider, "q", max_cost=budget, trace=events.append)  # noqa: E731
    before = raw.info("commandstats")["cmdstat_evalsha"]["calls"]
    tasks += [asyncio.create_task(call()) for _ in range(1000)]
    await until(lambda: sum(each.kind == "budget_wait" for each in events) == 1000)
    assert raw.info("commandstats")["cmdstat_evalsha"]["calls"] == before
    await end(*reversed(tasks))
    usage = await budget.read_usage()
    assert (usage.llm_calls, len(provider.sent)) == (1, 1)
    assert await budget.read_reserved() == TokenUsage()


async def test_a_waiter_does_not_hold_a_turn_at_the_provider(url, name):
    provider = Held(rate_limit=RateLimit(max_concurrency=2), **TEN)
    full = RedisBudget(url, name, Budget(total_tokens=60))
    tasks = [await begin(provider, budget, str(n)) for n, budget in enumerate((full, full, None))]
    assert provider.prompts == ["0", "2"]
    await end(*tasks)


@pytest.mark.parametrize("team_is", ["local", "a", "z"])
async def test_a_tenant_s_waiting_calls_hold_none_of_the_team_s_budget(url, name, team_is):
    ceiling, provider = Budget(output_tokens=100), Held(**TEN)
    team = ceiling if team_is == "local" else RedisBudget(url, team_is + name, ceiling)
    ada, bob = (RedisBudget(url, f"m{name}{n}", Budget(output_tokens=60)) for n in range(2))
    with ek.scope(team) as inside:
        tasks = [await begin(provider, ada, f"ada {number}") for number in range(4)]
        tasks.append(await begin(provider, bob, "bob"))
    await until(lambda: len(provider.sent) == 2)
    assert provider.prompts == ["ada 0", "bob"]
    # This is all that the team would be charged if the process were killed now.
    held = inside.reserved if team_is == "local" else await team.read_reserved()
    assert held == inside.reserved == LAPSED + LAPSED
    await provider.release(index=1)
    for sent in range(2, 6):
        await until(lambda sent=sent: len(provider.sent) == sent)
        await provider.release()
    await asyncio.gather(*tasks)
    assert provider.prompts[2:] == ["ada 1", "ada 2", "ada 3"]


async def test_a_call_that_waits_for_a_shared_rate_limit_holds_no_budget(url, name):
    limit = RedisRateLimit(url, name, RateLimit(tokens_per_minute=60))
    budget, provider = RedisBudget(url, name, Budget()), Held(rate_limit=limit, **TEN)
    first = await begin(provider, budget)
    with ek.scope(budget) as inside:
        second = asyncio.create_task(ek.complete(provider, "q", max_tokens=40))
    await until(lambda: inside.reserved.llm_calls)
    await until(lambda: not inside.reserved.llm_calls)
    assert await budget.read_reserved() == LAPSED
    await provider.release(reply(input_tokens=1, output_tokens=1))
    await until(lambda: len(provider.sent) == 2)
    await provider.release()
    assert (await first).cost + (await second).cost == await budget.read_usage()


async def test_a_call_cancelled_at_any_moment_leaves_no_lease_and_counts_only_if_sent(url, name):
    budget, provider = RedisBudget(url, name, Budget(llm_calls=1000)), Held()
    for steps in range(60):
        task = asyncio.create_task(ek.complete(provider, "q", max_cost=budget))
        for _ in range(steps * 3):
            await asyncio.sleep(0)
        await end(task)
    assert (await budget.read_usage()).llm_calls == len(provider.sent) < 60
    assert await budget.read_reserved() == TokenUsage()


class Nesting:
    """A provider that makes a call of its own, once `callers` are inside it."""

    count_tokens = staticmethod(TEN["count_tokens"])

    def __init__(self, callers=1):
        self.inner, self.together = MockProvider([reply()]), asyncio.Barrier(callers)
        self.inner.count_tokens = self.count_tokens

    async def complete(self, messages, **options):
        await self.together.wait()
        await ek.complete(self.inner, "inner", max_tokens=40)
        return reply()


async def test_a_call_that_could_only_wait_on_its_own_caller_raises(url, name):
    tight, ample = (RedisBudget(url, name + n, Budget(total_tokens=int(n))) for n in ("60", "100"))
    with pytest.raises(BudgetExhaustedError, match="cannot end before this one does"):
        await ek.complete(Nesting(), "q", max_cost=tight, max_tokens=40)
    assert (await ek.complete(Nesting(), "q", max_cost=ample, max_tokens=40)).cost.llm_calls == 2


async def test_nested_calls_of_two_processes_do_not_wait_on_each_other(url, name):
    provider, cap = Nesting(2), Budget(total_tokens=120)
    budgets = [RedisBudget(each, name, cap) for each in (url, elsewhere(url))]
    calls = [ek.complete(provider, "q", max_cost=each, max_tokens=40) for each in budgets]
    endings = await asyncio.gather(*calls, return_exceptions=True)
    assert any("cannot end before" in str(each) for each in endings)


async def test_a_nested_call_does_not_wait_on_a_call_that_waits_in_redis_on_its_caller(url, name):
    budget, outer = RedisBudget(url, name, Budget(total_tokens=90)), Nesting(2)
    with ek.scope(Budget(total_tokens=100)):
        first = asyncio.create_task(ek.complete(outer, "q", max_cost=budget, max_tokens=40))
        await until(lambda: outer.together.n_waiting)
        second = await begin(Held(**TEN), budget)
    await outer.together.wait()
    with pytest.raises(BudgetExhaustedError, match="cannot end before this one does"):
        await asyncio.wait_for(first, 5)
    await end(second)


async def test_a_sync_call_does_not_wait_on_the_loop_that_it_has_stopped(url, name):
    budget, provider = RedisBudget(url, name, Budget(total_tokens=60)), Held(**TEN)
    task = await begin(provider, budget)
    with pytest.raises(BudgetExhaustedError, match="cannot end before this one does"):
        ek.complete_sync(provider, "q", max_cost=budget, max_tokens=40)
    await end(task)


async def test_a_lease_is_renewed_while_its_call_runs(url, name, raw, set_clock):
    def deadline():
        key = f"executionkit:v1:budget:{{{name}}}:all:deadlines"
        return raw.zrange(key, 0, 0, withscores=True)[0][1]

    budget, provider = RedisBudget(url, name, Budget(), lease_seconds=3), Held(**TEN)
    set_clock("2100-01-01T00:00:00")
    task, first = await begin(provider, budget), deadline()
    set_clock("2100-01-01T00:00:02")
    await until(lambda: deadline() > first)
    set_clock("2100-01-01T00:00:04")
    assert await RedisBudget(elsewhere(url), name, Budget()).read_usage() == TokenUsage()
    await end(task)


async def test_a_lapsed_lease_is_unconfirmed_spend_until_it_is_settled(url, name, set_clock):
    budget, provider = RedisBudget(url, name, Budget(total_tokens=60)), Held(**TEN)
    set_clock("2100-01-01T00:00:00")
    task = await begin(provider, budget)
    set_clock("2100-01-01T00:05:00")
    assert await budget.read_usage() == TokenUsage(unconfirmed=TokenUsage(10, 40, 1))
    with pytest.raises(BudgetExhaustedError, match="50 unconfirmed"):
        await ek.complete(provider, "q", max_cost=budget)
    await provider.release()
    assert (await task).cost == await budget.read_usage() == TokenUsage(10, 5, 1)


@pytest.mark.parametrize(
    ("period", "last", "next_one"),
    [
        ("hour", "2100-01-01T10:59:59", "2100-01-01T11:00:00"),
        ("day", "2100-01-01T23:59:59", "2100-01-02T00:00:00"),
        ("month", "2100-02-28T23:59:59", "2100-03-01T00:00:00"),
        ("month", "2104-02-29T23:59:59", "2104-03-01T00:00:00"),
        ("month", "2104-12-31T23:59:59", "2105-01-01T00:00:00"),
    ],
)
async def test_a_period_starts_afresh_and_keeps_its_own_leases(
    url, name, set_clock, period, last, next_one
):
    budget, provider = RedisBudget(url, name, Budget(llm_calls=2), period=period), Held()
    set_clock(last)
    await ek.complete(MockProvider(), "q", max_cost=budget)
    late = await begin(provider, budget)
    with pytest.raises(BudgetExhaustedError, match="starts afresh") as caught:
        await ek.complete(
            provider, "q", max_cost=RedisBudget(url, name, Budget(llm_calls=1), period=period)
        )
    assert caught.value.metadata["resets_at"] == datetime.fromisoformat(next_one).replace(
        tzinfo=UTC
    )
    set_clock(next_one)
    fresh = await ek.complete(MockProvider(), "q", max_cost=budget)
    await provider.release()
    await late
    assert await budget.read_usage() == fresh.cost
    assert await budget.read_reserved() == TokenUsage()


async def test_money_is_exact_at_the_limit_and_rounds_against_the_spender(url, name):
    budget = RedisBudget(url, name, Budget(usd=1_000_000))
    dear = MockProvider([reply("", 999_999, 0)], price=ek.Price(1_000_000, 0))
    cheap = MockProvider([reply("", 1, 0)], price=ek.Price(0.0375, 0))
    for provider in dear, cheap:
        await ek.complete(provider, "q", max_cost=budget, max_tokens=10**30)
    assert (await budget.read_usage()).usd == Decimal("999999.000000038")


async def test_names_stay_text(url):
    names = ["a", "a}:all", "{a}", "a%7D", "é\n'\"]] --", "\ud800"]
    budgets = [RedisBudget(url, each, Budget(llm_calls=1)) for each in names]
    for budget in budgets:
        await ek.complete(MockProvider(), "q", max_cost=budget)
    assert [(await each.read_usage()).llm_calls for each in budgets] == [1] * len(names)


@pytest.mark.timeout(300)
def test_the_simulation_holds_on_redis_and_redis_agrees_with_the_bill(url):
    checked = 0
    for seed in range(60):
        shared = []

        def share(budget, shared=shared):
            shared.append(RedisBudget(url, uuid.uuid4().hex, budget))
            return shared[-1]

        world = run_on_threads(draw_plan(random.Random(seed)), share, tick=0.001)
        bills = [b for b in world.bills if b.budget and b.name in ("root", "scope", "kit")]
        assert len(bills) == len(shared)
        for budget in shared:
            usage = ek.run_sync(budget.read_usage())
            most = usage + (usage.unconfirmed or TokenUsage())
            assert ek.run_sync(budget.read_reserved()) == TokenUsage()
            # A node that is run twice has two bills, and a budget for each.
            assert any(
                bill.usage() == usage
                and all(getattr(usage, m) <= bill.billed[m] <= getattr(most, m) for m in MEASURES)
                for bill in bills
                if bill.budget is budget.budget
            )
            checked += bool(usage.llm_calls)
    assert checked > 30


# Writing off

LOST_REPLY = TokenUsage(10, 40, 0)  # A cancelled call is confirmed, but its tokens are not.
LAPSED = TokenUsage(10, 40, 1)


async def lose_a_reply(budget):
    await end(await begin(Held(**TEN), budget))
    await budget.read_usage()


async def deliver(server, request):
    """Give Redis a request that a `Wire` held up."""
    back, forth = await asyncio.open_connection(HOST, server.port)
    forth.write(request)
    assert (await back.read(1)) == b"*"
    forth.close()


async def test_a_write_off_forgives_only_unconfirmed_spend(url, name):
    budget, price = RedisBudget(url, name, Budget(usd=1)), ek.Price(1, 2)
    paid = await ek.complete(MockProvider([reply()], price=price), "q", max_cost=budget)
    provider = Held(price=price, **TEN)
    await end(await begin(provider, budget))
    live = await begin(provider, budget)
    assert await budget.write_off() == TokenUsage(10, 40, 0, usd=90e-6)
    assert budget.remaining == Budget(usd=Decimal("0.99998"))
    assert await budget.write_off() == TokenUsage()
    assert await budget.read_reserved() == TokenUsage(10, 40, 1, usd=90e-6)
    await provider.release()
    cost = paid.cost + TokenUsage(llm_calls=1) + (await live).cost
    assert await budget.read_usage() == cost
    assert await budget.read_reserved() == TokenUsage()


@pytest.mark.parametrize("process", [1, 2], ids=["same process", "another process"])
async def test_a_waiter_goes_on_after_a_write_off(url, name, process):
    cap, provider = Budget(total_tokens=120), Held(**TEN)
    budget = RedisBudget(elsewhere(url, 1), name, cap)
    await lose_a_reply(budget)
    tasks = [await begin(provider, budget, prompt) for prompt in ("first", "waiter")]
    assert provider.prompts == ["first"]
    assert await RedisBudget(elsewhere(url, process), name, cap).write_off() == LOST_REPLY
    await until(lambda: provider.prompts == ["first", "waiter"])
    await end(*tasks)


@pytest.mark.parametrize("late", ["00:05:00", "05:00:00"])
async def test_a_lease_that_was_written_off_counts_its_true_cost_when_it_is_settled(
    url, name, set_clock, late
):
    budget, provider = RedisBudget(url, name, Budget()), Held(**TEN)
    set_clock("2100-01-01T00:00:00")
    task = await begin(provider, budget)
    set_clock("2100-01-01T00:05:00")
    assert await RedisBudget(elsewhere(url), name, Budget()).write_off() == LAPSED
    assert await budget.read_usage() == await budget.read_reserved() == TokenUsage()
    await lose_a_reply(budget)
    set_clock(f"2100-01-01T{late}")
    await provider.release()
    await task
    assert await budget.read_usage() == TokenUsage(10, 5, 2, unconfirmed=LOST_REPLY)


@pytest.mark.parametrize("later", ["10:59:59", "11:00:00"], ids=["same period", "next period"])
@pytest.mark.parametrize("owed", [LOST_REPLY, TokenUsage()], ids=["some", "none"])
async def test_a_write_off_that_is_sent_again_leaves_later_spend(
    server, name, set_clock, owed, later
):
    set_clock("2100-01-01T10:59:59")
    async with Wire(server.port) as wire:
        here, there = (
            RedisBudget(each, name, Budget(), period="hour") for each in (wire.url, server.url)
        )
        if owed.total_tokens:
            await lose_a_reply(there)
        wire.holds = b'"write_off"'
        task = asyncio.create_task(here.write_off())
        await until(lambda: wire.held)
        await deliver(server, wire.held[0])  # The reply to this copy never reaches its caller.
        assert await there.write_off() == TokenUsage()
        set_clock(f"2100-01-01T{later}")
        await end(await begin(Held(**TEN), there, max_tokens=7))
        await there.read_usage()
        wire.holds = None
        assert await task == owed
        assert (await here.read_usage()).unconfirmed == TokenUsage(10, 7, 0)


async def test_a_write_off_that_arrives_after_it_was_given_up_forgives_nothing(
    server, name, impatient
):
    async with Wire(server.port) as wire:
        budget = RedisBudget(wire.url, name, Budget())
        await budget.read_usage()
        wire.holds = b'"write_off"'
        with pytest.raises(RedisUnavailableError):
            await budget.write_off()
        _queue.MAX_WAIT_SECONDS = 30
        await lose_a_reply(budget)
        await deliver(server, wire.held[0])
        assert (await budget.read_usage()).unconfirmed == LOST_REPLY


async def test_a_reservation_that_was_written_off_before_its_reply_came_is_held_again(
    server, name, set_clock
):
    set_clock("2100-01-01T00:00:00")
    async with Wire(server.port) as wire:
        here, there = (RedisBudget(each, name, Budget()) for each in (wire.url, server.url))
        wire.holds = b'"fixed"'
        starting = asyncio.create_task(begin(Held(**TEN), here))
        await until(lambda: wire.held)
        await deliver(server, wire.held[0])
        set_clock("2100-01-01T00:05:00")
        assert await there.write_off() == LAPSED
        wire.holds = None
        task = await starting
        assert await there.read_reserved() == LAPSED
        await end(task)
        await here.read_usage()


# Warnings


async def spend(budget, calls=1):
    for _ in range(calls):
        await ek.complete(MockProvider([reply()]), "q", max_cost=budget)
    await budget.read_usage()


@pytest.mark.parametrize("period", [None, "month"])
async def test_each_loss_of_a_budget_is_written_back_and_logged_once(name, warned, period):
    with redis_server("--requirepass", "hunter2") as server:
        url = server.url.replace("//", "//:hunter2@")
        budget = RedisBudget(url, name, Budget(), period=period)
        await spend(budget, 2)
        assert not warned("forgotten")
        with redis.Redis.from_url(url) as client:
            client.flushall()
        await spend(budget, 3)
        [message] = warned("forgotten")
        server.kill()
        server.start()
        await spend(budget, 3)
        assert (await RedisBudget(elsewhere(url), name, Budget(), period=period).read_usage()) == (
            TokenUsage(80, 40, 8)
        )
    assert len(warned("forgotten")) == 2
    assert all(each in message for each in (f'budget "{name}"', "flush", "appendonly yes"))
    assert not warned("hunter2")


async def test_totals_that_went_back_are_restored_though_a_settlement_makes_up_the_gap(
    url, name, raw, warned
):
    budget, provider = RedisBudget(url, name, Budget()), Held()
    key = f"executionkit:v1:budget:{{{name}}}:all:totals"
    await spend(budget)
    task, on_replica = await begin(provider, budget), raw.hgetall(key)
    await spend(budget)
    raw.hset(key, mapping=on_replica)
    await provider.release()
    await task
    assert (await budget.read_usage()).llm_calls == 3
    await spend(budget)
    assert len(warned("forgotten")) == 1


async def test_a_loss_of_only_unconfirmed_spend_is_written_back(url, name, raw, set_clock, warned):
    budget = RedisBudget(url, name, Budget())
    set_clock("2100-01-01T00:00:00")
    task = await begin(Held(**TEN), budget)
    set_clock("2100-01-01T00:05:00")
    assert await budget.read_usage() == TokenUsage(unconfirmed=LAPSED)
    raw.delete(*raw.keys(f"*{name}*"))
    assert await budget.read_usage() == await budget.read_usage() == TokenUsage(unconfirmed=LAPSED)
    assert len(warned("forgotten")) == 1
    await end(task)


async def test_what_several_processes_write_back_counts_once_and_later_spend_is_added(
    url, name, raw
):
    early, late, new = (RedisBudget(elsewhere(url, n), name, Budget()) for n in range(3))
    await spend(early, 2)
    await spend(late, 3)
    for expected in 6, 7:
        raw.delete(*raw.keys(f"*{name}*"))
        await spend(new)
        await early.read_usage()
        assert (await late.read_usage()).llm_calls == expected
        assert await early.read_usage() == await new.read_usage() == await late.read_usage()


async def test_a_write_off_after_a_loss_is_not_undone_by_a_process_that_saw_the_spend(
    url, name, raw
):
    here, there = (RedisBudget(elsewhere(url, n), name, Budget()) for n in range(2))
    await end(await begin(Held(**TEN), here))
    assert await here.read_usage() == await there.read_usage() != TokenUsage(0, 0, 1)
    raw.delete(*raw.keys(f"*{name}*"))
    assert (await here.write_off()).total_tokens == 50
    assert await there.read_usage() == TokenUsage(0, 0, 1)


@pytest.mark.parametrize("lost", ["*", "totals", "leases", "deadlines"])
async def test_a_call_in_flight_is_held_again_whichever_key_is_lost(url, name, raw, lost):
    budget, provider = RedisBudget(url, name, Budget(output_tokens=60)), Held(**TEN)
    first = await begin(provider, budget)
    raw.delete(*raw.keys(f"*{name}*:{lost}"))
    second = await begin(provider, budget)
    assert (len(provider.sent), await budget.read_reserved()) == (1, LAPSED)
    await provider.release()
    await until(lambda: len(provider.sent) == 2)
    await provider.release()
    assert (await first).cost + (await second).cost == await budget.read_usage()
    assert await budget.read_reserved() == TokenUsage()


async def test_a_vendor_batch_s_lease_is_held_again_after_a_loss(url, name, raw, set_clock):
    budget = RedisBudget(url, name, Budget())
    set_clock("2100-01-01T00:00:00")
    lease = await budget.reserve(TokenUsage(10, 0, 1), TokenUsage(0, 1), 40, None)
    budget._keep(lease.receipt)
    await budget.read_usage()
    raw.delete(*raw.keys(f"*{name}*"))
    set_clock("2100-01-01T05:00:00")
    lease.settle(TokenUsage(10, 5, 1))
    assert await budget.read_usage() == TokenUsage(10, 5, 1)


async def test_spend_of_an_earlier_period_is_not_written_back(url, name, raw, set_clock):
    budget = RedisBudget(url, name, Budget(), period="hour")
    set_clock("2100-01-01T00:00:00")
    await spend(budget)
    raw.delete(*raw.keys(f"*{name}*"))
    set_clock("2100-01-01T01:00:00")
    assert await budget.read_usage() == TokenUsage()


async def test_reasoning_tokens_are_kept_and_written_back(url, name, raw):
    usage = {"input_tokens": 10, "output_tokens": 5, "reasoning_tokens": 3}
    budget = RedisBudget(url, name, Budget())
    await ek.consensus(MockProvider([ek.LLMResponse("a", usage=usage)]), "q", max_cost=budget)
    assert (await budget.read_usage()).reasoning_tokens == 15
    raw.delete(*raw.keys(f"*{name}*"))
    await budget.read_usage()
    assert (await RedisBudget(elsewhere(url), name, Budget()).read_usage()).reasoning_tokens == 15


async def test_calls_go_on_when_the_address_leads_to_a_new_primary(name):
    with redis_server() as old, redis_server() as new:
        async with Wire(old.port) as wire:
            await spend(budget := RedisBudget(wire.url, name, Budget()))
            with redis.Redis.from_url(old.url) as client:
                client.replicaof(HOST, new.port)
            wire.port = new.port
            await spend(budget)
        assert (await RedisBudget(new.url, name, Budget()).read_usage()).llm_calls == 2


async def test_a_loss_is_logged_for_the_latest_budgets_though_their_objects_are_gone(
    url, name, raw, warned, monkeypatch
):
    monkeypatch.setattr(_budget, "MAX_WATCHED", 2)
    _background.REDIS_THREAD.last_seen.clear()
    for user in "abac":
        await spend(RedisBudget(url, name + user, Budget()))
    raw.delete(*raw.keys(f"*{name}*"))
    gc.collect()
    for user in "acb":
        await RedisBudget(url, name + user, Budget()).read_usage()
    assert [len(warned(name + user)) for user in "abc"] == [1, 0, 1]


async def test_totals_that_fall_for_a_good_reason_are_not_logged(url, name, set_clock, warned):
    here, there, watcher = (
        RedisBudget(elsewhere(url, n), name, Budget(), period="hour") for n in range(3)
    )
    provider, totals = Held(**TEN), []

    async def look():
        await here.read_usage()
        usage = await watcher.read_usage()
        totals.append((usage + (usage.unconfirmed or TokenUsage())).total_tokens)

    set_clock("2100-01-01T00:00:00")
    first = await begin(provider, here)
    set_clock("2100-01-01T00:05:00")
    await look()
    await there.write_off()
    await look()
    second = await begin(provider, here)
    set_clock("2100-01-01T00:10:00")
    await look()
    for task in first, second:
        await provider.release()
        await task
        await look()
    set_clock("2100-01-01T01:00:00")
    await look()
    assert totals == [50, 0, 50, 65, 30, 0]
    assert not warned("forgotten")


@pytest.mark.parametrize(
    ("options", "period", "count"),
    [
        (evicting("allkeys-lru"), None, 1),
        (evicting("volatile-lru"), "day", 1),
        (evicting("volatile-lru"), None, 0),
        (evicting("noeviction"), "day", 0),
        (evicting("allkeys-lru", maxmemory=0), "day", 0),
    ],
)
async def test_a_server_that_may_evict_a_budget_is_logged_once(
    name, warned, options, period, count
):
    guarded = "--requirepass", "hunter2", "--rename-command", "CONFIG", ""
    with redis_server(*options, *guarded) as server:
        for database in 0, 1:
            url = elsewhere(f"redis://:hunter2@{HOST}:{server.port}/{database}", name)
            await spend(RedisBudget(url, name, Budget(), period=period), 2)
    assert len(warned("Set maxmemory-policy to noeviction")) == count
    assert not warned("hunter2")


async def test_a_volatile_policy_is_logged_once_a_key_that_expires_is_used(name, warned):
    with redis_server(*evicting("volatile-ttl")) as server:
        url, provider = elsewhere(server.url, name), MockProvider()
        await spend(RedisBudget(url, name, Budget()))
        assert not warned("maxmemory")
        provider.rate_limit = RedisRateLimit(url, name, RateLimit())
        await ek.complete(provider, "q")
    assert len(warned(f"{server.port} has a maxmemory and maxmemory-policy volatile-ttl")) == 1


async def test_calls_go_on_if_the_eviction_check_is_refused(name, caplog):
    caplog.set_level(logging.INFO, "executionkit")
    with redis_server("--user", "app", "on", ">hunter2", "~*", "+@all", "-info") as server:
        budget = RedisBudget(server.url.replace("//", "//app:hunter2@"), name, Budget())
        await spend(budget, 2)
        assert (await budget.read_usage()).llm_calls == 2
    assert caplog.text.count("Could not read the eviction policy") == 1
    assert "hunter2" not in caplog.text


async def test_calls_go_on_if_the_eviction_check_gets_no_answer(server, name, impatient):
    async with Wire(server.port) as wire:
        wire.holds = b"memory"
        budget = RedisBudget(elsewhere(wire.url, name), name, Budget())
        await spend(budget, 2)
        assert ((await budget.read_usage()).llm_calls, len(wire.held)) == (2, 1)


# What is stored


async def test_records_of_write_offs_do_not_pile_up(url, name, raw, set_clock):
    budget = RedisBudget(url, name, Budget(), period="day")
    for time in "00:00:00", "00:06:00", "00:12:00":
        set_clock(f"2100-01-01T{time}")
        await budget.write_off()
    [key] = raw.keys(f"*{name}*")
    assert (key.endswith(":day:write_offs"), raw.hlen(key)) == (True, 2)
    assert raw.expiretime(key) == datetime(2100, 1, 3, tzinfo=UTC).timestamp()


async def test_the_first_stored_format_is_read_and_written_as_documented(url, raw):
    key = "executionkit:v1:budget:{team%2Fa}:all:"
    spend = {"confirmed": "2 30 10 4 1500 0", "unconfirmed": "0 0 0 0 0 0", "held": "1 5 7 0 9 0"}
    raw.hset(key + "totals", mapping={"begins": 0, "ends": 0, **spend})
    raw.hset(key + "leases", "dead", "1 5 7 0 9 0 7")
    raw.zadd(key + "deadlines", {"dead": 1})
    budget = RedisBudget(url, "team/a", Budget())
    lost = TokenUsage(5, 7, 1, usd=9e-9)
    assert await budget.read_usage() == TokenUsage(
        30, 10, 2, cached_tokens=4, usd=1.5e-6, unconfirmed=lost
    )
    limit = RedisRateLimit(url, "team/a", RateLimit(tokens_per_minute=100))
    task = await begin(Held(price=ek.Price(1, 2), rate_limit=limit, **TEN), budget)
    assert sorted(raw.hvals(key + "leases")) == ["1 10 40 0 90000 0 40", "1 5 7 0 9 0 7"]
    rate = "executionkit:v1:rate:{team%2Fa}:"
    assert (raw.hvals(rate + "tokens"), raw.zcard(rate + "times")) == (["50"], 1)
    assert raw.hmget(rate + "state", "paused", "tokens") == ["0", "50"]
    await end(task)
    await budget.read_usage()
    spend = {"confirmed": "3 30 10 4 1500 0", "unconfirmed": "1 15 47 0 90009 0"}
    assert raw.hgetall(key + "totals") == {
        "begins": "0",
        "ends": "0",
        "held": "0 " * 5 + "0",
        **spend,
    }
    assert (raw.zcard(key + "settled"), raw.ttl(key + "totals")) == (1, -1)


async def test_the_fields_added_to_the_first_format_are_read_and_written_as_documented(url, raw):
    key, none = "executionkit:v1:budget:{added}:all:totals", "0 0 0 0 0 0"
    spend = {"confirmed": "3 30 15 0 0 0", "unconfirmed": none, "held": none, "reasoning": "4"}
    earlier = {"first": ["2 20 10 0 0 0 3", none]}
    history = {"epoch": "second", "earlier": json.dumps(earlier)}
    raw.hset(key, mapping={"begins": 0, "ends": 0, **spend, **history})
    budget = RedisBudget(url, "added", Budget())
    assert (await budget.read_usage()).reasoning_tokens == 4
    raw.delete(key)
    await budget.read_usage()
    assert spend.items() <= raw.hgetall(key).items()
    assert json.loads(raw.hget(key, "earlier")) == {**earlier, "second": ["1 10 5 0 0 0 1", none]}


async def test_reading_stores_nothing_and_an_allowance_expires(url, name, raw):
    budget = RedisBudget(url, name, Budget(llm_calls=5), period="hour")
    assert budget.remaining == await budget.read_remaining() == Budget(llm_calls=5)
    assert not raw.keys(f"*{name}*")
    task = await begin(Held(), budget)
    assert [0 < raw.ttl(key) <= 25 * 3600 for key in raw.keys(f"*{name}*")] == [True] * 3
    await end(task)


@pytest.mark.parametrize("nodes", [1, 2])
async def test_it_works_on_a_cluster_and_warns_of_each_node_that_may_evict(nodes, warned):
    with contextlib.ExitStack() as stack:
        servers, clients, buses = [], [], [free_port() for _ in range(nodes)]
        for number, bus in enumerate(buses):
            options = "--cluster-enabled", "yes", "--cluster-port", bus, *evicting("allkeys-lru")
            servers.append(stack.enter_context(redis_server(*options)))
            clients.append(client := stack.enter_context(redis.Redis(HOST, servers[-1].port)))
            slots = 16384 // nodes * number, 16384 // nodes * (number + 1) - 1
            client.execute_command("CLUSTER", "ADDSLOTSRANGE", *slots)
            client.execute_command("CLUSTER", "MEET", HOST, servers[0].port, buses[0])
        await until(
            lambda: all("state:ok" in str(c.execute_command("CLUSTER", "INFO")) for c in clients)
        )
        for name in ("a", "b", "c", "}{"):
            budget = RedisBudget(servers[0].url, name, Budget(llm_calls=1), period="day")
            provider = MockProvider()
            provider.rate_limit = RedisRateLimit(servers[0].url, name, RateLimit())
            await ek.complete(provider, "q", max_cost=budget)
            assert await budget.read_remaining() == Budget(llm_calls=0)
            assert await budget.write_off() == TokenUsage()
        assert all(client.dbsize() for client in clients)
        assert [len(warned(f":{each.port} has a maxmemory")) for each in servers] == [1] * nodes


# Faults


async def test_with_no_redis_no_call_is_sent_or_retried_and_the_error_says_so(name, impatient):
    with redis_server() as gone:
        pass
    provider, events = MockProvider(), []
    budget = RedisBudget(gone.url, name, Budget())
    with pytest.raises(RedisUnavailableError, match=f"{gone.port} could not be reached") as caught:
        await ek.consensus(provider, "q", max_cost=budget, retry=NO_WAIT, trace=events.append)
    assert caught.value.cost == TokenUsage()
    assert not any(each.kind == "retry" for each in events)
    provider.rate_limit = RedisRateLimit(gone.url, name, RateLimit())
    with pytest.raises(RedisUnavailableError, match="rate limit"):
        await ek.complete(provider, "q")
    assert not provider.calls


async def test_an_unreachable_redis_stops_a_batch(name, impatient):
    with redis_server() as gone:
        budget = RedisBudget(gone.url, name, Budget())
    with pytest.raises(RedisUnavailableError) as caught:
        await ek.batch(MockProvider(), ["q"] * 50, max_cost=budget)
    assert caught.value.partial == ()


async def test_no_password_is_in_a_repr_an_error_or_the_log(impatient, caplog):
    with redis_server("--requirepass", "right/one") as server:
        right, wrong = (server.url.replace("//", f"//:{p}@") for p in ("right%2Fone", "wrong-one"))
        assert await RedisBudget(right, "a", Budget()).read_usage() == TokenUsage()
        budget = RedisBudget(wrong, "a", Budget(), period="day")
        with pytest.raises(RedisUnavailableError, match="invalid username-password") as caught:
            await budget.read_usage()
    limit = RedisRateLimit(f"{server.url}?password=wrong-one", "a", RateLimit())
    assert "wrong-one" not in f"{budget!r} {limit!r} {caught.value!r} {caplog.text}"


async def test_a_paid_reply_is_returned_and_settled_when_redis_is_back(server, name, impatient):
    async with Wire(server.port) as wire:
        budget, provider = RedisBudget(wire.url, name, Budget(total_tokens=60)), Held(**TEN)
        paid, waiter = await begin(provider, budget), await begin(provider, budget)
        wire.is_cut = True
        await provider.release()
        assert (await paid).value == "ok"
        with pytest.raises(RedisUnavailableError, match="no answer"):
            await waiter
        wire.is_cut = False
        _queue.MAX_WAIT_SECONDS = 30
        assert await budget.read_usage() == TokenUsage(10, 5, 1)
        assert await budget.read_reserved() == TokenUsage()


@pytest.mark.parametrize("lost", [b'"fixed"', b'"confirmed"'], ids=["reserve", "settle"])
async def test_a_request_whose_reply_is_lost_counts_once(server, name, lost):
    async with Wire(server.port) as wire:
        budget = RedisBudget(wire.url, name, Budget(llm_calls=1))
        await budget.read_usage()
        wire.loses_reply_to = lost
        result = await ek.complete(MockProvider([reply()]), "q", max_cost=budget)
        assert await budget.read_usage() == result.cost
        assert await budget.read_reserved() == TokenUsage()
        assert wire.loses_reply_to is None


async def test_a_reservation_that_arrives_after_it_was_given_up_holds_nothing(server, name):
    async with Wire(server.port) as wire:
        budget = RedisBudget(wire.url, name, Budget())
        await budget.read_usage()
        wire.holds = b'"fixed"'
        task = asyncio.create_task(ek.complete(MockProvider(), "q", max_cost=budget))
        await until(lambda: wire.held)
        await end(task)
        await budget.read_usage()
        await deliver(server, wire.held[0])
        assert await budget.read_reserved() == await budget.read_usage() == TokenUsage()


async def test_a_call_still_counts_if_redis_lost_its_lease(name):
    with redis_server() as server:
        budget, provider = RedisBudget(server.url, name, Budget()), Held()
        task = await begin(provider, budget)
        server.kill()
        await provider.release()
        server.start()
        assert (await task).cost == await budget.read_usage()


def test_a_lease_whose_loop_was_closed_under_it_lapses(url, name, set_clock):
    budget, loop = RedisBudget(url, name, Budget(), lease_seconds=0.2), asyncio.new_event_loop()
    set_clock("2100-01-01T00:00:00")
    loop.run_until_complete(budget.reserve(TokenUsage(1, 0, 1), TokenUsage(0, 1), 2, None))
    loop.close()
    ek.run_sync(until(lambda: not budget._queue._leases))  # This process has stopped renewing it.
    set_clock("2100-01-01T00:00:01")
    assert ek.run_sync(budget.read_usage()).unconfirmed == TokenUsage(1, 2, 1)


ENDINGS = """
import atexit, multiprocessing, sys, warnings
import executionkit as ek
from executionkit.integrations.redis import RedisBudget

warnings.filterwarnings("ignore", "This process .* is multi-threaded")
budget = RedisBudget(*sys.argv[1:], ek.Budget())

def call():
    ek.complete_sync(ek.MockProvider(), "q", max_cost=budget)

call()
children = [multiprocessing.get_context("fork").Process(target=call) for _ in range(3)]
[child.start() for child in children]
[child.join() for child in children]
call()
# A host's name has to be looked up even while the interpreter is closing down.
budget = RedisBudget(sys.argv[1].replace("127.0.0.1", "localhost"), sys.argv[2], ek.Budget())
atexit.register(call)
"""


def test_settlements_are_delivered_before_a_process_or_its_forks_exit(url, name):
    command = [sys.executable, "-W", "error", "-c", ENDINGS, url, name]
    ran = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert (ran.returncode, ran.stderr) == (0, "")
    assert ek.run_sync(RedisBudget(url, name, Budget()).read_usage()).llm_calls == 6


async def test_exit_does_not_hang_on_a_redis_that_has_gone(name, monkeypatch, caplog):
    monkeypatch.setattr("executionkit._store_thread.EXIT_SECONDS", 0.2)
    with redis_server() as server:
        task = await begin(Held(), RedisBudget(server.url, name, Budget()))
    await end(task)
    _background.REDIS_THREAD.drain()
    assert "were not settled" in caplog.text


@contextlib.asynccontextmanager
async def spenders(redis_url, vendor, name, cap, lease_seconds):
    arguments = "-m", "tests.integrations.redis_worker", redis_url, vendor.url, name, cap
    workers = [
        await asyncio.create_subprocess_exec(
            sys.executable, *map(str, (*arguments, lease_seconds, number)), stdout=subprocess.PIPE
        )
        for number in range(4)
    ]
    try:
        yield workers
    finally:
        for worker in workers:
            if worker.returncode is None:
                worker.kill()
            await worker.communicate()


async def finish(workers):
    """Their own counts of the tokens that they spent."""
    outputs = [(await worker.communicate())[0] for worker in workers]
    assert [worker.returncode for worker in workers] == [0] * len(workers)
    return list(map(int, outputs))


def all_begun():
    """Holds the first replies until each of the four processes has asked."""
    seen, ready = set(), asyncio.Event()

    async def wait(request):
        seen.add(who := request.json["messages"][0]["content"])
        if len(seen) == 4:
            ready.set()
        await ready.wait()
        return who

    return wait


async def test_four_processes_keep_under_one_cap_though_one_is_killed(url, name):
    stranded, begun = [], all_begun()

    async def before_reply(request):
        if await begun(request) == "0" and (stranded or vendor.billed_calls > 300):
            stranded.append(request)
            await asyncio.Event().wait()

    async with (
        Vendor(output_tokens=90, before_reply=before_reply) as vendor,
        spenders(url, vendor, name, 100_000, 3) as workers,
    ):
        await until(lambda: len(stranded) == 8)
        workers[0].kill()
        assert all(await finish(workers[1:]))
    usage = await RedisBudget(url, name, Budget()).read_usage()
    bill = vendor.billed_input + vendor.billed_output
    print(f"billed {bill:,}; Redis has {usage}")
    assert usage.unconfirmed.llm_calls >= 8
    assert 99_000 < usage.total_tokens + 800 <= bill
    assert bill <= usage.total_tokens + usage.unconfirmed.total_tokens <= 100_000


@pytest.mark.parametrize("fault", ["restart", "cut"])
async def test_a_restart_or_a_cut_connection_causes_no_overspend_and_no_hang(name, fault):
    begun, faults = all_begun(), [100, 250]

    async def before_reply(request):
        await begun(request)
        if faults and vendor.billed_calls >= faults[0]:
            faults.pop(0)
            if fault == "restart":
                server.kill()
                await asyncio.to_thread(server.start)
            else:
                wire.is_cut, wire.loses_reply_to, wire.dropped = True, b'"confirmed"', 0
                await until(lambda: wire.dropped)
                wire.is_cut = False

    with redis_server(*DURABLE) as server:
        async with (
            Wire(server.port) as wire,
            Vendor(output_tokens=90, before_reply=before_reply) as vendor,
            spenders(wire.url if fault == "cut" else server.url, vendor, name, 50_000, 300) as all4,
        ):
            spent = sum(await finish(all4))
        usage = await RedisBudget(server.url, name, Budget()).read_usage()
    bill = vendor.billed_input + vendor.billed_output
    print(f"billed {bill:,}; Redis has {usage}")
    assert not faults
    assert 49_900 <= bill == spent == usage.total_tokens <= 50_000


# Rate limits


def limited(url, name, rate_limit, process):
    return Held(rate_limit=RedisRateLimit(elsewhere(url, process), name, rate_limit), **TEN)


async def queue_up(provider, raw, name, max_tokens=40):
    """Start a call, and return once it is waiting in Redis's line."""
    task = asyncio.create_task(ek.complete(provider, "q", max_tokens=max_tokens))
    await until(lambda: raw.hlen(f"executionkit:v1:rate:{{{name}}}:line"))
    return task


async def test_requests_are_spaced_over_all_processes(url, name, raw, set_clock):
    one, two = (limited(url, name, RateLimit(requests_per_minute=30), n) for n in (1, 2))
    set_clock("2100-01-01T00:00:00")
    tasks = [await begin(one, None), await queue_up(two, raw, name)]
    set_clock("2100-01-01T00:00:01")
    tasks.append(asyncio.create_task(ek.complete(one, "q")))
    await until(lambda: raw.hlen(f"executionkit:v1:rate:{{{name}}}:line") == 2)
    assert (len(one.sent), len(two.sent)) == (1, 0)
    set_clock("2100-01-01T00:00:02")
    await until(lambda: two.sent)
    assert len(one.sent) == 1
    set_clock("2100-01-01T00:00:04")
    await until(lambda: len(one.sent) == 2)
    await end(*tasks)


async def test_tokens_count_as_their_worst_case_and_then_as_used(url, name, raw, set_clock):
    one, two = (limited(url, name, RateLimit(tokens_per_minute=70), n) for n in (1, 2))
    set_clock("2100-01-01T00:00:00")
    tasks = [await begin(one, None), await queue_up(two, raw, name)]
    await one.release()
    await until(lambda: two.sent)
    tasks.append(await queue_up(one, raw, name, max_tokens=5000))
    assert len(one.sent) == 1
    set_clock("2100-01-01T00:01:00")
    await until(lambda: len(one.sent) == 2)  # Above the whole allowance, it goes alone.
    await end(*tasks)


async def test_tokens_whose_times_were_evicted_do_not_count_for_ever(url, name, raw):
    provider = limited(url, name, RateLimit(tokens_per_minute=60), 1)
    first = await begin(provider, None)
    raw.delete(f"executionkit:v1:rate:{{{name}}}:times")
    await end(first, await begin(provider, None))
    assert len(provider.sent) == 2


async def test_one_process_s_429_pauses_the_others(url, name, raw, set_clock):
    one, two = (limited(url, name, RateLimit(), n) for n in (1, 2))
    set_clock("2100-01-01T00:00:00")
    rejected = await begin(one, None)
    await one.release(ek.RateLimitError("Slow down.", retry_after=30))
    await until(lambda: raw.hget(f"executionkit:v1:rate:{{{name}}}:state", "paused") != "0")
    await end(await queue_up(two, raw, name))
    await until(lambda: not raw.hlen(f"executionkit:v1:rate:{{{name}}}:line"))
    paused = await queue_up(two, raw, name)
    assert not two.sent
    set_clock("2100-01-01T00:00:30")
    await until(lambda: two.sent)
    await end(rejected, paused)


async def test_a_call_that_a_budget_refuses_takes_nothing_from_the_rate_limit(url, name):
    provider = limited(url, name, RateLimit(requests_per_minute=0.1), 1)
    with pytest.raises(BudgetExhaustedError):
        await ek.complete(provider, "q", max_cost=RedisBudget(url, name, Budget(llm_calls=0)))
    await end(await begin(provider, None))
    assert len(provider.sent) == 1


# Arguments


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"url": "http://:hunter2@cache"}, ValueError, "url must be like"),
        ({"url": "redis://:hunter2/x@cache"}, ValueError, "percent-encoded"),
        ({"url": "redis://user:12/hunter2@cache"}, ValueError, "percent-encoded"),
        ({"url": "redis://"}, ValueError, "url must be like"),
        ({"url": None}, TypeError, "url must be a str"),
        ({"name": ""}, ValueError, "1 to 512"),
        ({"name": 7}, TypeError, "name must be a str"),
        ({"budget": 5}, TypeError, "must be a Budget"),
        ({"budget": None}, TypeError, "must be a Budget"),
        ({"budget": Budget(usd=1_000_001)}, ValueError, "exactly"),
        ({"period": "week"}, ValueError, '"month"'),
        ({"lease_seconds": 0}, ValueError, "lease_seconds"),
    ],
)
def test_a_bad_argument_is_named(url, change, error, message):
    with pytest.raises(error, match=message) as caught:
        RedisBudget(**{"url": url, "name": "a", "budget": Budget(), **change})
    assert "hunter2" not in f"{caught.value} {caught.value.__context__}"


def test_a_missing_extra_is_named(url, monkeypatch):
    monkeypatch.setitem(sys.modules, "redis", None)
    with pytest.raises(ImportError, match=r"\[redis\]"):
        RedisRateLimit(f"{url}/9", "a", RateLimit())


async def test_metered_sdk_clients_share_a_cap(url, name):
    cap = Budget(usd=0.05)
    budgets = [RedisBudget(elsewhere(url, number), name, cap) for number in range(2)]

    async def app(budget):
        async with sdk_for("chat", vendor.url, ek.scope(budget)) as sdk:
            calls = (ask(sdk, "chat", f"Question {number}", max_tokens=200) for number in range(20))
            return await asyncio.gather(*calls, return_exceptions=True)

    with OpenAIVendor(lambda body: "word " * 150, api_key=KEY) as vendor:
        first, second = await asyncio.gather(*map(app, budgets))
    assert cap.usd * Decimal("0.8") < vendor.usd <= cap.usd
    assert {each.status_code for each in first + second if not isinstance(each, str)} == {402}
