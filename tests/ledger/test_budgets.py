"""A ledger's budgets, in one process."""

import asyncio
import pickle
import random
import uuid
from datetime import datetime
from decimal import Decimal

import pytest

import executionkit as ek
from executionkit import Budget, BudgetExhaustedError, TokenUsage
from scripts.simulation.plan import draw_plan
from scripts.simulation.world import MEASURES, run_on_threads
from scripts.vendors import OpenAIVendor
from tests.ledger.conftest import TEN, begin, call, cents, end, model, until
from tests.support import Held, reply

TWO_CALLS = Budget(usd=0.4)
USED = reply(input_tokens=10, output_tokens=10)


async def refusal(budget):
    provider = model()
    with pytest.raises(BudgetExhaustedError) as caught:
        await call(budget, provider)
    assert not provider.calls
    return caught.value


async def test_a_refusal_says_which_window_is_full_and_when_it_resets(ledger, set_clock):
    set_clock("2027-01-30T12:00+01:00")
    cap = ledger.budget("ada", day=TWO_CALLS, month=Budget(usd=0.8), timezone="Europe/Paris")
    await call(cap)
    assert (await cap.read_remaining(), cap.remaining) == (Budget(usd=0.2),) * 2
    await call(cap)
    error = await refusal(cap)
    assert str(error) == (
        'Budget "ada" has used $0.4 of $0.4 for the day, so this request was not sent. Raise its '
        "day limit. Its day resets at 2027-01-31 00:00 CET."
    )
    assert (error.budget, error.metadata["budget"], error.metadata["window"]) == (cap, "ada", "day")

    set_clock("2027-01-31T00:00:01+01:00")
    assert cap.remaining == TWO_CALLS
    await call(cap)
    await call(cap)
    error = await refusal(cap)  # Both are full.
    assert error.metadata["window"] == "month"
    assert error.metadata["resets_at"] == datetime.fromisoformat("2027-02-01T00:00+01:00")


@pytest.mark.parametrize(
    ("window", "zone", "now", "resets_at"),
    [
        ("hour", "Asia/Kolkata", "2027-01-05T10:10+05:30", "2027-01-05T11:00+05:30"),
        ("hour", "America/New_York", "2027-11-07T01:30-04:00", "2027-11-07T01:00-05:00"),
        ("day", "America/New_York", "2027-03-14T00:30-05:00", "2027-03-15T00:00-04:00"),
        ("day", "America/New_York", "2027-11-07T00:30-04:00", "2027-11-08T00:00-05:00"),
        ("day", "America/Santiago", "2027-09-04T12:00-04:00", "2027-09-05T01:00-03:00"),
        ("week", "UTC", "2027-01-03T23:00Z", "2027-01-04T00:00Z"),
        ("month", "UTC", "2028-02-29T12:00Z", "2028-03-01T00:00Z"),
        ("month", "Pacific/Auckland", "2027-12-01T00:00+13:00", "2028-01-01T00:00+13:00"),
    ],
)
async def test_a_window_lasts_to_the_next_boundary(ledger, set_clock, window, zone, now, resets_at):
    cap = ledger.budget("ada", **{window: Budget(llm_calls=1)}, timezone=zone)
    ends = datetime.fromisoformat(resets_at)
    set_clock(now)
    await call(cap)
    set_clock(datetime.fromtimestamp(ends.timestamp() - 30, ends.tzinfo).isoformat())
    assert (await refusal(cap)).metadata["resets_at"].timestamp() == ends.timestamp()
    set_clock(resets_at)
    await call(cap)


async def test_a_call_in_flight_at_midnight_counts_in_both_days(ledger, set_clock):
    cap, provider = ledger.budget("ada", day=Budget(usd=0.2)), Held(**TEN)
    set_clock("2027-01-05T23:59Z")
    first = await begin(cap, provider)
    set_clock("2027-01-06T00:01Z")
    second = await begin(cap, provider)
    await provider.release(USED)
    await first
    with pytest.raises(BudgetExhaustedError, match="for the day"):
        await second


