"""What the gateway passes on, what it refuses, and what it keeps to itself."""

import asyncio
import gzip
import json
import logging
import re
import urllib.error
import urllib.request

import pytest

from executionkit import Budget, TokenUsage
from scripts.vendors import Disconnect, Failure
from tests import loopback
from tests.gateway.conftest import CHAT, REQUESTS, VENDOR_KEY, point_at
from tests.services import free_port

CHAT_PATH = REQUESTS["chat"][0]


@pytest.fixture
async def client(team, vendors, serve):
    key = team.add()
    serve()
    async with team.client(key) as client:
        yield client


class Upstream(loopback.Server):
    """It keeps each request, and answers as the test says."""

    def __init__(self):
        super().__init__(self.serve)
        self.seen, self.reply = [], lambda request: request.respond(loopback.completion("ok"))

    async def serve(self, request):
        self.seen.append(request)
        await self.reply(request)


@pytest.fixture
async def upstream(team, serve, monkeypatch):
    async with Upstream() as upstream:
        point_at(monkeypatch, upstream.url, upstream.url)
        key = team.add()
        serve()
        async with team.client(key) as upstream.client:
            upstream.key = key
            yield upstream


def last_event(text):
    return json.loads(text.strip().rpartition("data: ")[2])


async def until_settled(team):
    async with asyncio.timeout(60):
        cap = team.ledger.budget("ada", total=Budget())
        while await cap.read_reserved() != TokenUsage():  # noqa: ASYNC110
            await asyncio.sleep(0.01)
    return (await team.ledger.report([]))[0]


async def test_each_key_has_its_own_caps_and_history(team, vendors, client):
    async with team.client(team.add("bob", 0)) as bob:
        for path, body in REQUESTS.values():
            for stream in False, True:
                reply = await client.post(path, json=body | {"stream": stream})
                assert (reply.status_code, "nine" in reply.text) == (200, True)
            refused = await bob.post(path, json=body)
            is_anthropic = path.startswith("/anthropic")
            assert refused.status_code == (429 if is_anthropic else 400)
            assert refused.headers["x-should-retry"] == "false"
            error = refused.json()["error"]
            assert error["type"] == ("billing_error" if is_anthropic else "insufficient_quota")
            assert "`executionkit keys change`. Its day resets at" in error["message"]
        embedded = await client.post("/openai/v1/embeddings", json={"model": "e", "input": "a"})
        assert embedded.json()["data"]
        [row] = await team.ledger.report()
        assert (row["budget"], row["llm_calls"], row["usd"]) == ("ada", 7, vendors.usd)
        assert team.keys("change", "bob", "--usd-per-day", 1).exit_code == 0
        assert (await bob.post(CHAT_PATH, json=CHAT)).is_success


async def test_a_revoked_key_stops_at_once_even_for_a_request_that_was_waiting(team, upstream):
    finish = asyncio.Event()

    async def slowly(request):
        await finish.wait()
        await request.respond(loopback.completion("ok"))

    upstream.reply, large = slowly, CHAT | {"max_tokens": 60_000}
    calls = [asyncio.create_task(upstream.client.post(CHAT_PATH, json=large)) for _ in range(2)]
    await asyncio.wait(calls, timeout=0.5)
    while not upstream.seen:  # noqa: ASYNC110
        await asyncio.sleep(0.01)
    assert team.keys("revoke", "ada").stdout == "Revoked ada.\n"
    assert (await upstream.client.get("/openai/v1/models")).status_code == 401
    finish.set()
    assert sorted(each.status_code for each in await asyncio.gather(*calls)) == [200, 401]
    assert (len(upstream.seen), (await until_settled(team))["unconfirmed_usd"]) == (1, 0)


