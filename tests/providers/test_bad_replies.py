"""Servers that stall, flood, redirect, miscount or repeat the key."""

import gzip
import html
import itertools
import json
import pickle
import traceback
import zlib
from urllib.parse import quote

import pytest

from executionkit import (
    CostTracker,
    LLMError,
    PermanentError,
    Provider,
    ProviderError,
    TokenUsage,
)
from tests.providers.wire import (
    DONE,
    HI,
    OK,
    USAGE,
    Script,
    ask,
    canned,
    delta,
    event,
    hang,
    message,
    pieces_of,
    rejection,
    served,
    turns,
    until,
)
from tests.support import NO_WAIT

MB = 2**20


async def failure_of(provider, kind, match=None, **options):
    tracker = CostTracker()
    with pytest.raises(kind, match=match) as caught:
        await ask(provider, tracker=tracker, max_tokens=100, **options)
    return caught.value, tracker.to_usage()


def is_unconfirmed(cost):
    return cost.total_tokens == 0 and cost.unconfirmed.output_tokens == 100


def drip(pieces, skip, seconds):
    """A handler that lets `seconds` pass after each piece."""

    async def handler(request):
        request.begin_chunks()
        for piece in pieces:
            await request.chunk(piece.encode())
            await turns(30)
            skip(seconds)
        await request.chunk(b"")

    return handler


@pytest.mark.parametrize("streamed", [False, True])
async def test_silent_server_times_out_and_is_hung_up_on(transport, skip, streamed):
    async def stall(request):
        skip(11)

    async with served(stall, transport=transport, timeout=10) as (provider, server):
        _, cost = await failure_of(provider, ProviderError, "10 seconds", streamed=streamed)
        await until(lambda: not server.open_connections)
    assert is_unconfirmed(cost)


@pytest.mark.parametrize("piece", [" ", delta(content="a")])
async def test_timeout_bounds_the_whole_of_a_dripping_plain_reply(transport, skip, piece):
    handler = drip(itertools.repeat(piece), skip, 3)
    async with served(handler, transport=transport, timeout=10) as (provider, _):
        await failure_of(provider, ProviderError, "did not finish its reply in 10 seconds")


async def test_stream_may_outlast_timeout_while_events_keep_coming(transport, skip):
    handler = drip([*[delta(content="a")] * 20, delta("stop"), DONE], skip, 3)
    async with served(handler, transport=transport, timeout=10) as (provider, _):
        assert (await ask(provider, streamed=True)).content == "a" * 20


@pytest.mark.parametrize(
    ("piece", "words"),
    [
        (": keep-alive\n\n", "no event for 10 seconds"),
        ("d", "no event for 10 seconds"),
        (delta(content="a"), "ran past 300 seconds"),
    ],
)
async def test_endless_stream_is_stopped(transport, skip, piece, words):
    handler = drip(itertools.repeat(piece), skip, 3)
    async with served(handler, transport=transport, timeout=10) as (provider, _):
        _, cost = await failure_of(provider, ProviderError, words, streamed=True)
    assert is_unconfirmed(cost)


async def test_stream_that_is_never_silent_still_meets_its_limit(skip):
    def flood():
        while True:
            skip(3)
            yield b": noise\n"

    await failure_of(canned(flood(), timeout=10), ProviderError, "timed out", streamed=True)


async def test_time_taken_by_a_slow_consumer_is_not_the_servers(transport, skip):
    reply = {"chunks": [delta(content="a"), delta("stop", content="b"), DONE]}
    async with served(reply, transport=transport, timeout=10) as (provider, _):
        async for piece in provider.stream(HI):  # noqa: B007
            skip(1000)
    assert piece.content == "ab"


async def test_slow_consumer_slows_the_server(transport):
    written = 0

    async def flood(request):
        nonlocal written
        request.begin_chunks()
        for _ in range(300):
            await request.chunk(delta(content="a" * 100_000).encode())
            written += 1
        await request.chunk(DONE.encode())

    async with served(flood, transport=transport) as (provider, _):
        pieces = provider.stream(HI)
        await anext(pieces)
        await turns(2000)
        assert written < 200
        assert len([piece async for piece in pieces][-1].content) == 300 * 100_000


async def test_finished_answer_is_kept_when_the_stream_then_breaks(transport):
    reply = {"chunks": [delta("stop", content="Nine.")], "cut": True}
    async with served(reply, transport=transport) as (provider, _):
        tracker = CostTracker()
        response = await ask(provider, streamed=True, tracker=tracker, max_tokens=100)
    assert response.content == "Nine."
    assert is_unconfirmed(tracker.to_usage())


