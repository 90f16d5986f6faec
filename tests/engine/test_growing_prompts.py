"""The worst case of a request that extends one whose tokens the vendor has reported."""

import contextlib

import anthropic
import openai
import pytest

import executionkit as ek
from executionkit import Budget, BudgetExhaustedError, assistant_message, user_message
from executionkit.integrations.sdk import metered_client
from scripts.benchmarks import long_conversations as long
from scripts.vendors import AnthropicVendor, OpenAIVendor
from tests.files import picture
from tests.support import reply

FIRST = [user_message("word " * 8000)]
LATER = [*FIRST, assistant_message("Ok."), user_message("x" * 1000)]
NO_CACHE = {"min_cache_tokens": 10**9}
PLAIN_PRICE = ek.Price(3, 15)


class Counting:
    """It keeps the input tokens that were reserved for its last call."""

    def __init__(self, *replies, **attributes):
        vars(self).update(attributes)
        self.replies, self.scope = list(replies), ek.scope()

    async def complete(self, messages, **options):
        self.held = self.scope.reserved.input_tokens
        return self.replies.pop(0) if self.replies else reply()

    async def reserved_for(self, messages, **options):
        with self.scope:
            await ek.checked_complete(self, messages, None, None, None, **options)
        return self.held


async def test_an_extension_is_bounded_by_the_reported_count_and_the_new_bytes():
    model = Counting(reply(input_tokens=10_000))
    assert await model.reserved_for(FIRST) > 40_000
    assert 11_000 < await model.reserved_for(LATER) < 12_500
    marked = {"type": "text", "text": FIRST[0]["content"], "cache_control": {"type": "ephemeral"}}
    assert await model.reserved_for([user_message([marked]), *LATER[1:]]) < 12_500


@pytest.mark.parametrize(
    ("messages", "options"),
    [
        ([user_message("Word " * 8000), *LATER[1:]], {}),
        ([ek.system_message("Be brief."), *LATER], {}),
        ([{**FIRST[0], "name": "ada"}, *LATER[1:]], {}),
        (LATER, {"tools": [long.read_log]}),
        (LATER, {"response_format": {"type": "json_object"}}),
        (LATER, {"settings": ek.ModelSettings(reasoning="high")}),
    ],
)
async def test_any_other_request_is_bounded_by_its_bytes(messages, options):
    await (model := Counting(reply(input_tokens=10_000))).reserved_for(FIRST)
    assert await model.reserved_for(messages, **options) > 41_000
    assert await Counting().reserved_for(LATER) > 41_000


@pytest.mark.parametrize(
    ("first", "attributes"),
    [
        (reply(input_tokens=600), {}),
        (ek.LLMResponse("No usage."), {}),
        (reply(input_tokens=10_000), {"model": "openrouter/auto"}),
        (reply(input_tokens=10_000), {"extra_body": {"truncation": "auto"}}),
        (reply(input_tokens=10_000), {"extra_body": {"previous_response_id": "1"}}),
    ],
)
async def test_a_count_that_may_not_hold_again_is_not_used(first, attributes):
    await (model := Counting(first, **attributes)).reserved_for(FIRST)
    assert await model.reserved_for(LATER) > 41_000


async def test_a_count_that_leaves_out_cached_tokens_is_not_used():
    model = Counting(reply(input_tokens=10_000), reply(input_tokens=5000))
    for messages in FIRST, LATER:
        await model.reserved_for(messages)
    assert await model.reserved_for([*LATER, *LATER[1:]]) > 12_000


async def test_a_new_image_is_added_and_a_counted_one_is_not():
    shown = [user_message(["word " * 8000, ek.Image(picture())])]
    profile = ek.ModelProfile(image_tokens=5000)
    await (model := Counting(reply(input_tokens=10_000), profile=profile)).reserved_for(shown)
    later = [*shown, assistant_message("Ok."), user_message([ek.Image(picture())])]
    assert 15_000 < await model.reserved_for(later) < 17_000