async def test_fields_and_beta_headers_pass_and_keys_and_other_headers_do_not(upstream):
    body = b'{"model": "small",  "max_tokens": 9, "messages": [], "new_field": {"a": 1.50}}'
    headers = {"anthropic-beta": "a,b", "openai-beta": "c", "x-api-key": upstream.key}
    headers |= {"cookie": "a=b", "openai-organization": "other", "x-forwarded-host": "elsewhere"}
    upstream.reply = lambda request: request.respond(
        loopback.completion("ok"), headers={"x-request-id": "r1", "set-cookie": "a=b"}
    )
    reply = await upstream.client.post(f"{CHAT_PATH}?beta=true", content=body, headers=headers)
    [seen] = upstream.seen
    assert (seen.path, seen.body) == ("/v1/chat/completions?beta=true", body)
    assert (seen.headers["anthropic-beta"], seen.headers["openai-beta"]) == ("a,b", "c")
    assert seen.headers["authorization"] == f"Bearer {VENDOR_KEY}"
    assert not {"x-api-key", "cookie", "openai-organization", "x-forwarded-host"} & set(
        seen.headers
    )
    assert (reply.headers["x-request-id"], "set-cookie" in reply.headers) == ("r1", False)


@pytest.mark.parametrize("status", [200, 400, 429, 500])
@pytest.mark.parametrize("path", [CHAT_PATH, "/anthropic/v1/messages/count_tokens"])
async def test_a_vendors_body_passes_unchanged_but_for_its_key(upstream, status, path):
    body = loopback.completion(f"Bad key {VENDOR_KEY}.")
    headers = {"retry-after": "7", "x-echo": VENDOR_KEY}
    upstream.reply = lambda request: request.respond(body, status, headers)
    reply = await upstream.client.post(path, json=CHAT)
    assert (reply.status_code, reply.headers["retry-after"]) == (status, "7")
    assert reply.json() == loopback.completion("Bad key [redacted].")
    assert VENDOR_KEY not in str(reply.headers.raw)


async def test_model_lists_and_token_counts_are_free_even_at_the_cap(team, upstream):
    async with team.client(team.add("bob", 0)) as bob:
        for path in (
            "/openai/v1/models",
            "/anthropic/v1/models?limit=1000",
            "/openai/v1/models/a/b:c",
        ):
            assert (await bob.get(path)).is_success
        for path in "/anthropic/v1/messages/count_tokens", "/openai/v1/responses/input_tokens":
            assert (await bob.post(path, json=CHAT)).is_success
    assert [each.path for each in upstream.seen][1:3] == [
        "/v1/models?limit=1000",
        "/v1/models/a/b:c",
    ]
    assert await team.ledger.report() == []


async def test_what_it_does_not_serve_or_cannot_bound_is_refused_with_the_reason(upstream):
    client, files = upstream.client, "/openai/v1/files"
    hosted = CHAT | {"tools": [{"type": "web_search_20250305", "name": "web_search"}]}
    for status, words, request in [
        (401, "key is missing", client.post(CHAT_PATH, json=CHAT, headers={"authorization": ""})),
        (401, "wrong", client.get("/", headers={"authorization": f"Bearer ek-{'0' * 48}"})),
        (
            401,
            "not the vendor's",
            client.get("/", headers={"authorization": f"Bearer {VENDOR_KEY}"}),
        ),
        (403, "web page", client.post(CHAT_PATH, json=CHAT, headers={"origin": "null"})),
        (
            403,
            "web page",
            client.get("/openai/v1/models", headers={"sec-fetch-site": "cross-site"}),
        ),
        (404, "paths begin", client.post("/v1/chat/completions", json=CHAT)),
        (404, "serves only", client.get(f"{files}/file-1/content")),
        (404, "serves only", client.delete("/openai/v1/models/mine")),
        (404, "serves only", client.get("/openai/v1/responses/resp_1")),
        (404, "serves only", client.post("/openai/v1/batches", json=CHAT)),
        (404, "serves only", client.post("/openai/v1/messages", json=CHAT)),
        (404, "serves only", client.post("/openai/v1/threads/1/chat/completions", json=CHAT)),
        (404, "serves only", client.get("/openai/v1/models/%2e%2e/files")),
        (404, "serves only", client.get("/openai/v1/models/a%2f..%2f..%2ffiles")),
        (404, "serves only", client.get("/openai/v1/models/%252e%252e/files")),
        (404, "serves only", client.get("/openai/v1/models/a%3Fb")),
        (400, "not JSON", client.post(CHAT_PATH, content=b"[" * 100_000)),
        (400, "API's form", client.post(CHAT_PATH, json=CHAT | {"messages": [7]})),
        (400, "must be an object", client.post(CHAT_PATH, json=CHAT | {"tools": ["x"]})),
        (400, "background", client.post(CHAT_PATH, json=CHAT | {"background": True})),
        (400, 'bills for it. Drop it."', client.post("/anthropic/v1/messages", json=hosted)),
        (413, "32 MB", client.post(CHAT_PATH, content=bytes(2**25 + 1))),
        (
            415,
            "plain JSON",
            client.post(
                CHAT_PATH, content=gzip.compress(b"{}"), headers={"content-encoding": "gzip"}
            ),
        ),
    ]:
        reply = await request
        assert (reply.status_code, words in reply.text) == (status, True), reply.text
        assert reply.headers["x-should-retry"] == "false"
    assert upstream.seen == []


