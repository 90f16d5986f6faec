import asyncio
import json
from functools import partial

import pytest

from executionkit import (
    Budget,
    BudgetExhaustedError,
    MockProvider,
    PatternError,
    PermanentError,
    best_of,
    structured,
)
from tests.support import Held, cut, reply, settle


async def by_length(text, provider):
    return len(text) / 10


async def test_the_best_sample_wins_and_a_tie_goes_to_the_lowest_numbered():
    provider = Held()
    task = asyncio.create_task(best_of(provider, "?", evaluator=by_length, num_samples=3))
    for index, text in (2, "ccc"), (1, "bbb"), (0, "a"):
        await provider.release(reply(text), index)
    result = await task
    assert (result.value, result.score) == ("bbb", 0.3)
    assert result.metadata == {
        "termination_reason": "natural",
        "samples": ("a", "bbb", "ccc"),
        "scores": (0.1, 0.3, 0.3),
        "best_index": 1,
        "failed_samples": 0,
    }


@pytest.mark.parametrize(
    ("target", "calls", "reason"), [(0.3, 3, "target_reached"), (1, 5, "natural")]
)
async def test_no_sample_is_drawn_after_one_reaches_the_target(target, calls, reason):
    provider = MockProvider(["a", "", "ccc", "b"])
    result = await best_of(provider, "?", evaluator=by_length, target_score=target)
    assert (result.value, provider.call_count) == ("ccc", calls)
    assert result.metadata["termination_reason"] == reason


async def test_no_more_than_max_concurrency_samples_are_in_flight():
    provider = Held()
    run = best_of(provider, "?", evaluator=by_length, num_samples=3, max_concurrency=2)
    task = asyncio.create_task(run)
    await settle()
    assert len(provider.sent) == 2
    for _ in range(3):
        await provider.release()
    assert (await task).cost.llm_calls == 3


async def test_cut_empty_and_failed_samples_cannot_win():
    provider = MockProvider([cut("long cut"), "     ", PermanentError, "a"])
    result = await best_of(provider, "?", evaluator=by_length, num_samples=4)
    assert (result.value, result.metadata["scores"]) == ("a", (None, None, 0.1))
    assert result.metadata["failed_samples"] == 1


@pytest.mark.parametrize(
    ("script", "error", "why"),
    [
        (cut(), PatternError, "max_tokens"),
        ("", PatternError, "empty"),
        (PermanentError("x"), PermanentError, "x"),
    ],
)
async def test_with_nothing_to_score_it_raises(script, error, why):
    with pytest.raises(error, match=why):
        await best_of(MockProvider([script]), "?", evaluator=by_length)


async def test_the_default_judge_sees_a_typed_sample_as_json_and_the_value_keeps_its_type():
    provider = MockProvider(["[1]", "Score: 3", "[2]", "Score: 8"])
    sampler = partial(structured, schema=tuple[int])
    result = await best_of(provider, "Pick", sampler=sampler, num_samples=2, max_concurrency=1)
    assert (result.value, result.score, result.cost.llm_calls) == ((2,), 0.8, 4)
    assert json.loads(provider.last_call.messages[1]["content"]) == {"task": "Pick", "draft": "[2]"}


@pytest.mark.parametrize(
    ("max_cost", "error"),
    [(None, PatternError), *((Budget(llm_calls=n), BudgetExhaustedError) for n in (2, 3))],
)
async def test_an_error_keeps_the_best_so_far_and_every_sample(max_cost, error):
    provider = MockProvider(["a", "Score: 3", "b", "Nice", "Very nice"])
    with pytest.raises(error) as caught:
        await best_of(provider, "?", max_concurrency=1, max_cost=max_cost)
    assert caught.value.partial.value == "a"
    assert caught.value.partial.metadata["samples"] == ("a", "b")[: provider.call_count - 1]


@pytest.mark.parametrize(
    "bad",
    [{"target_score": 9}, {"num_samples": 0}, {"evaluator": 1}, {"max_concurrency": 0}],
    ids=str,
)
async def test_bad_arguments_are_refused_before_any_call(bad):
    provider = MockProvider("a")
    with pytest.raises((TypeError, ValueError), match=next(iter(bad))):
        await best_of(provider, "?", **bad)
    assert provider.call_count == 0
