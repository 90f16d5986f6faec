import dataclasses
import datetime
import json
import math
from decimal import Decimal
from typing import Literal

import jsonschema
import pytest
from pydantic import BaseModel, TypeAdapter

from executionkit import (
    Budget,
    BudgetExhaustedError,
    MaxIterationsError,
    MockProvider,
    PatternError,
    structured,
)
from tests.support import cut


class Invoice(BaseModel):
    total: int


class Dated(BaseModel, strict=True):
    day: datetime.date


class Node(BaseModel):
    children: list["Node"] = []


@dataclasses.dataclass
class Point:
    x: int


class Constrained(MockProvider):
    supports_schema = True


def sent_schema(provider):
    return provider.last_call.kwargs["response_format"]["json_schema"]["schema"]


@pytest.mark.parametrize("kind", [MockProvider, Constrained])
@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        (Invoice, 'Sure:\n```json\n{"total": 3,}\n```', Invoice(total=3)),
        (list[Invoice], '[{"total": 3}]', [Invoice(total=3)]),
        (Invoice | None, "null", None),
        (Dated, '{"day": "2021-05-01"}', Dated(day=datetime.date(2021, 5, 1))),
        (Point, '{"x": 1}', Point(1)),
        (Literal["yes", "no"], '"no"', "no"),
        (TypeAdapter(tuple[int, int]), "[1, 2]", (1, 2)),
        ({"type": "object", "required": ["a"]}, '{"a": 1}', {"a": 1}),
        ({}, "{}", {}),
        (None, "[1, 2]", [1, 2]),
    ],
)
async def test_the_value_has_the_schemas_type(kind, schema, text, value):
    result = await structured(kind(text), "Read it", schema)
    assert result.value == value
    assert result.metadata == {
        "termination_reason": "natural",
        "parse_attempts": 1,
        "repair_attempts": 0,
        "validated": schema is not None,
    }


async def test_the_schema_is_always_in_the_prompt_and_constrains_a_provider_that_can():
    schema = {**Invoice.model_json_schema(), "properties": {"total": {"type": "integer"}}}
    for provider in (plain := MockProvider('{"total": 3}'), able := Constrained('{"total": 3}')):
        await structured(provider, "Read it", Invoice)
        [message] = provider.last_call.messages
        assert message["content"].startswith("Read it")
        assert json.dumps(schema) in message["content"]
    assert plain.last_call.kwargs == {}
    assert able.last_call.kwargs["response_format"] == {
        "type": "json_schema",
        "json_schema": {"name": "Invoice", "schema": schema},
    }


@pytest.mark.parametrize(
    ("schema", "data", "value"),
    [
        (list[Invoice], {"value": [{"total": 3}]}, [Invoice(total=3)]),
        (Node, {"children": [{}]}, Node(children=[Node()])),
        ({"type": "integer", "title": "a b/c"}, {"value": 3}, 3),
    ],
)
async def test_a_vendor_is_always_given_an_object_at_the_top_level(schema, data, value):
    provider = Constrained(json.dumps(data))
    assert (await structured(provider, "?", schema)).value == value
    assert sent_schema(provider)["type"] == "object"
    assert provider.last_call.kwargs["response_format"]["json_schema"]["name"].isidentifier()
    jsonschema.validate(data, sent_schema(provider))


async def test_a_schema_that_cannot_be_nested_goes_in_the_prompt_alone():
    provider = Constrained("[[], [[]]]")
    result = await structured(provider, "?", {"type": "array", "items": {"$ref": "#"}})
    assert (result.value, provider.last_call.kwargs) == ([[], [[]]], {})


@pytest.mark.parametrize(
    "schema", [Invoice, {"type": "object", "properties": {"total": {"type": "integer"}}}]
)
async def test_what_is_wrong_goes_back_to_the_model(schema):
    provider = Constrained(["", '{"total": "many"}', '{"total": 3}'])
    result = await structured(provider, "?", schema)
    *_, first, rejected, second = (each["content"] for each in provider.last_call.messages)
    assert "no JSON" in first
    assert rejected == '{"total": "many"}'
    assert "total: " in second
    assert "integer" in second
    assert (result.metadata["parse_attempts"], result.metadata["repair_attempts"]) == (3, 2)


async def test_running_out_of_repairs_raises_with_every_reply():
    with pytest.raises(MaxIterationsError, match="total: Field required") as caught:
        await structured(MockProvider(["no", "{}"]), "?", Invoice, max_retries=1)
    error = caught.value
    assert (error.partial, error.metadata["replies"]) == ("{}", ("no", "{}"))
    assert error.cost.llm_calls == 2


async def test_a_cut_reply_is_never_repaired_even_if_it_parses():
    provider = MockProvider(["no", cut("12"), "123"])
    with pytest.raises(PatternError, match="max_tokens") as caught:
        await structured(provider, "?", int)
    assert (caught.value.partial, provider.call_count) == ("12", 2)


