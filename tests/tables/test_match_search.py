"""`match_rows`: which candidates are shown, what is missed, and what a second run pays for."""

import random
import shutil

import pytest

import executionkit as ek
from scripts.vendors import OpenAIVendor, last_user_text
from tests.tables.conftest import column
from tests.tables.matching import (
    TINY_MODEL,
    answer,
    codes,
    first_cell,
    model_of,
    named,
    same_code,
    shops,
    shown_in,
)


@pytest.fixture(autouse=True)
def tiny_model(monkeypatch):
    monkeypatch.setenv("EXECUTIONKIT_SENTENCE_MODEL", str(TINY_MODEL))


def pairs_in(result):
    return {(row["name"], row["name_right"]) for row in result.value if row["name_right"]}


def with_decoys(count, share, decoys=3):
    """For a share of the rows, some others are nearer than the match."""
    left, right = shops(count)
    for at in random.Random(1).sample(range(count), round(count * share)):
        right[at] = {"name": f"{' '.join(codes(3, seed=at + 100))} {right[at]['name']}"}
        right += named(*(f"{left[at]['name']} {n}" for n in range(decoys)))
    return left, right


async def test_each_row_takes_one_call_and_a_sample_is_shown_ninety_more():
    model, (left, right) = model_of(), shops(150)
    result = await ek.match_rows(model, left, right, on="name")
    assert column(result.value, "name_right") == column(right, "name")
    sizes = [len(each) - 1 for each in shown_in(model)]
    assert (sizes.count(10), sizes.count(90), len(sizes)) == (150, 30, 180)
    share, low, high = result.metadata["missed"]
    assert (share, low) == (0, 0)
    assert 0.03 < high < 0.12
    assert "looks nothing like its row" in str(result.metadata["summary"])


@pytest.mark.parametrize(
    ("own", "other"),
    [
        ("PS-LX 350h", "pslx350H"),
        ("Müller Café", "MULLER CAFE"),
        ("\uff21\uff22\uff23\uff11\uff12", "abc12"),
        ("张伟", "张伟先生"),
        ("Иванов Пётр", "петр иванов"),
    ],
)
async def test_spelling_does_not_hide_the_nearest_row(own, other):
    model = model_of(lambda *_: False)
    await ek.match_rows(model, named(own), named(*codes(40), other), on="name", candidates=1)
    assert named(own, other) in shown_in(model)


@pytest.mark.slow
async def test_long_text_ids_and_common_values_do_not_outweigh_a_name():
    draw, words = random.Random(0), codes(300, seed=5)

    def filled(rows):
        notes = (" ".join(draw.sample(words, 30)) for _ in rows)
        return [
            row | {"note": next(notes), "id": (at * 7) % 90 + draw.randrange(3), "land": "UK"}
            for at, row in enumerate(rows)
        ]

    model, (left, right) = model_of(), map(filled, shops(90))
    await ek.match_rows(model, left, right, on=["name", "note", "id", "land"])
    firsts = [each for each in shown_in(model) if len(each) == 11]
    assert len(firsts) == 90
    assert all(any(same_code(row["name"], e["name"]) for e in others) for row, *others in firsts)


async def test_a_match_with_no_letter_in_common_is_found_in_a_short_table():
    model = model_of(lambda one, other: other == "Britain")
    result = await ek.match_rows(model, named("UK"), named(*codes(60), "Britain"), on="name")
    assert pairs_in(result) == {("UK", "Britain")}


@pytest.mark.integration
async def test_the_real_sentence_model_brings_a_synonym_near(monkeypatch):
    monkeypatch.delenv("EXECUTIONKIT_SENTENCE_MODEL")
    model = model_of(lambda *_: False)
    right = named(*(f"socket {each}" for each in codes(150)), "couch")
    await ek.match_rows(model, named("sofa"), right, on="name")
    assert any(len(each) == 11 and {"name": "couch"} in each for each in shown_in(model))


