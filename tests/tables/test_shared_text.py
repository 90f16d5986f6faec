"""What every row has in common is sent once, first, and is cached."""

import json
from functools import partial
from typing import Annotated, Literal

import pytest
from pydantic import Field

import executionkit as ek
from scripts.vendors import AnthropicVendor, OpenAIVendor, last_user_text
from tests import files
from tests.tables.conftest import column, rows

MEANINGS = {f"intent_{n}": f"The customer asks about matter {n}, " * 8 for n in range(77)}
IN_WORDS = "\n".join(f"{label}: {meaning.strip()}" for label, meaning in MEANINGS.items())
ROWS = rows(*(f"Message {n}" for n in range(40)))
PRICE = ek.Price(3, 15, 0.3, 3.75)
MODELS = {
    "claude": (AnthropicVendor, ek.AnthropicProvider, "claude-sonnet-4-5", {}),
    "chat": (OpenAIVendor, ek.Provider, "gpt-5.6", {"api": "chat"}),
    "responses": (OpenAIVendor, ek.Provider, "gpt-5.6", {"api": "responses"}),
    "unmarked": (OpenAIVendor, ek.Provider, "gpt-4o", {}),
}


def model_on(vendor, kind="claude", price=PRICE):
    _, make, name, options = MODELS[kind]
    return make(base_url=vendor.url, model=name, api_key=vendor.api_key, price=price, **options)


def vendor_of(kind="claude", **options):
    return MODELS[kind][0](lambda body: '{"value": "intent_3"}', **options)


def bill(vendor):
    return float(sum(each.usd for each in vendor.billed))


@pytest.mark.parametrize("kind", MODELS)
async def test_descriptions_cost_the_same_wherever_they_are_written(kind):
    bills, names = [], list(MEANINGS)
    for template, options in [
        ("Message: {text}", {"labels": MEANINGS}),
        ("Message: {text}", {"labels": names, "system": IN_WORDS}),
        (IN_WORDS + "\nMessage: {text}", {"labels": names}),
    ]:
        with vendor_of(kind) as vendor:
            async with model_on(vendor, kind) as model:
                await ek.map_rows(model, ROWS, template, **options)
        bills.append(bill(vendor))
        assert sum(bool(each.usage.cache_read) for each in vendor.billed) == len(ROWS) - 1
        sent = {last_user_text(each.body) for each in vendor.billed}
        assert sent == {template.format(**row) for row in ROWS}
    assert max(bills) < 1.05 * min(bills)


@pytest.mark.parametrize("options", [{"votes": 3}, {"step": ek.complete}, {}])
async def test_the_start_is_cached_in_a_vote_with_a_step_and_before_a_picture(options):
    table = rows(*(ek.Image(files.picture(width, 1)) for width in range(1, 6)))
    with vendor_of() as vendor:
        async with model_on(vendor) as model:
            await ek.map_rows(model, table, IN_WORDS + "\n{text}", labels=MEANINGS, **options)
    assert max(each.usage.input for each in vendor.billed) < 100


async def test_the_start_is_cached_in_a_vendor_batch():
    with vendor_of(batch_cache_share=1) as vendor:
        async with ek.BatchedProvider(model_on(vendor), poll_seconds=0.01) as model:
            await ek.map_rows(model, ROWS, IN_WORDS + "\n{text}", labels=list(MEANINGS))
    assert sum(bool(each.usage.cache_read) for each in vendor.billed) == len(ROWS) - 1


@pytest.mark.parametrize("kind", MODELS)
async def test_a_schema_that_the_vendor_shows_the_model_is_sent_once(kind):
    with vendor_of(kind) as vendor:
        async with model_on(vendor, kind) as model:
            await ek.map_rows(model, ROWS[:2], "{text}", schema=Literal[tuple(MEANINGS)])
    assert [json.dumps(each.body).count("intent_76") for each in vendor.billed] == [1, 1]


async def test_a_schema_is_stated_first_if_the_vendor_takes_only_part_of_it():
    with vendor_of() as vendor:
        async with model_on(vendor) as model:
            await ek.map_rows(model, ROWS[:1], "{text}", schema=Annotated[str, Field(max_length=9)])
    [body] = [each.body for each in vendor.billed]
    assert ("maxLength" in body["system"][0]["text"], last_user_text(body)) == (True, "Message 0")