@pytest.mark.parametrize("seal", ["short", "long" * 10_000], ids=["short", "long"])
@pytest.mark.parametrize(
    "form",
    [
        lambda s: {"content": [{"type": "thinking", "thinking": "", "signature": s}]},
        lambda s: {"echo_parts": {"parts": [{"type": "reasoning", "encrypted_content": s}]}},
        lambda s: {"extra_content": {"google": {"thought_signature": s}}},
    ],
)
async def test_sealed_reasoning_counts_at_its_reported_size(form, seal):
    usage = {"input_tokens": 10_000, "output_tokens": 7100, "reasoning_tokens": 7000}
    model = Counting(ek.LLMResponse("Ok.", usage=usage, echo=form(seal)))
    await model.reserved_for(FIRST)
    later = [{**assistant_message("Ok."), **form(seal)}, user_message("Go on.")]
    assert 17_000 < await model.reserved_for([*FIRST, *later]) < 18_500
    assert 7000 < await model.reserved_for([user_message("Another start."), *later]) < 7500


def test_a_long_loop_uses_most_of_its_cap():
    vendor = OpenAIVendor(long.model(rounds=1000), **NO_CACHE)
    assert 0.85 <= long.share_of_cap(vendor, PLAIN_PRICE) <= 1


@pytest.mark.parametrize("kind", [OpenAIVendor, AnthropicVendor])
def test_a_cached_loop_uses_most_of_its_cap_if_a_miss_would_be_cheap(kind):
    vendor = kind(long.model(rounds=1000))
    assert 0.85 <= long.share_of_cap(vendor, long.PRICE, max_history_tokens=20_000) <= 1


def test_a_resumed_loop_gets_as_far_as_one_that_was_not_stopped(tmp_path):
    with OpenAIVendor(long.model(), **NO_CACHE) as vendor:
        for rounds in 12, 99:
            with ek.Journal(tmp_path / "journal") as journal:
                provider = long.provider_for(vendor, price=PLAIN_PRICE)
                kit = ek.Kit(provider, max_cost=Budget(usd=1), journal=journal)
                with pytest.raises(ek.PatternError) as e:
                    ek.run_sync(kit.react("Read.", [long.read_log], max_rounds=rounds))
    assert isinstance(e.value, BudgetExhaustedError)
    assert 0.85 <= vendor.usd <= 1


@pytest.mark.parametrize("api", ["chat", "responses", "messages"])
def test_a_long_conversation_on_a_metered_client_uses_most_of_its_cap(api):
    with (AnthropicVendor if api == "messages" else OpenAIVendor)(**NO_CACHE) as vendor:
        cap = ek.scope(Budget(usd=1), trace=lambda event: None)
        options = {"api_key": vendor.api_key, "http_client": metered_client(cap, price=long.PRICE)}
        if api == "messages":
            client = anthropic.Anthropic(base_url=vendor.url.removesuffix("/v1"), **options)
        else:
            client = openai.OpenAI(base_url=vendor.url, **options)
        said = []
        with client, contextlib.suppress(openai.APIStatusError, anthropic.APIStatusError):
            while True:
                said += [user_message("word " * 1600)]
                if api == "responses":
                    client.responses.create(model="small", input=said, max_output_tokens=500)
                else:
                    endpoint = client.messages if api == "messages" else client.chat.completions
                    endpoint.create(model="small", messages=said, max_tokens=500)
                said += [assistant_message("ok")]
    assert 0.85 <= vendor.usd <= 1


async def test_tools_that_the_vendor_loads_later_count_at_their_bytes():
    tools = [{"name": "search", "description": "x" * 9000, "defer_loading": True}]
    await (model := Counting(reply(input_tokens=10_000))).reserved_for(FIRST, tools=tools)
    assert await model.reserved_for(LATER, tools=tools) > 50_000