@pytest.mark.slow
async def test_a_narrow_search_is_measured_and_widened_with_no_more_calls():
    model, (left, right) = model_of(), with_decoys(200, 0.3)
    result = await ek.match_rows(model, left, right, on="name", candidates=1)
    summary = result.metadata["summary"]
    width, (_, low, high) = summary.widened_from
    assert (width, len(pairs_in(result))) == (1, 200)
    assert 0.02 < low <= 0.3 <= high < 0.6
    assert 1 < summary.candidates <= 20
    assert result.cost.llm_calls <= 1.3 * 200
    assert "so the search was widened" in str(summary)


@pytest.mark.slow
async def test_the_interval_covers_what_the_result_lacks_for_nearly_every_seed():
    left, right = with_decoys(300, 0.03)
    left += named(*(f"none {each}" for each in codes(60, seed=9)))  # So no row gets a second look.
    covered, missed = 0, set()
    for seed in range(10):
        result = await ek.match_rows(model_of(), left, right, on="name", candidates=2, seed=seed)
        _, low, high = result.metadata["missed"]
        missed.add(share := 1 - len(pairs_in(result)) / 300)
        covered += low <= share <= high
    assert covered >= 9
    assert max(missed) > 0


async def test_the_few_rows_with_no_match_get_a_second_look():
    model, (left, right) = model_of(), with_decoys(100, 0.01, decoys=15)
    result = await ek.match_rows(model, left, right, on="name")
    assert (len(pairs_in(result)), result.metadata["summary"].candidates) == (100, 10)
    assert result.cost.llm_calls == 100 + 20 + 1


async def test_many_rows_with_no_match_get_none():
    left, right = shops(100)
    result = await ek.match_rows(model_of(), left, right[:50], on="name")
    assert (result.metadata["unmatched"], result.cost.llm_calls) == (50, 100 + 20)


@pytest.mark.slow
async def test_a_row_whose_candidates_all_match_is_shown_more():
    left, right = shops(100)
    right += named(*(f"Lamp number {n} {codes(2)[1]}" for n in range(250)))
    result = await ek.match_rows(model_of(), left, right, on="name")
    assert (len(pairs_in(result)), result.metadata["summary"].several) == (350, 1)
    assert result.cost.llm_calls < 135


@pytest.mark.slow
async def test_a_row_that_matches_more_than_can_be_shown_has_an_error():
    right = named(*(f"lamp {n}" for n in range(1050)), *codes(100))
    model = model_of(lambda _, other: other.startswith("lamp "))
    result = await ek.match_rows(model, named("lamp"), right, on="name")
    assert (len(result.value) > 900, result.metadata["failed"]) == (True, 1)
    assert "the others were not shown" in result.value[0]["error"]


@pytest.mark.parametrize("is_join", [True, False])
async def test_a_row_for_which_the_model_takes_anything_fails_and_joins_nothing(is_join):
    left, right = shops(60)
    vague = {row["name"] for row in left[:3]}
    model = model_of(lambda one, other: one in vague or same_code(one, other))
    result = await ek.match_rows(model, left, right if is_join else None, on="name")
    assert ["even far rows" in (e or "") for e in column(result.value, "error")] == [
        at < 3 for at in range(60)
    ]
    assert len(set(column(result.value, "name_right" if is_join else "group"))) == (
        58 if is_join else 60
    )


async def test_a_row_that_is_still_due_a_second_look_is_unfinished_at_a_cap():
    left, right = with_decoys(100, 0.01, decoys=15)
    with pytest.raises(ek.BudgetExhaustedError) as caught:
        await ek.match_rows(model_of(), left, right, on="name", max_cost=ek.Budget(llm_calls=119))
    assert all(row["name_right"] or row["error"] for row in caught.value.partial)