async def test_a_body_with_no_stated_size_is_held_to_the_limit_too(upstream):
    async def pieces():
        for _ in range(33):
            yield bytes(2**20)

    assert (await upstream.client.post(CHAT_PATH, content=pieces())).status_code == 413


async def test_an_offer_to_upgrade_is_ignored_and_a_simple_client_reads_its_refusal(team, upstream):
    offer = {"connection": "Upgrade, HTTP2-Settings", "upgrade": "h2c", "http2-settings": ""}
    assert (await upstream.client.post(CHAT_PATH, json=CHAT, headers=offer)).is_success

    request = urllib.request.Request(f"{team.url}/openai/v1/files", bytes(2**23))
    with pytest.raises(urllib.error.HTTPError, match="401") as caught:
        await asyncio.to_thread(urllib.request.urlopen, request)
    caught.value.close()


async def test_a_redirect_is_neither_followed_nor_passed_on(upstream):
    upstream.reply = lambda request: request.respond({}, 307, {"location": f"{upstream.url}/other"})
    reply = await upstream.client.post(CHAT_PATH, json=CHAT)
    assert (reply.status_code, "location" in reply.headers, len(upstream.seen)) == (502, False, 1)


def chunk(text, finish_reason=None, **more):
    choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
    return b"data: %s\n\n" % json.dumps({"choices": [choice], **more}).encode()


@pytest.mark.parametrize("leaves", [False, True])
async def test_a_stream_is_not_buffered_and_stops_when_its_client_leaves(team, upstream, leaves):
    finish = asyncio.Event()

    async def slowly(request):
        request.begin_chunks()
        await request.chunk(chunk("Hello"))
        await finish.wait()
        await request.chunk(chunk("", "stop", usage={"prompt_tokens": 10, "completion_tokens": 2}))
        await request.chunk(b"data: [DONE]\n\n")
        await request.chunk(b"")

    upstream.reply = slowly
    async with upstream.client.stream("POST", CHAT_PATH, json=CHAT | {"stream": True}) as reply:
        pieces = reply.aiter_bytes()
        assert await anext(pieces) == chunk("Hello")
        if not leaves:
            finish.set()
            assert b"[DONE]" in b"".join([each async for each in pieces])
        await pieces.aclose()
    total = await until_settled(team)
    assert (bool(total["usd"]), bool(total["unconfirmed_usd"])) == (not leaves, leaves)


async def test_a_plain_call_whose_client_leaves_is_charged_its_true_cost(team, upstream):
    has_come, finish = asyncio.Event(), asyncio.Event()

    async def slowly(request):
        has_come.set()
        await finish.wait()
        await request.respond(loopback.completion("ok"))

    upstream.reply, large = slowly, CHAT | {"max_tokens": 60_000}
    sent = asyncio.create_task(upstream.client.post(CHAT_PATH, json=large))
    await has_come.wait()
    waiting = asyncio.create_task(upstream.client.post(CHAT_PATH, json=large))
    await asyncio.wait([waiting], timeout=0.2)
    for each in sent, waiting:
        each.cancel()
    await asyncio.wait([sent, waiting])
    await upstream.client.get("/")  # By its answer, the gateway has seen both leave.
    finish.set()
    total = await until_settled(team)
    assert (total["tokens"], total["unconfirmed_usd"], len(upstream.seen)) == (15, 0, 1)


