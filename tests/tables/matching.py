"""Made-up products, and a model that knows which of them are the same."""

import json
import random
import string
from pathlib import Path

import executionkit as ek

# It gives each of a few words a fixed random vector, so that no test needs the real model.
TINY_MODEL = Path(__file__).parents[1] / "data" / "sentence-model"


def read_prompt(text):
    """The row, and then each candidate, as dicts."""
    lines = [each.partition(" ") for each in text.splitlines()]
    assert [mark for mark, _, _ in lines] == ["[row]", *(f"[{n}]" for n in range(1, len(lines)))]
    return [json.loads(cells) for _, _, cells in lines]


def shown_in(model):
    return [read_prompt(call.messages[-1]["content"]) for call in model.calls]


def first_cell(row):
    return next(iter(row.values()))


def answer(text, is_match):
    row, *others = map(first_cell, read_prompt(text))
    return json.dumps({"matches": [n for n, each in enumerate(others, 1) if is_match(row, each)]})


def same_code(one, other):
    return one.lower().split()[-1:] == other.lower().split()[-1:]


def model_of(is_match=same_code, **options):
    return ek.MockProvider([lambda sent: answer(sent[-1]["content"], is_match)], **options)


def codes(count, seed=0):
    draw = random.Random(seed)
    return ["".join(draw.choices(string.ascii_lowercase, k=8)) for _ in range(count)]


def named(*names):
    return [{"name": each} for each in names]


def shops(count):
    """Row n of one is row n of the other, which ends with the same code."""
    left = named(*(f"lamp {each}" for each in codes(count)))
    return left, named(*(f"Desk lamp {each.upper()}" for each in codes(count)))
