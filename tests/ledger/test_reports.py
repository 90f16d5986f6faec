"""A ledger's history, and the tags in it."""

import asyncio
from datetime import date, datetime
from decimal import Decimal

import pytest

import executionkit as ek
from executionkit import Budget
from tests.ledger.conftest import call, cents, model

ANY = {"total": Budget()}


async def test_a_report_groups_by_budget_day_model_and_tag(ledger, set_clock):
    ada, bob = ledger.budget("ada", **ANY), ledger.budget("bob", **ANY, timezone="Asia/Tokyo")
    set_clock("2027-01-31T20:00Z")
    await call(ada, tags={"feature": "chat"})
    await call(ada, model("large", 5))
    await call(bob, tags={"feature": "chat"})
    set_clock("2027-02-02T01:00Z")
    await call(ada, tags={"feature": "chat"})
    assert list((await cents(ledger, ["budget", "day", "model", "feature"])).items()) == [
        (("ada", "2027-01-31", "large", None), (15, 0)),
        (("ada", "2027-01-31", "small", "chat"), (20, 0)),
        (("ada", "2027-02-02", "small", "chat"), (20, 0)),
        (("bob", "2027-02-01", "small", "chat"), (20, 0)),
    ]
    assert await cents(ledger, ["month"]) == {("2027-01",): (35, 0), ("2027-02",): (40, 0)}
    assert await cents(ledger, since=date(2027, 2, 1), until="2027-02-01") == (20, 0)
    assert await cents(ledger, since=datetime(2027, 2, 1, 9), budget="ada") == (20, 0)
    assert await ledger.report("model", budget="ad") == []
    assert await ledger.report(budget=bob) == [
        {
            "budget": "bob",
            "usd": Decimal("0.2"),
            "unconfirmed_usd": 0,
            "llm_calls": 1,
            "tokens": 20,
            "input_tokens": 10,
            "output_tokens": 10,
            "unconfirmed_tokens": 0,
            "unpriced_tokens": 0,
        }
    ]


async def test_tags_come_from_scopes_kits_and_children_and_the_inner_one_wins(ledger):
    tags = {"team": "blue", "feature": "any"}
    kit = ek.Kit(model(), max_cost=ledger.budget("ada", **ANY), tags=tags)
    tags["team"] = "changed"
    with ek.scope(tags={"stage": "test"}):
        await kit.child(tags={"feature": "chat"}).complete("q", max_tokens=10)
    assert list(await cents(ledger, ["team", "feature", "stage"])) == [("blue", "chat", "test")]


async def test_names_and_tags_stay_text(ledger):
    texts = [
        "'; DROP TABLE records; --",
        'a"b\\',
        "a\tb\nc\0",
        "*",
        "[?]",
        "é\ud800",
        "{x}",
        "a",
        "a,",
    ]
    for each in texts:
        await call(ledger.budget(each, **ANY), model(each), {each: each, "empty": ""})
    for each in texts:
        found = await cents(ledger, ["budget", "model", each, "empty"], budget=each)
        assert found == {(each, each, each, ""): (20, 0)}


async def test_a_model_with_no_price_is_counted_in_tokens(ledger):
    await ek.complete(ek.MockProvider(["a"]), "q", max_cost=ledger.budget("ada", **ANY))
    [row] = await ledger.report()
    assert (row["usd"], row["unpriced_tokens"]) == (0, row["tokens"])
    assert row["tokens"] > 0


@pytest.mark.slow
async def test_a_day_of_several_pages_is_counted_whole(ledger):
    cap, provider = ledger.budget("ada", **ANY), model()
    await asyncio.gather(*(call(cap, provider, {"n": str(n)}) for n in range(4500)))
    assert (len(await ledger.report("n")), await cents(ledger)) == (4500, (90_000, 0))


@pytest.mark.parametrize(
    ("tags", "error", "words"),
    [
        ({"user": 7}, TypeError, "must be text"),
        (["chat"], TypeError, "must be a dict"),
        ({"": "a"}, ValueError, "has no name"),
        ({"a": "x" * 257}, ValueError, "its text 256"),
        ({"model": "a"}, ValueError, "has a column 'model'"),
        ({str(n): "" for n in range(17)}, ValueError, "may have 16 tags"),
    ],
)
def test_a_bad_tag_is_refused_at_once(tags, error, words):
    with pytest.raises(error, match=words):
        ek.scope(tags=tags)


def test_the_limit_on_tags_counts_those_of_outer_scopes():
    with ek.scope(tags={str(n): "" for n in range(16)}), pytest.raises(ValueError, match="have 17"):
        ek.scope(tags={"more": ""}).__enter__()


@pytest.mark.parametrize("options", [{"since": "yesterday"}, {"until": 5}, {"by": ["usd"]}])
async def test_a_bad_question_is_named(tmp_path, options):
    with pytest.raises(ValueError, match=f"^{next(iter(options))} "):
        await ek.Ledger(tmp_path / "spend.db").report(**options)