@pytest.mark.slow
async def test_a_large_group_is_found_whole_in_a_few_calls_a_row():
    kinds = "lamp", "a table light", "LED"
    table = named(*(f"{kind} {n} same" for kind in kinds for n in range(40)), *codes(100))
    result = await ek.match_rows(model_of(), table, on="name")
    assert column(result.value, "group") == [1] * 120 + list(range(2, 102))
    assert result.cost.llm_calls <= 2.5 * len(table)
    assert result.metadata["missed"].share == 0


async def calls_for(journal, left, right, **options):
    """Each row that is paid for, with the result."""
    model = model_of()
    with ek.Journal(journal) as opened, ek.scope(journal=opened):
        result = await ek.match_rows(model, left, right, on="name", **options)
    return [first_cell(each[0]) for each in shown_in(model)], result


@pytest.mark.slow
async def test_a_second_run_pays_only_for_new_rows_whatever_their_order(tmp_path):
    journal, (left, right) = tmp_path / "job", with_decoys(140, 0.3)
    _, first = await calls_for(journal, left[:130], right, candidates=2)
    paid, again = await calls_for(journal, left[129::-1], right[::-1], candidates=2)
    assert (paid, pairs_in(again)) == ([], pairs_in(first))
    paid, grown = await calls_for(journal, left, right, candidates=2)
    assert len(pairs_in(grown)) == 140
    assert 10 <= len(paid) <= 16  # The sample grows too.


@pytest.mark.slow
async def test_a_run_that_stopped_at_its_cap_goes_on(tmp_path):
    journal, (left, right) = tmp_path / "job", with_decoys(120, 0.3)
    _, whole = await calls_for(tmp_path / "whole", left, right, candidates=1)
    for cap in 20, 80:
        with pytest.raises(ek.BudgetExhaustedError):
            await calls_for(journal, left, right, candidates=1, max_cost=ek.Budget(llm_calls=cap))
    paid, result = await calls_for(journal, left, right, candidates=1)
    assert (len(paid), result.value) == (whole.cost.llm_calls - 80, whole.value)


@pytest.mark.slow
async def test_no_row_is_shown_a_candidate_twice_as_candidates_is_changed(tmp_path):
    model, (left, right) = model_of(), with_decoys(40, 0.3, decoys=12)
    found = []
    for candidates in 5, 20, 150, 150, 3:
        with ek.Journal(tmp_path / "job") as journal, ek.scope(journal=journal):
            result = await ek.match_rows(model, left, right, on="name", candidates=candidates)
        found.append(len(pairs_in(result)))
    pairs = [(row["name"], each["name"]) for row, *others in shown_in(model) for each in others]
    assert (len(set(pairs)), found[1:]) == (len(pairs), [40] * 4)


async def test_the_order_of_on_changes_no_prompt():
    models, table = [model_of(), model_of()], [{"a": "x", "b": "y"}, {"a": "z", "b": "y"}]
    for model, on in zip(models, ["ab", "ba"], strict=True):
        await ek.match_rows(model, table, on=list(on))
    assert models[0].calls[0].messages == models[1].calls[0].messages


async def test_a_job_of_the_first_stored_format_replays(tmp_path):
    shutil.copy(TINY_MODEL.with_name("matching-1.journal"), tmp_path / "job")
    paid, result = await calls_for(tmp_path / "job", *with_decoys(30, 0.3), candidates=2)
    assert (paid, len(pairs_in(result))) == ([], 30)


async def test_a_vendor_batch_takes_two_rounds():
    left, right = shops(60)
    with OpenAIVendor(lambda body: answer(last_user_text(body), same_code)) as vendor:
        model = ek.Provider(vendor.url, "small", vendor.api_key, price=ek.Price(1, 1))
        batched = ek.BatchedProvider(model, price=ek.Price(1, 1), poll_seconds=0.01)
        result = await ek.match_rows(batched, left, right, on="name")
        await model.aclose()
    assert (len(pairs_in(result)), len(vendor.batches), len(vendor.billed)) == (60, 2, 72)