@pytest.mark.parametrize("api", REQUESTS)
async def test_a_stream_that_the_budget_cuts_ends_with_the_vendors_kind_of_error(
    team, vendors, client, api, caplog
):
    vendors.set(answer=lambda body: "word " * 2000)
    path, body = REQUESTS[api]
    body = {name: 5000 if name.startswith("max_") else each for name, each in body.items()}
    async with team.client(team.add("bob", 0.01)) as bob:
        reply = await bob.post(path, json=body | {"stream": True})
    event = last_event(reply.text)
    assert ("event: error\n" in reply.text, "word" in reply.text) == (api != "chat", True)
    assert (event["error"]["code"], event.get("type")) == (
        "budget_exhausted",
        None if api == "chat" else "error",
    )
    assert "the reply was cut there" in event["error"]["message"]
    assert vendors.usd <= 0.01
    assert not [each for each in caplog.records if each.levelno >= logging.WARNING]


async def test_a_vendor_that_fails_gives_an_error_that_may_be_retried(team, vendors, client):
    def cut(name, phase):
        if phase == when:
            raise Disconnect

    vendors.set(on_request=cut)
    when = "after"
    reply = await client.post(CHAT_PATH, json=CHAT)
    assert (reply.status_code, "x-should-retry" in reply.headers) == (502, False)
    when = "during"
    reply = await client.post(CHAT_PATH, json=CHAT | {"stream": True})
    assert last_event(reply.text)["error"]["code"] == "upstream_failed"
    total = await until_settled(team)
    assert total["usd"] < vendors.usd <= total["usd"] + total["unconfirmed_usd"]


async def test_no_file_or_log_holds_a_key_or_a_prompt(team, vendors, client, caplog):
    caplog.set_level(logging.DEBUG)
    body = CHAT | {"messages": [{"role": "user", "content": "my secret plan"}]}
    await client.post(CHAT_PATH, json=body)
    vendors.set(answer=lambda body: Failure(400, "my secret plan"))
    await client.post(CHAT_PATH, json=body)
    await until_settled(team)
    reader = await asyncio.create_subprocess_exec(
        "cat", *team.path.parent.glob("spend*"), stdout=-1
    )
    stored = (await reader.communicate())[0].decode("latin-1") + caplog.text
    assert "ada" in stored
    for secret in "secret plan", VENDOR_KEY, client.headers["authorization"].split()[1]:
        assert secret not in stored


async def test_a_model_with_no_price_and_a_vendor_with_no_key_are_named(
    team, vendors, serve, monkeypatch
):
    for name in "ANTHROPIC_API_KEY", "ANTHROPIC_BASE_URL":
        monkeypatch.delenv(name)
    key, team.arguments = team.add(), team.arguments[:-2]
    serve()
    async with team.client(key) as client:
        assert "with --price IN,OUT." in (await client.post(CHAT_PATH, json=CHAT)).text
        assert "ANTHROPIC_API_KEY" in (await client.post("/anthropic/v1/messages", json=CHAT)).text
    assert not vendors.requests


@pytest.mark.slow
async def test_the_given_price_never_replaces_a_known_one(team, serve, monkeypatch):
    """Neither request fits its cap. If one were sent, it would go to a closed port on loopback."""
    monkeypatch.setenv("https_proxy", f"http://127.0.0.1:{free_port()}")
    monkeypatch.setenv("OPENAI_API_KEY", VENDOR_KEY)
    key, needs = team.add(usd="0.0000001"), []
    serve()
    async with team.client(key) as client:
        for model in "gpt-4o-mini", "no-such-model":
            reply = await client.post(CHAT_PATH, json=CHAT | {"model": model})
            needs.append(float(re.search(r"may need \$([\d.]+)", reply.text)[1]))
    assert needs[0] < needs[1] / 10