async def test_a_repair_states_the_schema():
    replies = iter(["No idea", '{"value": 3}'])
    with AnthropicVendor(lambda body: next(replies)) as vendor:
        async with model_on(vendor) as model:
            await ek.map_rows(model, ROWS[:1], "{text}", schema=int)
    assert ["integer" in json.dumps(each.body["system"]) for each in vendor.billed] == [False, True]


async def test_long_text_after_a_column_is_warned_of(caplog):
    await ek.map_rows(ek.MockProvider("a"), ROWS[:1], "{text}\n" + IN_WORDS)
    assert "Put them before it" in caplog.text


async def test_a_quote_of_a_table_gives_the_bill_and_its_pilot_replays(tmp_path):
    job = ROWS * 2, IN_WORDS + "\n{text}"
    with vendor_of() as vendor, ek.Journal(tmp_path / "j") as journal, ek.scope(journal=journal):
        async with model_on(vendor) as model:
            quote = (await ek.quote(model, *job, labels=list(MEANINGS), pilot=10)).value
            await ek.map_rows(model, *job, labels=list(MEANINGS))
    assert (quote.items, len(vendor.billed)) == (40, 40)
    assert float(quote.usd) == pytest.approx(bill(vendor), rel=0.02)


@pytest.mark.parametrize("is_batched", [False, True])
@pytest.mark.parametrize(
    ("system", "verdict"),
    [(IN_WORDS, "Live calls"), (None, "Vendor batches")],
    ids=["long", "short"],
)
@pytest.mark.slow
async def test_a_quote_gives_the_cost_live_and_in_vendor_batches(is_batched, system, verdict):
    table, bills = rows(*(f"Message {n}" for n in range(100, 200))), []
    half = ek.Price(1.5, 7.5, 0.15, 1.875)

    async def run(pattern, in_batches, hits=1, **options):
        with vendor_of(batch_cache_share=hits) as vendor:
            model = model_on(vendor)
            model = (
                ek.BatchedProvider(model, price=half, poll_seconds=0.01) if in_batches else model
            )
            async with model:
                labels = ["intent_3", "other"]
                result = await pattern(
                    model, table, "{text}", labels=labels, system=system, **options
                )
        bills.append(bill(vendor))
        return result.value

    for in_batches, hits in (False, 1), (True, 1), (True, 0):
        await run(ek.map_rows, in_batches, hits)
    quote = await run(ek.quote, is_batched, 0.5, pilot=20)
    figures = [float(each) for each in (quote.live_usd, quote.batch_low, quote.batch_high)]
    assert figures == pytest.approx(bills[:3], rel=0.05)
    assert f"{verdict} cost less" in str(quote)


async def test_a_cascade_is_tuned_on_a_table_and_the_job_replays_the_pilot(tmp_path):
    models = [ek.MockProvider("a", price=ek.Price(n, n)) for n in (1, 30)]
    table, labels = rows(*map(str, range(80))), {"a": "The first", "b": "The second"}
    with ek.Journal(tmp_path / "j") as journal, ek.scope(journal=journal):
        tuned = await ek.tune_cascade(models, table, "Row {text}", labels=labels, system="Hi")
        step, calls = partial(ek.cascade, plan=tuned.value), [each.call_count for each in models]
        job = await ek.map_rows(models, table, "Row {text}", step, labels=labels, system="Hi")
    assert "The second" in models[0].calls[0].messages[0]["content"]
    assert (set(column(job.value, "answer")), [m.call_count for m in models]) == ({"a"}, calls)
    other = await ek.map_rows(models, table[:1], "Row {text}", step, labels=["a", "b"], system="Hi")
    assert "guarantee would not hold" in other.value[0]["error"]


async def test_a_quote_takes_the_template_and_the_step_as_map_rows_does():
    model, step = ek.MockProvider("a"), partial(ek.consensus, num_samples=2)
    for pending in (
        ek.quote(model, ROWS, "{text}", step),
        ek.quote(model, ROWS, "{text}", step=step),
        ek.quote(model, ROWS, step, template="{text}"),
    ):
        assert (await pending).value.usage.llm_calls == 2 * len(ROWS)


@pytest.mark.parametrize("pattern", [ek.quote, ek.tune_cascade])
async def test_labels_with_no_template_are_refused(pattern):
    models = [ek.MockProvider("a")] * 2
    with pytest.raises(TypeError, match="labels needs a template"):
        await pattern(models, ["x"], labels=["a", "b"])
