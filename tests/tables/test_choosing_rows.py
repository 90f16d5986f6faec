"""Which rows are asked and returned: equal prompts, `known`, `sample` and `explode`."""

import datetime
import json
import random
from typing import Literal

import pandas as pd
import pytest
from pydantic import BaseModel, computed_field

from executionkit import (
    Budget,
    BudgetExhaustedError,
    Image,
    MockProvider,
    Price,
    complete,
    map_rows,
)
from tests import files
from tests.tables.conftest import column, rows

LABELS = ["a", "b"]


def first_letter(**options):
    return MockProvider([lambda messages: messages[-1]["content"][0]], **options)


async def test_equal_prompts_are_asked_once_and_their_dollars_add_up_to_the_bill():
    model = first_letter(price=Price(1, 1))
    result = await map_rows(model, rows("a", "b", "a", "a"), "{text}", labels=LABELS)
    assert (column(result.value, "answer"), model.call_count) == (list("abaa"), 2)
    assert sum(column(result.value, "usd")) == pytest.approx(float(result.cost.usd))
    assert (result.metadata["asked"], result.metadata["shares"]["a"]) == (4, (0.75, 0.75, 0.75))


@pytest.mark.parametrize(
    "options",
    [{}, {"labels": LABELS, "temperature": 0.7}, {"labels": LABELS, "step": complete}],
    ids=["free text", "a temperature", "a step"],
)
async def test_equal_prompts_that_may_get_other_answers_are_each_asked(options):
    await map_rows(model := first_letter(), rows("a", "a"), "{text}", **options)
    assert model.call_count == 2


async def test_equal_pictures_are_asked_once_and_others_are_not():
    cells = [Image(files.picture(width, 1)) for width in (1, 2, 1)]
    await map_rows(model := MockProvider("a"), rows(*cells), "{text}", labels=LABELS)
    assert model.call_count == 2


async def test_descriptions_come_before_the_list_and_a_reply_may_repeat_one():
    model = MockProvider("a: Not b")
    result = await map_rows(model, rows("x"), "{text}", labels={"a": "Not b", "b": None})
    assert model.calls[0].messages[0]["content"].startswith("What the labels mean:\na: Not b\n\n")
    assert column(result.value, "answer") == ["a"]


@pytest.mark.parametrize(
    "labels",
    [pd.DataFrame({"label": LABELS, "meaning": LABELS}), pd.Series({"a": "x", "b": "y"}), {"a": 1}],
)
async def test_labels_that_would_be_misread_are_refused(labels):
    with pytest.raises(TypeError, match="label"):
        await map_rows(MockProvider("a"), rows("x"), "{text}", labels=labels)


async def test_a_known_row_keeps_its_value_and_is_not_asked(make):
    table = make(
        [{"text": t, "mine": m} for t, m in [("a", " B "), ("a", None), ("", "a"), ("b", "")]]
    )
    result = await map_rows(model := first_letter(), table, "{text}", labels=LABELS, known="mine")
    assert column(result.value, "answer") == list("baab")
    assert column(result.value, "source") == ["person", "model", "person", "model"]
    assert (model.call_count, result.metadata["asked"]) == (2, 2)


@pytest.mark.parametrize("labels", [[0, 1], [False, True], [0.0, 1.0]])
async def test_a_known_label_has_the_labels_type_though_its_column_has_gaps(labels):
    table = pd.DataFrame({"text": ["x", "y"], "mine": [labels[0], None]})
    result = await map_rows(
        MockProvider(str(labels[1])), table, "{text}", labels=labels, known="mine"
    )
    assert column(result.value, "answer") == labels


class Line(BaseModel):
    item: str
    total: float
    day: datetime.date

    @computed_field
    def double(self) -> float:
        return 2 * self.total


