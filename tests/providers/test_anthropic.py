"""What `AnthropicProvider` makes of OpenAI-style requests, and of its own API's replies."""

import pytest

from executionkit import (
    CostTracker,
    LLMResponse,
    PermanentError,
    ProviderError,
    RefusalError,
    TokenUsage,
    ToolCall,
    assistant_message,
    react_loop,
    stream,
    system_message,
    tool_message,
    user_message,
)
from tests.providers.wire import CASES, HI, answer_to, ask, claude, event, served

START = event(
    {"type": "message_start", "message": {"usage": {"input_tokens": 9, "output_tokens": 1}}}
)
STOP = event({"type": "message_stop"})


def text(words):
    return {"type": "text", "text": words}


def block(kind, **fields):
    name = "content_block" if kind == "start" else "delta"
    return event({"type": f"content_block_{kind}", "index": 0, name: fields})


def finish(reason="end_turn", **usage):
    return event({"type": "message_delta", "delta": {"stop_reason": reason}, "usage": usage})


def get_tide(port: str) -> str:
    """The next high tide."""
    return f"Noon at {port}."


async def sent_for(messages=HI, **options):
    async with served(claude(), api="anthropic") as (provider, server):
        await ask(provider, messages, **options)
    return server.requests[0].json


async def test_request_is_in_the_messages_api(transport):
    options = {"api": "anthropic", "api_key": "sk-1", "transport": transport}
    async with served(claude(text("a"), text("b")), **options) as (provider, server):
        response = await ask(provider, [system_message("Be brief."), user_message("Hi")])
    [request] = server.requests
    assert (request.path, response.content) == ("/v1/messages", "ab")
    assert request.headers["x-api-key"] == "sk-1"
    assert request.headers["anthropic-version"] == "2023-06-01"
    assert request.json == {
        "model": "test-model",
        "system": [text("Be brief.")],
        "messages": [{"role": "user", "content": [text("Hi")]}],
        "max_tokens": 4096,
        "stream": False,
    }


async def test_empty_messages_are_left_out_and_their_neighbours_joined():
    sent = await sent_for([user_message("a"), assistant_message(" "), user_message("b")])
    assert sent["messages"] == [{"role": "user", "content": [text("a"), text("b")]}]


async def test_images_and_files_are_translated():
    mark = {"cache_control": {"type": "ephemeral"}}
    parts = [
        {"type": "image_url", "image_url": {"url": "data:image/png;base64,AA"}, **mark},
        {"type": "image_url", "image_url": "https://example.com/a.png"},
        {"type": "file", "file": {"file_data": "data:application/pdf;base64,AA"}},
    ]
    inline = {"type": "base64", "data": "AA"}
    assert (await sent_for([user_message(parts)]))["messages"][0]["content"] == [
        {"type": "image", "source": {**inline, "media_type": "image/png"}, **mark},
        {"type": "image", "source": {"type": "url", "url": "https://example.com/a.png"}},
        {"type": "document", "source": {**inline, "media_type": "application/pdf"}},
    ]


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (user_message([{"type": "image_url", "image_url": {"url": "cat.png"}}]), "base64"),
        (user_message([{"type": "image_url"}]), "Message 0 .*image_url"),
        ({"role": "user", "content": 7}, "text or parts"),
        ({"role": "tool", "content": "9"}, "need an id"),
    ],
)
async def test_message_that_cannot_be_translated_is_refused_unsent(message, words):
    tracker = CostTracker()
    with pytest.raises((TypeError, ValueError), match=words):
        await sent_for([message], tracker=tracker)
    assert tracker.to_usage() == TokenUsage()


@pytest.mark.parametrize(
    ("given", "sent"),
    [
        ({"stop": "x"}, {"stop_sequences": ["x"]}),
        ({"user": "u"}, {"metadata": {"user_id": "u"}}),
        ({"tool_choice": "required"}, {"tool_choice": {"type": "any"}}),
        (
            {"tool_choice": {"type": "function", "function": {"name": "f"}}},
            {"tool_choice": {"type": "tool", "name": "f"}},
        ),
        (
            {"parallel_tool_calls": False},
            {"tool_choice": {"type": "auto", "disable_parallel_tool_use": True}},
        ),
        ({"tools": [{"type": "bash", "name": "b"}]}, {"tools": [{"type": "bash", "name": "b"}]}),
    ],
)
async def test_fields_are_renamed(given, sent):
    tools = {"tools": [{"type": "bash", "name": "a"}]}
    assert await sent_for(**{**tools, **given}) == {**await sent_for(**tools), **sent}


async def test_tool_choice_is_left_out_when_there_are_no_tools():
    assert await sent_for(tool_choice="required") == await sent_for()


async def test_schema_is_sent_without_the_constraints_that_the_api_rejects():
    async def sent(schema, **spec):
        shape = {"type": "json_schema", "json_schema": {"name": "A", "schema": schema, **spec}}
        body = await sent_for(response_format=shape, output_config={"effort": "low"})
        assert "response_format" not in body
        assert body["output_config"]["effort"] == "low"
        return body["output_config"].get("format", {}).get("schema")

    day = {"type": "string", "format": "date"}
    items = {"oneOf": [{"type": "integer", "minimum": 1}, day]}
    schema = {"type": "object", "properties": {"minimum": {"type": "array", "items": items}}}
    items = {"anyOf": [{"type": "integer"}, day]}
    assert await sent(schema) == {
        "type": "object",
        "properties": {"minimum": {"type": "array", "items": items}},
        "additionalProperties": False,
    }
    assert await sent({"type": "object"}) is None  # Closed, it could only ever be empty.
    assert await sent(schema, strict=True) == schema