async def test_running_out_of_budget_keeps_the_last_reply():
    with pytest.raises(BudgetExhaustedError) as caught:
        await structured(MockProvider("no"), "?", Invoice, max_cost=Budget(llm_calls=1))
    assert caught.value.partial == "no"


@pytest.mark.parametrize("accepts", [None, True, ""])
@pytest.mark.parametrize(
    ("rejects", "told"),
    [
        (False, "a check"),
        ("Too low", "Too low"),
        (ValueError("Odd"), "Odd"),
        (ValueError(), "check"),
    ],
)
async def test_a_validator_accepts_or_rejects_the_typed_value(accepts, rejects, told):
    async def validator(invoice):
        if invoice.total == 1 and isinstance(rejects, Exception):
            raise rejects
        return rejects if invoice.total == 1 else accepts

    provider = MockProvider(['{"total": 1}', '{"total": 2}'])
    assert (await structured(provider, "?", Invoice, validator=validator)).value.total == 2
    assert told in provider.last_call.messages[-1]["content"]


@pytest.mark.parametrize(("validator", "error"), [(len, TypeError), (lambda v: v["x"], KeyError)])
async def test_a_broken_validator_raises_and_keeps_the_reply(validator, error):
    with pytest.raises(error) as caught:
        await structured(MockProvider("{}"), "?", validator=validator)
    assert (caught.value.partial, caught.value.cost.llm_calls) == ("{}", 1)


async def test_the_instruction_joins_any_kind_of_prompt_and_leaves_the_callers_alone():
    provider, image = MockProvider("1"), {"type": "image_url", "image_url": {"url": "data:,"}}
    prompt = [{"role": "user", "content": [image]}]
    await structured(provider, prompt)
    assert [part["type"] for part in provider.last_call.messages[0]["content"]] == [
        "image_url",
        "text",
    ]
    assert prompt == [{"role": "user", "content": [image]}]
    await structured(provider, [*prompt, {"role": "assistant", "content": "A cat"}])
    assert [each["role"] for each in provider.last_call.messages] == ["user", "assistant", "user"]


@pytest.mark.parametrize(
    "bad",
    [
        *({"schema": each} for each in ("Invoice", Invoice(total=1), [Invoice], MockProvider, 5)),
        *({"schema": each} for each in ({"type": "money"}, {"$ref": "other.json"})),
        {"schema": {"name": "string", "age": "integer"}},
        {"schema": {"name": "A", "description": "B", "strict": True, "schema": {"type": "object"}}},
        {"schema": {"pattern": "("}},
        {"schema": {"patternProperties": {r"\p{L}": {}}}},
        {"max_retries": -1},
        {"validator": "yes"},
    ],
    ids=lambda bad: next(iter(bad)),
)
async def test_bad_arguments_are_refused_before_any_call(bad):
    provider = MockProvider("{}")
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        await structured(provider, "?", **bad)
    assert provider.call_count == 0


@pytest.mark.parametrize("digits", ["-12345678901234567.89", "0.123456789012345678901"])
async def test_a_decimal_never_loses_digits(digits):
    @dataclasses.dataclass
    class Line:
        amount: Decimal

    class Bill(BaseModel):
        lines: dict[str, list[Line]]

    form = '{"lines": {"a": [{"amount": 19.99}, {"amount": N}]}}'
    provider = MockProvider([form.replace("N", digits), form.replace("N", f'"{digits}"')])
    result = await structured(provider, "?", Bill)
    assert result.value.lines["a"] == [Line(Decimal("19.99")), Line(Decimal(digits))]
    assert "as a string" in provider.last_call.messages[-1]["content"]
    assert (await structured(MockProvider(digits), "?", float)).value == float(digits)


async def test_an_object_with_none_of_the_fields_goes_back():
    provider = MockProvider(['{"properties": {"children": [{}], "x": 1}}', '{"children": [{}]}'])
    assert (await structured(provider, "?", Node)).value == Node(children=[Node()])
    assert (await structured(MockProvider("{}"), "?", Node)).value == Node()


@pytest.mark.parametrize(
    ("rule", "bad", "good"),
    [
        ({"pattern": r"^\p{L}+$"}, "a1", "\u00e9a"),
        ({"pattern": "^(?!a)"}, "a", "b"),
        ({"multipleOf": 0.01}, 19.995, 19.99),
    ],
)
async def test_patterns_and_multiples_mean_what_json_schema_says(rule, bad, good):
    schema = {"$schema": "http://json-schema.org/draft-07/schema#", "items": {"$ref": "#"}, **rule}
    provider = MockProvider([json.dumps([bad]), json.dumps([good])])
    assert (await structured(provider, "?", schema)).value == [good]


async def test_a_default_of_infinity_is_kept_but_not_sent():
    class Limits(BaseModel):
        most: float = math.inf
        span: tuple[float, float] = (0, math.inf)

    provider = Constrained("{}")
    assert (await structured(provider, "?", Limits)).value.most == math.inf
    assert "Infinity" not in json.dumps(sent_schema(provider))