async def test_a_new_limit_a_new_zone_or_a_wrong_clock_forgets_no_spend(ledger, set_clock):
    set_clock("2027-01-05T23:00Z")
    for _ in range(2):
        await call(ledger.budget("ada", total=Budget()))
    await refusal(ledger.budget("ada", week=TWO_CALLS))
    set_clock("2027-01-06T01:00Z")
    await refusal(cap := ledger.budget("ada", day=TWO_CALLS, timezone="America/New_York"))
    set_clock("2031-01-01T12:00Z")
    assert await cap.read_remaining() == TWO_CALLS
    set_clock("2027-01-06T02:00Z")
    assert (await refusal(cap)).metadata["resets_at"].year == 2027
    set_clock("2027-01-06T13:00Z")
    await ledger.budget("ada", total=Budget()).write_off()  # It names no zone.
    assert await cap.read_remaining() == TWO_CALLS


async def test_the_last_reply_is_cut_to_fit_and_the_error_names_the_window(ledger):
    cut = ek.MockProvider([reply(input_tokens=10, output_tokens=5, finish_reason="length")])
    vars(cut).update(TEN)
    with pytest.raises(BudgetExhaustedError, match=r"only 5 output .* Its hour resets at"):
        await call(ledger.budget("ada", hour=Budget(usd=0.15), day=TWO_CALLS), cut)


async def test_nested_budgets_are_held_together_or_not_at_all(ledger):
    team, provider = ledger.budget("team", day=Budget(usd=1)), Held(**TEN)
    ada, bob = (ledger.budget(each, day=TWO_CALLS) for each in ("ada", "bob"))
    with ek.scope(team):
        burst = [await begin(ada, provider) for _ in range(30)]
        assert (len(provider.sent), (await team.read_reserved()).llm_calls) == (2, 2)
        await call(bob)  # Ada's waiting calls hold it up no more than they hold the team's budget.
    await end(*burst[2:])
    for task in burst[:2]:
        await provider.release(USED)
        await task
    assert await cents(ledger, ["budget"]) == {
        ("ada",): (40, 0),
        ("bob",): (20, 0),
        ("team",): (60, 0),
    }
    assert (await cents(ledger), await team.read_reserved()) == ((60, 0), TokenUsage())


async def test_one_name_with_two_sets_of_limits_counts_once_and_keeps_both(ledger):
    with ek.scope(ledger.budget("ada", month=Budget(usd=9))):
        await call(cap := ledger.budget("ada", day=TWO_CALLS))
        await call(cap)
        assert (await refusal(cap)).budget == cap
    assert await cents(ledger) == (40, 0)


async def test_a_large_call_that_waits_is_not_passed_by_small_ones_of_other_tenants(ledger):
    provider = Held(**TEN)
    ada, bob = (ledger.budget(each, total=Budget()) for each in ("ada", "bob"))
    with ek.scope(ledger.budget("team", day=Budget(usd=1))):
        tasks = [
            await begin(bob, provider),
            await begin(ada, provider, 80),
            await begin(bob, provider),
        ]
    assert len(provider.sent) == 1
    await provider.release(reply(input_tokens=1, output_tokens=1))
    await until(lambda: len(provider.sent) == 2)
    assert provider.sent[1][1] == 80
    await end(*tasks)


async def test_many_tenants_that_wait_for_one_team_all_get_their_turn(ledger):
    provider = model()
    provider.delay = 0.001
    with ek.scope(ledger.budget("team", total=Budget(usd=30))):
        caps = [ledger.budget(f"t{n}", day=Budget(usd=20)) for n in range(40)]
        await asyncio.gather(*(call(each, provider, max_tokens=990) for each in caps))
    assert await cents(ledger) == (800, 0)


@pytest.mark.parametrize("seconds", [0, 0.05])
async def test_with_max_wait_every_waiter_gives_up_and_holds_nothing(ledger, seconds):
    cap, provider = ledger.budget("ada", day=Budget(usd=0.2), max_wait=seconds), Held(**TEN)
    first = await begin(cap, provider)
    errors = await asyncio.gather(*(refusal(cap) for _ in range(20)))
    assert all(f"waited {seconds:g} seconds for room" in str(each) for each in errors)
    assert (await cap.read_reserved()).llm_calls == 1
    await provider.release(USED)
    assert (await first).value == "ok"


