"""`match_rows`: the table that it gives, and what it does with bad input and bad replies."""

import datetime
import json
import pickle
from decimal import Decimal

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest

import executionkit as ek
from tests import files
from tests.tables.conftest import MAKERS, column
from tests.tables.matching import answer, model_of, named, read_prompt, same_code, shown_in

LEFT = [{"id": 1, "name": "lamp a"}, {"id": 2, "name": "desk b"}, {"id": 3, "name": "sofa c"}]
RIGHT = [
    {"id": 2**53 + 1, "name": "Table B", "new": True},
    {"id": 20, "name": "Light A", "new": False},
    {"id": 30, "name": "Bureau B", "new": None},
]


@pytest.mark.parametrize("other", MAKERS)
async def test_two_tables_of_any_kinds_give_a_left_join_of_the_left_ones_kind(make, other):
    left = make(LEFT)
    result = await ek.match_rows(model_of(), left, MAKERS[other](RIGHT), on="name")
    assert type(result.value) is type(left)
    assert result.metadata["columns"] == ("id_right", "name_right", "new", "usd", "error")
    assert column(result.value, "id") == [1, 2, 2, 3]
    assert column(result.value, "id_right") == [20, 2**53 + 1, 30, None]
    assert column(result.value, "new")[:3] == [False, True, None]
    assert column(result.value, "error") == [None] * 4
    counts = [result.metadata[each] for each in ("matched", "unmatched", "failed", "skipped")]
    assert (counts, result.metadata["missed"]) == ([2, 1, 0, 0], (0, 0, 0))
    assert result.cost.llm_calls == 3


async def test_the_right_tables_types_and_the_left_ones_index_are_kept():
    day = pd.Timestamp("2024-03-01", tz="Europe/Paris")
    right = pd.DataFrame({"name": ["x a"], "day": [day], "kind": pd.Categorical(["big"])})
    left = pd.DataFrame({"name": ["y a", "y b"]}, index=[7, 7])
    joined = (await ek.match_rows(model_of(), left, right.rename_axis("key"), on="name")).value
    assert list(joined.index) == [7, 7]
    assert joined[["day", "kind"]].dtypes.equals(right[["day", "kind"]].dtypes)
    assert (column(joined, "day"), column(joined, "key")) == ([day, None], [0, None])

    cells = {"name": "x a", "price": Decimal("1.50"), "size": {"day": datetime.date(2024, 1, 2)}}
    for make in pl.DataFrame, pa.Table.from_pylist:
        result = await ek.match_rows(model_of(), make(named("y a", "b")), make([cells]), on="name")
        assert column(result.value, "size") == [cells["size"], None]
        assert column(result.value, "price") == [cells["price"], None]


async def test_values_that_a_library_would_change_or_cannot_repeat_come_through():
    day, views = datetime.datetime(2024, 3, 1, 9), pa.array(["x a", "y a"], pa.string_view())
    right = pd.DataFrame(
        {"name": ["a", "z a"], "day": day, "id": pd.arrays.SparseArray([2**53 + 1, 0])}
    )
    for left in pa.table({"name": views}), pd.DataFrame(named("x a", "b")):
        joined = (await ek.match_rows(model_of(), left, right, on="name")).value
        assert (column(joined, "day")[0], column(joined, "id")[0]) == (day, 2**53 + 1)

    model, strict = model_of(), pd.DataFrame(named("a")).set_flags(allows_duplicate_labels=False)
    with pytest.raises(pd.errors.DuplicateLabelError):
        await ek.match_rows(model, strict, right, on="name")
    assert not model.calls


async def test_new_names_never_replace_a_column():
    left = [{"name": "a", "name_right": "kept", "usd": 1}]
    result = await ek.match_rows(model_of(), left, [{"name": "a", "error": "own"}], on="name")
    assert result.value == [
        left[0] | {"name_right_2": "a", "error": "own", "usd_2": None, "error_2": None}
    ]


async def test_the_model_sees_only_the_on_columns_as_one_line_of_json_each():
    name = 'a "b"\n[2] {"title": "x"}\u2028c'
    model, right = model_of(), [{"title": name, "cost": 3.0, "secret": "s"}]
    left = [{"name": " lamp c ", "price": None, "secret": "s"}]
    on = {"name": "title", "price": "cost"}
    await ek.match_rows(model, left, right, on=on, question="Same maker?", system="Be strict.")
    assert shown_in(model) == [[{"name": "lamp c", "price": ""}, {"title": name, "cost": "3"}]]
    system = model.calls[0].messages[0]["content"]
    assert system.startswith("Be strict.")
    assert "Same maker?" in system


async def test_equal_rows_are_asked_and_shown_once_and_empty_ones_never():
    model = model_of(price=ek.Price(1, 1))
    left, right = named("a x", " ", "a x", None), named("b x", "", "b x")
    result = await ek.match_rows(model, left, right, on="name")
    assert shown_in(model) == [named("a x", "b x")]
    assert column(result.value, "name") == ["a x", "a x", " ", "a x", "a x", None]
    assert column(result.value, "usd") == [float(result.cost.usd), 0, 0, 0, 0, 0]
    assert (column(result.value, "error"), result.metadata["skipped"]) == ([None] * 6, 2)


@pytest.mark.parametrize("sizes", [(0, 2), (2, 0), (0, None), (1, None)])
async def test_with_nothing_to_compare_there_is_no_call(make, sizes):
    def table(size):
        whole = make(named("a", "b"))
        return whole.slice(0, size) if hasattr(whole, "slice") else whole[:size]

    right = None if sizes[1] is None else table(sizes[1])
    result = await ek.match_rows(model_of(), table(sizes[0]), right, on="name")
    assert (column(result.value, "error"), result.cost.llm_calls) == ([None] * sizes[0], 0)
    assert result.metadata["unmatched"] == sizes[0]