async def test_thinking_goes_back_unaltered_and_a_rounds_results_share_a_turn(transport):
    [case] = [each for each in CASES if each["name"] == "anthropic-stream-thinking-and-tools"]
    replies = *case["replies"], claude(text("Noon."))
    async with (
        served(*replies, api="anthropic", transport=transport) as (provider, server),
        stream(react_loop(provider, "When?", [get_tide])) as run,
    ):
        assert [piece async for piece in run.text()] == ["Let me look.", "Noon."]
    body = server.requests[1].json
    _, asked, answered = (turn["content"] for turn in body["messages"])
    thought = {"type": "thinking", "thinking": "Two ports, two calls.", "signature": "c2lnLW9uZQ=="}
    use = {"type": "tool_use", "id": "toolu_a1", "name": "get_tide", "input": {"port": "Oban"}}
    assert asked[:3] == [thought, text("Let me look."), use]
    assert [(each["tool_use_id"], each["content"]) for each in answered] == [
        ("toolu_a1", [text("Noon at Oban.")]),
        ("toolu_b2", [text("Noon at Wick.")]),
    ]
    assert body["tools"][0]["input_schema"]["required"] == ["port"]


async def test_redacted_thinking_goes_back_and_unsigned_thinking_does_not():
    sealed = {"type": "redacted_thinking", "data": "b3BhcXVl"}
    reply = claude({"type": "thinking", "thinking": "Hm"}, sealed, text("a"))
    response = await answer_to(reply, "anthropic")
    sent = await sent_for([*HI, assistant_message(response), *HI])
    assert sent["messages"][1]["content"] == [sealed, text("a")]


async def test_another_vendors_turn_is_sent_without_its_echo_or_its_odd_ids():
    call = ToolCall("functions.f:0", "f", {}, echo={"extra_content": {}})
    turn = assistant_message(LLMResponse("", [call], echo={"reasoning_content": "Hm"}))
    sent = await sent_for([*HI, turn, user_message("Go on."), tool_message(call.id, "")])
    _, asked, answered = sent["messages"]
    safe = asked["content"][0]["id"]
    assert safe.isalnum()
    use = {"type": "tool_use", "id": safe, "name": "f", "input": {}}
    assert asked == {"role": "assistant", "content": [use]}
    assert answered["content"] == [{"type": "tool_result", "tool_use_id": safe}, text("Go on.")]


@pytest.mark.parametrize(
    ("reason", "kind"),
    [
        ("refusal", RefusalError),
        ("pause_turn", PermanentError),
        ("schema_enforcement_failed", ProviderError),
        ("some_new_reason", ProviderError),
    ],
)
async def test_unusable_turn_raises_is_charged_and_runs_no_tool(reason, kind):
    reply = claude(text("a"), {"type": "tool_use", "id": "a", "name": "f"}, stop=reason)
    with pytest.raises(kind) as caught:
        await answer_to(reply, "anthropic")
    error = caught.value
    assert (error.partial.content, error.partial.tool_calls) == ("a", ())
    assert error.cost == TokenUsage(10, 5, 1)


async def test_reply_that_filled_the_window_is_cut():
    reply = claude(content="a", stop="model_context_window_exceeded")
    assert (await answer_to(reply, "anthropic")).finish_reason == "length"


async def test_reply_of_another_api_raises():
    with pytest.raises(ProviderError, match="base_url"):
        await answer_to({"json": {"choices": []}}, "anthropic")


@pytest.mark.parametrize(
    ("ending", "tokens"),
    [([STOP], 0), ([finish(), STOP], 0), ([finish(input_tokens=0, output_tokens=7)], 16)],
)
async def test_count_from_the_start_of_a_stream_is_not_taken_for_the_final_one(ending, tokens):
    chunks = [START, block("delta", text="a"), *ending]
    assert (await answer_to({"chunks": chunks}, "anthropic")).total_tokens == tokens


async def test_stream_that_stops_short_raises_and_is_unconfirmed():
    with pytest.raises(ProviderError, match="ended before") as caught:
        await answer_to({"chunks": [START, block("delta", text="a")]}, "anthropic")
    assert caught.value.partial.content == "a"
    assert caught.value.cost.unconfirmed.output_tokens == 4096


async def test_vendors_own_tool_use_is_not_ours_to_run():
    chunks = [block("start", type="server_tool_use"), block("delta", partial_json="{}"), finish()]
    assert (await answer_to({"chunks": chunks}, "anthropic")).tool_calls == ()


async def test_reference_is_sent_with_nothing_but_its_description():
    ref = {"$ref": "#/$defs/B", "description": "d"}
    fields = {"a": {**ref, "title": "A"}, "b": {"allOf": [ref]}}
    schema = {"type": "object", "properties": fields, "$defs": {"B": {"type": "string"}}}
    sent = await sent_for(
        response_format={"type": "json_schema", "json_schema": {"schema": schema}}
    )
    assert sent["output_config"]["format"]["schema"]["properties"] == {"a": ref, "b": ref}