class Invoice(BaseModel):
    number: int
    lines: list[Line] | None
    total: float


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"known": "mien"}, "must name one column"),
        ({"known": "mine", "labels": ["card", "refund"]}, "Row 0: .* Did you mean 'refund'"),
        ({"known": "mine", "schema": Invoice}, "3 columns"),
        ({"explode": "lines"}, "needs schema"),
        ({"explode": "number", "schema": Invoice}, "one of these: lines"),
        ({"sample": 0}, "sample"),
    ],
)
async def test_a_wrong_argument_is_refused_before_any_call(options, words):
    with pytest.raises(ValueError, match=words):
        await map_rows(
            model := MockProvider("a"), [{"text": "x", "mine": "refnd"}], "{text}", **options
        )
    assert model.call_count == 0


async def test_each_item_gets_a_row_and_the_first_has_the_dollars(make):
    def invoice(messages):
        items = messages[-1]["content"].split()[1:]
        lines = [{"item": each, "total": 2, "day": "2024-05-01"} for each in items]
        return json.dumps({"number": 7, "lines": lines, "total": 9})

    model, table = MockProvider([invoice], price=Price(1, 1)), make(rows("1 x y", "2", "3 z"))
    result = await map_rows(model, table, "{text}", schema=Invoice, explode="lines")
    assert result.metadata["columns"][:6] == (
        "number",
        "item",
        "lines_total",
        "day",
        "double",
        "total",
    )
    assert column(result.value, "text") == ["1 x y", "1 x y", "2", "3 z"]
    assert column(result.value, "item") == ["x", "y", None, "z"]
    assert column(result.value, "double") == [4, 4, None, 4]
    assert [bool(each) for each in column(result.value, "usd")] == [True, False, True, True]


async def test_a_list_of_values_is_exploded_under_its_own_name_and_keeps_the_index():
    table, model = pd.DataFrame({"text": ["x"]}, index=[17]), MockProvider('["a", "b"]')
    schema = list[Literal["a", "b"]]
    result = await map_rows(model, table, "{text}", schema=schema, explode="answer")
    assert list(result.value["answer"].items()) == [(17, "a"), (17, "b")]


async def sampled(table, size, **options):
    return await map_rows(first_letter(), table, "{text}", labels=LABELS, sample=size, **options)


async def test_a_sample_has_the_same_rows_in_any_order_and_inside_a_larger_one(make):
    texts = [f"a{n}" for n in range(100)]
    small = column((await sampled(make(rows(*texts)), 5)).value, "text")
    assert small == sorted(small, key=texts.index) != texts[:5]
    assert column((await sampled(make(rows(*texts[::-1])), 5)).value, "text") == small[::-1]
    assert set(small) < set(column((await sampled(make(rows(*texts)), 9)).value, "text"))
    assert column((await sampled(make(rows(*texts)), 5, seed=1)).value, "text") != small


async def test_known_rows_count_in_the_shares_and_failed_ones_widen_them():
    table = [{"text": "a", "mine": "b" * (n < 30)} for n in range(40)] + rows("")
    result = await sampled(table, 99, known="mine")
    assert (len(result.value), result.metadata["shares"]["b"]) == (10, (0.75, 0.75, 0.75))
    assert (await sampled(rows("a", "b", "a", "?"), 4)).metadata["shares"]["a"] == (
        2 / 3,
        0.5,
        0.75,
    )


async def test_a_stopped_sample_has_only_its_own_rows():
    with pytest.raises(BudgetExhaustedError) as caught:
        await sampled(rows(*(f"a{n}" for n in range(50))), 4, max_cost=Budget(llm_calls=2))
    assert sorted(column(caught.value.partial, "answer"), key=str) == [None, None, "a", "a"]


@pytest.mark.slow
@pytest.mark.parametrize("share", [0.02, 0.5])
async def test_intervals_hold_on_a_sorted_table_of_repeated_rows(share):
    trials, draw = 250, random.Random(0)
    held = 0
    for seed in range(trials):
        count = round(share * 300) + draw.randrange(3)
        table = rows(*["a"] * count, *["b"] * (300 - count))
        _, low, high = (await sampled(table, 40, seed=seed)).metadata["shares"]["a"]
        held += low <= count / 300 <= high
        assert high - low < 0.35
    assert held >= 0.94 * trials