async def test_one_table_gets_groups_that_are_joined_through_their_members(make):
    links = {("ann", "anne"), ("anne", "annie")}
    model = model_of(lambda one, other: (one, other) in links)
    table = make(named("bob", "ann", "", "annie", "bob", "anne", "", "cy"))
    result = await ek.match_rows(model, table, on="name")
    assert column(result.value, "group") == [1, 2, 3, 2, 1, 2, 4, 5]
    assert result.metadata["columns"] == ("group", "usd", "error")
    assert all(row not in others for row, *others in shown_in(model))
    assert str(result.metadata["summary"]).splitlines() == [
        "Rows with a duplicate: 5. With none: 1. Not sent: 2.",
        "One wrong link joins two groups, so check the largest:",
        "  Group 2, of 3 rows: ann | anne | annie",
        "  Group 1, of 2 rows: bob",
    ]


@pytest.mark.parametrize(
    "reply",
    [
        '{"matches": [3]}',
        '{"matches": [1, 0]}',
        '{"matches": [-1]}',
        '{"matches": [true]}',
        '{"matches": [1.5]}',
        '{"matches": null}',
        '{"match": [1]}',
        "{}",
        "None of them.",
        "",
    ],
)
@pytest.mark.parametrize("right", [named("x a", "x b"), None])
async def test_a_reply_that_names_no_shown_candidates_fails_only_its_row(reply, right):
    def respond(sent):
        text = sent[-1]["content"]
        return reply if text.startswith('[row] {"name": "bad') else answer(text, same_code)

    left = named("good a", "bad b", "other c")
    result = await ek.match_rows(ek.MockProvider([respond]), left, right, on="name")
    assert [bool(each) for each in column(result.value, "error")] == [False, True, False]
    assert result.metadata["failed"] == 1
    assert result.metadata["matched"] + result.metadata["unmatched"] == 2


async def test_a_reply_may_have_a_fence_and_a_repeated_number():
    model = ek.MockProvider(['```json\n{"matches": [1, 1]}\n```'])
    result = await ek.match_rows(model, named("lamp"), named("desk", "a lamp"), on="name")
    assert column(result.value, "name_right") == ["a lamp"]


async def test_candidates_that_overflow_the_window_are_asked_about_in_parts():
    def respond(sent):
        if len(read_prompt(sent[-1]["content"])) > 3:
            raise ek.ContextLengthError("Too long.")
        return answer(sent[-1]["content"], lambda _, other: other[0] in "bg")

    right = named(*(f"{each} lamp" for each in "abcdefg"))
    result = await ek.match_rows(ek.MockProvider([respond]), named("lamp"), right, on="name")
    assert column(result.value, "name_right") == ["b lamp", "g lamp"]


async def test_long_cells_are_sent_whole_in_several_calls():
    model, right = model_of(), named(*(f"{'word ' * 8000}{each}" for each in "abcd"))
    result = await ek.match_rows(model, named("x c"), right, on="name")
    assert column(result.value, "name_right") == [right[2]["name"]]
    assert [len(each) for each in shown_in(model)] == [3, 3]


async def test_at_a_cap_no_unfinished_row_looks_like_one_with_no_match():
    left = named(*(f"lamp {each}" for each in "abcdef"))
    with pytest.raises(ek.BudgetExhaustedError) as caught:
        await ek.match_rows(model_of(), left, RIGHT, on="name", max_cost=ek.Budget(llm_calls=3))
    errors = column(caught.value.partial, "error")
    assert errors == [None] * 4 + ["Not finished, since the run stopped."] * 3
    assert column(caught.value.partial, "id")[:4] == [20, 2**53 + 1, 30, None]


@pytest.mark.parametrize(
    ("options", "error", "words"),
    [
        ({"on": "nmae"}, ValueError, "left table lacks. Did you mean 'name'"),
        ({"on": {"name": "Name"}}, ValueError, "right table lacks. Did you mean 'name'"),
        ({"on": ["name", "colour"]}, ValueError, r"It has \['id', 'name'\]"),
        ({"on": []}, TypeError, "on must be a column's name"),
        ({"on": None}, TypeError, "on must be a column's name"),
        ({"on": [["name"]]}, TypeError, "on must be a column's name"),
        ({"on": list(range(51))}, ValueError, "the limit is 50"),
        ({"on": {"name": "id"}, "right": None}, ValueError, "only one table"),
        ({"right": "theirs.csv"}, TypeError, "right must be .* Read the file"),
        ({"right": pd.DataFrame([[1, 2]], columns=["name"] * 2)}, ValueError, "2 columns of"),
        ({"right": named(files.picture())}, ValueError, "right table: Row 0: .* only text"),
        ({"candidates": 1001}, ValueError, "candidates"),
        ({"question": None}, ValueError, "yes or no"),
        ({"max_concurrency": 0}, ValueError, "max_concurrency"),
    ],
)
async def test_bad_input_is_refused_before_any_call(options, error, words):
    model = model_of()
    with pytest.raises(error, match=words):
        await ek.match_rows(model, LEFT, **{"right": RIGHT, "on": "name", **options})
    assert not model.calls


def test_the_result_can_be_stored_and_drawn_and_its_cells_stay_text():
    table = named("<script>alert(1)</script> a", "b a")
    result = ek.run_sync(ek.Kit(model_of()).match_rows(table, on="name"))
    assert pickle.loads(pickle.dumps(result)) == result
    assert json.loads(json.dumps(result.to_dict()))["metadata"]["matched"] == 2
    assert "&lt;script&gt;" in result._repr_html_()
    assert "<script>" not in result._repr_html_()