async def test_max_wait_refuses_no_call_that_has_room_and_stops_no_batch(ledger):
    cap, provider = ledger.budget("ada", day=Budget(usd=3), max_wait=0), Held(**TEN)
    first = await begin(cap, provider)
    with pytest.raises(BudgetExhaustedError, match="waited 0 seconds"):
        await call(cap, max_tokens=280)
    await asyncio.gather(*(call(cap) for _ in range(5)))
    done = await ek.batch(model(), list("abcd"), max_cost=cap, max_tokens=180)
    assert done.metadata["failed"] == 4
    await end(first)


def test_a_hold_whose_loop_was_closed_under_it_becomes_unconfirmed(ledger):
    cap, loop = ledger.budget("ada", day=TWO_CALLS), asyncio.new_event_loop()
    task = loop.run_until_complete(begin(cap))
    task._log_destroy_pending = False
    loop.close()
    assert ek.run_sync(call(cap, max_tokens=20)).value == "ok"
    assert ek.run_sync(cents(ledger)) == (20, 20)


@pytest.mark.slow
async def test_a_call_cancelled_at_any_moment_holds_nothing_and_counts_only_if_sent(ledger):
    cap, provider = ledger.budget("ada", total=Budget(usd=100)), Held(**TEN)
    for steps in range(60):
        task = asyncio.create_task(call(cap, provider))
        for _ in range(steps):
            await asyncio.sleep(0 if steps % 2 else 0.0001)
        await end(task)
    assert await cap.read_reserved() == TokenUsage()
    assert await cents(ledger) == (0, 20 * len(provider.sent))


async def test_a_write_off_forgives_one_budgets_unconfirmed_spend_and_no_later_one(ledger):
    cap = ledger.budget("ada", day=TWO_CALLS)
    with ek.scope(ledger.budget("team", total=Budget())):
        await call(cap)
        await end(await begin(cap))
        assert "write_off() forgives" in str(await refusal(cap))
        assert (await cap.write_off()).usd == Decimal("0.2")
        assert await cents(ledger, ["budget"]) == {("ada",): (20, 0), ("team",): (20, 20)}
        await end(await begin(cap, max_tokens=5))
    assert await cents(ledger, budget=cap) == (20, 15)


async def test_a_call_that_could_only_wait_for_its_own_caller_raises(ledger):
    class Nesting:
        count_tokens, price = staticmethod(TEN["count_tokens"]), TEN["price"]

        async def complete(self, messages, **options):
            await call(None)
            return USED

    with pytest.raises(BudgetExhaustedError, match="cannot end before this one does"):
        await call(ledger.budget("tight", day=Budget(usd=0.35)), Nesting())
    assert (await call(ledger.budget("ample", day=TWO_CALLS), Nesting())).cost.llm_calls == 2

    task = await begin(cap := ledger.budget("sync", day=Budget(usd=0.35)))
    with pytest.raises(BudgetExhaustedError, match="cannot end before this one does"):
        ek.complete_sync(model(), "q", max_cost=cap, max_tokens=10)
    await end(task)


@pytest.mark.parametrize("is_async", [False, True])
async def test_an_alert_comes_once_for_each_window(ledger, set_clock, is_async):
    alerts = []

    async def later(alert):
        alerts.append((await call(None)).value and alert)  # It is under no budget.

    limits = {"day": TWO_CALLS, "total": Budget(llm_calls=4)}
    cap = ledger.budget(
        "ada", **limits, alert_at=0.5, on_alert=later if is_async else alerts.append
    )
    for day in "05", "06":
        set_clock(f"2027-01-{day}T12:00Z")
        await call(cap)
        await call(cap)
    assert [(each.window, each.share) for each in alerts] == [
        ("day", 0.5),
        ("total", 0.5),
        ("day", 0.5),
    ]
    assert str(alerts[0]) == (
        'Budget "ada" has used 50% of its day limit. It resets at 2027-01-06 00:00 UTC.'
    )


