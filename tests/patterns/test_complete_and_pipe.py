import functools

import pydantic
import pytest

from executionkit import (
    Budget,
    BudgetExhaustedError,
    MockProvider,
    PatternError,
    PatternResult,
    TokenUsage,
    complete,
    consensus,
    pipe,
    system_message,
    user_message,
)


def echo():
    return MockProvider([lambda messages: messages[-1]["content"] + "!"])


async def plain_step(provider, prompt):
    return await complete(provider, prompt)


async def test_complete_sends_one_system_message_first():
    provider, prompt = echo(), [system_message("Rhyme."), user_message("q")]
    assert (await complete(provider, "q", system="Be brief.")).value == "q!"
    await complete(provider, prompt, system="Be brief.")
    firsts = [call.messages[0]["content"] for call in provider.calls]
    assert firsts == ["Be brief.", "Be brief.\n\nRhyme."]
    assert prompt[0] == system_message("Rhyme.")


async def test_complete_refuses_a_cut_reply_and_holds_its_text():
    with pytest.raises(PatternError, match="Raise max_tokens") as caught:
        await complete(MockProvider(["a b c"]), "q", max_tokens=2)
    assert (caught.value.partial, caught.value.cost) == ("a b ", TokenUsage(1, 2, 1))


@pytest.mark.parametrize(
    ("prompt", "error"), [(" ", ValueError), (None, TypeError), (5, TypeError)]
)
async def test_a_prompt_must_be_text_or_messages(prompt, error):
    with pytest.raises(error, match="prompt"):
        await complete(echo(), prompt)


async def test_each_value_is_the_next_prompt():
    result = await pipe(echo(), "q", complete, functools.partial(consensus, num_samples=3))
    assert (result.value, result.score, result.metadata["answer"]) == ("q!!", 1, "q!!")
    assert [cost.llm_calls for cost in result.metadata["step_costs"]] == [1, 3]
    assert sum(result.metadata["step_costs"], TokenUsage()) == result.cost
    assert result.metadata["step_count"] == len(result.metadata["step_metadata"]) == 2


async def test_no_steps_give_the_prompt():
    result = await pipe(echo(), "q")
    assert (result.value, result.cost, result.metadata["step_count"]) == ("q", TokenUsage(), 0)


@pytest.mark.parametrize("name", ["max_cost", "max_budget"])
async def test_one_budget_covers_steps_that_take_none(name):
    with pytest.raises(BudgetExhaustedError) as caught:
        await pipe(echo(), "q", plain_step, consensus, **{name: Budget(llm_calls=3)})
    assert [each.value for each in caught.value.partial] == ["q!"]
    assert caught.value.metadata["inner_partials"][0].metadata["votes"] == {"q!!": 2}
    assert caught.value.cost.llm_calls == 3


async def test_a_structured_value_passes_on_as_json():
    class Port(pydantic.BaseModel):
        name: str

    async def ports(provider, prompt):
        return PatternResult({"best": Port(name="Öban"), "open": True})

    assert (await pipe(echo(), "q", ports, complete)).value == (
        '{"best": {"name": "Öban"}, "open": true}!'
    )


async def test_shared_arguments_reach_the_steps_that_take_them():
    provider, cool = echo(), functools.partial(complete, temperature=0.1)
    await pipe(provider, "q", plain_step, consensus, cool, num_samples=2, temperature=0.5)
    assert [call.temperature for call in provider.calls] == [None, 0.5, 0.5, 0.1]


async def test_pipes_nest_and_pass_shared_arguments_down():
    def inner(provider, prompt, **shared):
        return pipe(provider, prompt, complete, complete, **shared)

    provider = echo()
    result = await pipe(provider, "q", consensus, inner, num_samples=2, max_tokens=7)
    assert (result.value, result.cost.llm_calls) == ("q!!!", 4)
    assert {call.max_tokens for call in provider.calls} == {7}
    with pytest.raises(TypeError, match="num_sample="):
        await pipe(provider, "q", inner, num_sample=2)


async def needs_more(provider, prompt, schema): ...


@pytest.mark.parametrize(
    ("steps", "options", "words"),
    [
        ([complete, consensus], {"num_sample": 3}, "No step of the pipe takes num_sample="),
        ([complete, "refine"], {}, "Step 2 must be a function"),
        ([complete, needs_more], {}, "Step 2 .* 'schema'"),
        ([complete], {"max_cost": Budget(), "max_budget": Budget()}, "only one"),
    ],
)
async def test_a_bad_step_or_argument_is_refused_before_any_call(steps, options, words):
    provider = echo()
    with pytest.raises(TypeError, match=words):
        await pipe(provider, "q", *steps, **options)
    assert provider.call_count == 0


async def test_a_step_must_give_a_result_that_can_be_a_prompt():
    with pytest.raises(TypeError, match="must return a PatternResult, not str"):
        await pipe(echo(), "q", lambda provider, prompt: prompt)
    with pytest.raises(PatternError, match="Step 1 gave empty text"):
        await pipe(MockProvider(), "q", complete, complete)