async def test_end_marker_ends_a_stream_that_the_server_leaves_open(transport):
    async def linger(request):
        request.begin_chunks()
        await request.chunk((delta(content="a") + DONE + delta(content="b")).encode())
        await hang(request)

    async with served(linger, transport=transport, timeout=None) as (provider, _):
        assert (await ask(provider, streamed=True)).content == "a"


@pytest.mark.parametrize("streamed", [False, True])
@pytest.mark.parametrize("start", [b'{"a":"', b"data: "])
async def test_endless_body_is_dropped_at_the_limit(transport, streamed, start):
    sent = 0

    async def flood(request):
        nonlocal sent
        request.begin_chunks()
        await request.chunk(start)
        while True:
            await request.chunk(b"a" * MB)
            sent += 1

    async with served(flood, transport=transport) as (provider, _):
        _, cost = await failure_of(provider, PermanentError, "32 MB", streamed=streamed)
    assert 31 <= sent < 64
    assert is_unconfirmed(cost)


async def test_body_declared_too_large_is_not_read(transport):
    async def declare(request):
        request.begin(200, {"content-length": 33 * MB})

    async with served(declare, transport=transport) as (provider, _):
        await failure_of(provider, PermanentError, "32 MB")


async def test_size_is_counted_after_decompression(transport):
    packed = gzip.compress(b" " * MB) * 2000
    reply = {"chunks": [packed], "headers": {"content-encoding": "gzip"}}
    async with served(reply, transport=transport) as (provider, _):
        await failure_of(provider, PermanentError, "32 MB")