async def test_an_alert_that_fails_is_logged_and_loses_no_reply(ledger, caplog):
    cap = ledger.budget("ada", day=Budget(usd=0.2), on_alert=lambda alert: 1 / 0)
    assert (await call(cap)).value == "ok"
    assert "on_alert failed" in caplog.text


async def test_a_replayed_call_is_not_counted_again(ledger, tmp_path):
    for _ in range(2):
        with ek.Journal(tmp_path / "job") as journal, ek.scope(journal=journal):
            await call(ledger.budget("ada", day=Budget(usd=0.2)))
    assert await cents(ledger) == (20, 0)


async def test_a_shared_budget_of_ones_own_can_wrap_it(ledger):
    cap = ledger.budget("ada", day=TWO_CALLS)

    class Wrapped:
        name, budget, remaining, reserve = cap.name, cap.budget, cap.remaining, cap.reserve

    for _ in range(2):
        await call(Wrapped(), tags={"feature": "chat"})
    await refusal(Wrapped())
    assert await cents(ledger, ["feature"]) == {("chat",): (40, 0)}


async def test_a_vendor_batch_refuses_one_name_in_two_ledgers(ledger, tmp_path):
    with OpenAIVendor() as vendor, ek.scope(ledger.budget("ada", total=Budget())):
        other = ek.Ledger(tmp_path / "other.db").budget("ada", total=Budget())
        with pytest.raises(ValueError, match="Give them different names"):
            await call(other, ek.BatchedProvider(ek.Provider(vendor.url, "small", "key")))
    assert not vendor.requests


async def test_a_copy_of_a_budget_is_the_same_budget(ledger):
    copy = pickle.loads(pickle.dumps(cap := ledger.budget("ada", day=TWO_CALLS)))
    await call(copy)
    assert (copy, hash(copy), (await cap.read_usage()).llm_calls) == (cap, hash(cap), 1)
    assert isinstance(cap, ek.SharedBudget)


@pytest.mark.slow
@pytest.mark.timeout(300)
def test_the_simulation_holds_and_the_ledger_agrees_with_the_bill(ledger):
    checked = 0
    for seed in range(25):
        shared = []

        def share(budget, shared=shared):
            shared.append(ledger.budget(uuid.uuid4().hex, total=budget))
            return shared[-1]

        world = run_on_threads(draw_plan(random.Random(seed)), share, tick=0.001)
        bills = [each for each in world.bills if each.budget]
        for budget in shared:
            usage = ek.run_sync(budget.read_usage())
            most = usage + (usage.unconfirmed or TokenUsage())
            assert ek.run_sync(budget.read_reserved()) == TokenUsage()
            assert any(
                bill.usage() == usage
                and all(getattr(usage, m) <= bill.billed[m] <= getattr(most, m) for m in MEASURES)
                for bill in bills
                if bill.budget == budget.budget
            )
            checked += bool(usage.llm_calls)
    assert checked > 10


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"day": None}, ValueError, "has no limit"),
        ({"day": 5}, TypeError, r"day must be a Budget, such as Budget\(usd=1\)"),
        ({"name": ""}, ValueError, "1 to 512 characters"),
        ({"name": 7}, TypeError, "name must be a str"),
        ({"timezone": "Mars/Base"}, ValueError, "must name a zone"),
        ({"timezone": "../etc"}, ValueError, "must name a zone"),
        ({"timezone": None}, ValueError, "must name a zone"),
        ({"alert_at": 80}, ValueError, "at most 1"),
        ({"max_wait": -1}, ValueError, "max_wait"),
        ({"on_alert": "me@example.com"}, TypeError, "must be a function"),
    ],
)
def test_a_bad_argument_is_named_and_no_file_is_made(tmp_path, options, error, words):
    with pytest.raises(error, match=words):
        ek.Ledger(tmp_path / "spend.db").budget(**{"name": "ada", "day": TWO_CALLS, **options})
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("path", ["", ":memory:", "postgres://user:secret@host/db"])
def test_what_is_no_file_and_no_redis_is_refused(path):
    with pytest.raises(ValueError, match=r"^A ledger is a file"):
        ek.Ledger(path)
