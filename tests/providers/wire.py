"""What the HTTP providers' tests share: scripted servers, and the shapes that they send."""

import asyncio
import contextlib
import json
from pathlib import Path

import httpx

from executionkit import (
    AnthropicProvider,
    CostTracker,
    Provider,
    checked_complete,
    checked_stream,
    user_message,
)
from tests.loopback import Server, completion
from tests.support import NO_RETRY

_LINES = (Path(__file__).parents[1] / "data" / "wire.jsonl").read_text("utf-8").splitlines()
CASES = [json.loads(line) for line in _LINES]
HI = [user_message("When does the ferry leave?")]
USAGE = {"prompt_tokens": 10, "completion_tokens": 5}
OK = {"json": completion("ok")}
DONE = "data: [DONE]\n\n"


def pieces_of(reply):
    if "json" in reply:
        return [json.dumps(reply["json"]).encode()]
    if "chunks_hex" in reply:
        return [bytes.fromhex(each) for each in reply["chunks_hex"]]
    pieces = reply["chunks"] if "chunks" in reply else [reply["text"]]
    return [each if isinstance(each, bytes) else each.encode() for each in pieces]


class Script(Server):
    """Serves replies in order, the last one repeating.

    A reply is a handler, or has `status`, `headers`, and `json`, `text`, `chunks` or `chunks_hex`.
    """

    def __init__(self, *replies):
        super().__init__(self.serve)
        self.replies, self.times = replies, []

    async def serve(self, request):
        reply = self.replies[min(len(self.times), len(self.replies) - 1)]
        self.times.append(asyncio.get_running_loop().time())
        if callable(reply):
            return await reply(request)
        status, headers = reply.get("status", 200), reply.get("headers")
        if "json" in reply or "text" in reply:
            return await request.respond(pieces_of(reply)[0], status, headers)
        request.begin_chunks(status, headers)
        for piece in pieces_of(reply):
            await request.chunk(piece)
            await turns(10)  # So that the client reads each piece by itself.
        return request.cut() if reply.get("cut") else await request.chunk(b"")


def provider_at(url, api="openai", **options):
    kind = Provider if api == "openai" else AnthropicProvider
    return kind(base_url=url, model="test-model", **options)


@contextlib.asynccontextmanager
async def served(*replies, **options):
    async with Script(*replies) as server, provider_at(server.url, **options) as provider:
        yield provider, server


def canned(pieces, api="openai", status=200, headers=None, **options):
    """A provider that reads exactly these pieces, with no socket to join or split them."""

    async def body():
        for piece in pieces:
            yield piece

    mock = httpx.MockTransport(
        lambda request: httpx.Response(status, headers=headers, content=body())
    )
    client = httpx.AsyncClient(transport=mock, trust_env=False)
    return provider_at("http://127.0.0.1/v1", api, http_client=client, **options)


async def ask(provider, messages=HI, *, streamed=False, retry=NO_RETRY, tracker=None, **options):
    """One call through the engine."""
    arguments = provider, messages, tracker or CostTracker(), None, retry
    if not streamed:
        return await checked_complete(*arguments, **options)
    async with checked_stream(*arguments, **options) as live:
        text = "".join([piece async for piece in live])
    assert text == live.response.content
    return live.response


async def answer_to(reply, api="openai", **options):
    """What the engine makes of one reply."""
    provider = canned(pieces_of(reply), api, reply.get("status", 200), reply.get("headers"))
    return await ask(provider, streamed="chunks" in reply, **options)


def event(data):
    return f"data: {json.dumps(data)}\n\n"


def delta(finish=None, usage=None, **fields):
    return event({"choices": [{"delta": fields, "finish_reason": finish}], "usage": usage})


def message(finish="stop", usage=USAGE, **fields):
    return {"json": {"choices": [{"message": fields, "finish_reason": finish}], "usage": usage}}


def claude(*blocks, stop="end_turn", **fields):
    usage = {"input_tokens": 10, "output_tokens": 5}
    return {"json": {"content": list(blocks), "stop_reason": stop, "usage": usage, **fields}}


def rejection(text, status=400, headers=None, **fields):
    return {"status": status, "headers": headers, "json": {"error": {"message": text, **fields}}}


async def turns(count):
    for _ in range(count):
        await asyncio.sleep(0)


async def until(condition):
    """Wait for what the other end of a socket will soon see."""
    async with asyncio.timeout(10):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.001)


async def hang(request):
    await asyncio.Event().wait()