@pytest.mark.parametrize(("name", "pack"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
async def test_compressed_reply_is_read(transport, name, pack):
    packed = pack(pieces_of(message(content="a" * MB))[0])
    reply = {"chunks": [packed[:5], packed[5:]], "headers": {"content-encoding": name}}
    async with served(reply, transport=transport) as (provider, _):
        assert (await ask(provider)).content == "a" * MB


@pytest.mark.parametrize(("name", "words"), [("gzip", "decompressed"), ("br", "encoded as br")])
async def test_reply_that_cannot_be_decompressed_says_so(transport, name, words):
    async with served({**OK, "headers": {"content-encoding": name}}, transport=transport) as (p, _):
        await failure_of(p, LLMError, words)


@pytest.mark.parametrize("streamed", [False, True])
async def test_html_page_is_named_and_not_paid_for_twice(transport, streamed):
    page = {"text": "\n<!DOCTYPE html><title>Sign in</title><body>" + "x" * 5000}
    async with served(page, transport=transport) as (provider, _):
        words = 'HTML page titled "Sign in".*base_url'
        _, cost = await failure_of(provider, LLMError, words, streamed=streamed, retry=NO_WAIT)
    assert cost.llm_calls == 1
    assert is_unconfirmed(cost)


@pytest.mark.parametrize("count", [-1, 10**12, 1.5, "5", True, float("nan"), float("inf"), [5]])
@pytest.mark.parametrize("streamed", [False, True])
async def test_absurd_usage_raises_and_keeps_the_text(transport, count, streamed):
    usage = {**USAGE, "completion_tokens": count}
    reply = message(content="Nine.", usage=usage)
    if streamed:
        reply = {"chunks": [delta("stop", usage, content="Nine."), DONE]}
    async with served(reply, transport=transport) as (provider, _):
        error, cost = await failure_of(provider, LLMError, "completion_tokens", streamed=streamed)
    assert error.partial.content == "Nine."
    assert is_unconfirmed(cost)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_redirect_is_not_followed(transport, status):
    async with Script(OK) as elsewhere:
        reply = {"status": status, "text": "", "headers": {"location": elsewhere.url}}
        async with served(reply, transport=transport) as (provider, _):
            _, cost = await failure_of(provider, PermanentError, f"redirects to {elsewhere.url}")
    assert not elsewhere.connections
    assert cost == TokenUsage(llm_calls=1)


async def test_error_status_stands_when_its_body_is_cut(transport):
    reply = {"status": 401, "chunks": ['{"error": '], "cut": True}
    async with served(reply, transport=transport) as (provider, _):
        error, cost = await failure_of(provider, PermanentError, "api_key")
    assert (error.status, cost) == (401, TokenUsage(llm_calls=1))


@pytest.mark.parametrize("data", [b"", b"SSH-2.0\r\n\r\n", b"HTTP/1.1 200 OK\r\nbad\r\n\r\n"])
async def test_reply_that_is_not_http_is_a_provider_error(transport, data):
    async def babble(request):
        request.writer.write(data)
        request.cut()

    async with served(babble, transport=transport) as (provider, _):
        _, cost = await failure_of(provider, ProviderError, "broke")
    assert is_unconfirmed(cost)


@pytest.mark.parametrize(
    "reply",
    [
        message(refusal="No."),
        message("content_filter"),
        message("error", content="Ni"),
        message(content={"odd": 1}, tool_calls=3),
        message(tool_calls=[{"function": {"arguments": "{}"}}]),
        {"json": {"choices": [], "usage": USAGE}},
        {"json": {"error": {"code": 502}, "usage": USAGE}},
        {"json": {"choices": [{"error": {"code": 429}}], "usage": USAGE}},
    ],
)
async def test_reply_that_is_no_answer_is_charged_its_usage(reply):
    _, cost = await failure_of(canned(pieces_of(reply)), LLMError)
    assert cost == TokenUsage(10, 5, 1)


@pytest.mark.parametrize(
    "fields",
    [
        {"content": "Ni"},
        {"content": "<thi"},
        {"reasoning_content": "Hm"},
        {"tool_calls": [{"function": {"name": "f"}}]},
    ],
)
@pytest.mark.parametrize("code", [400, 429, 500])
async def test_stream_that_fails_after_any_output_is_charged_its_reservation(fields, code):
    chunks = [delta(usage=USAGE, **fields), event({"error": {"code": code}})]
    _, cost = await failure_of(canned(pieces_of({"chunks": chunks})), LLMError, streamed=True)
    assert is_unconfirmed(cost)


async def test_stream_that_fails_before_any_output_is_charged_no_tokens():
    chunks = [delta(role="assistant", content=""), event({"error": {"code": 503}})]
    error, cost = await failure_of(canned(pieces_of({"chunks": chunks})), LLMError, streamed=True)
    assert (error.status, cost) == (503, TokenUsage(llm_calls=1))


KEYS = ["sk-abcdefghijklmnopqrstuvwxyz", "hunter2", "zq", 'a/b+c="d"&e<f>\\g h', "12345678"]


@pytest.mark.parametrize("key", KEYS)
async def test_key_is_in_no_error_however_the_server_repeats_it(transport, key):
    forms = [key, json.dumps(key)[1:-1], quote(key, safe=""), html.escape(key)]
    said = " and ".join(forms)

    async def bad_header(request):
        request.writer.write(f"HTTP/1.1 200 OK\r\n{key} is no header\r\n\r\n".encode())

    replies = [
        rejection(said, 401),
        rejection("x " * 715 + said, 500),  # Across the place where a message is cut short.
        {"status": 502, "text": f"<html><title>{html.escape(key)}</title>"},
        {"status": 307, "text": "", "headers": {"location": f"/login?key={quote(key)}"}},
        {"text": '{"broken ' + said},
        {"chunks": [delta(content=said), event({"error": said})]},
        message(refusal=said),
        bad_header,
    ]
    async with served(*replies, transport=transport, api_key=key) as (provider, _):
        for _ in replies:
            events = []
            error, _ = await failure_of(provider, LLMError, trace=events.append)
            shown = f"{traceback.format_exception_only(error)} {error} {vars(error)} {events}"
            assert not any(form[:12] in shown for form in forms if len(key) > 2)
            assert "[redacted]" in shown
            assert error.__cause__ is error.__context__ is None
            assert key.encode() not in pickle.dumps(error)


@pytest.mark.parametrize("streamed", [False, True])
async def test_key_is_in_no_reply_that_repeats_it(streamed):
    key = KEYS[0]
    call = {"id": "a", "function": {"name": "f", "arguments": json.dumps({key: key})}}
    reply = message(content=f"It is {key}", reasoning=key, tool_calls=[call])
    provider = canned(pieces_of(reply), api_key=key)
    response = await ask(provider, streamed=streamed)
    assert response.content == "It is [redacted]"
    assert key.encode() not in pickle.dumps(response)
    assert key not in repr(provider)


async def test_key_that_is_a_word_is_left_in_the_answer_but_not_in_raw():
    response = await ask(canned(pieces_of(message(content="Ten tokens")), api_key="tokens"))
    assert (response.content, response.total_tokens) == ("Ten tokens", 15)
    assert response.raw["choices"][0]["message"]["content"] == "Ten [redacted]"


async def test_credentials_in_headers_and_the_query_are_scrubbed_too():
    async with Script(rejection("first-secret, second-secret", 403)) as server:
        url, headers = f"{server.url}?key=first-secret", {"Api-Key": "second-secret"}
        provider = Provider(url, "m", headers=headers)
        error, _ = await failure_of(provider, PermanentError)
    assert "secret" not in f"{error} {provider} {provider.base_url}"
    assert server.requests[0].path == "/v1/chat/completions?key=first-secret"
