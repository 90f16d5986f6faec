"""Every recorded kind of reply, over real sockets, on both transports."""

import asyncio

import pytest

from executionkit import (
    ContextLengthError,
    LLMError,
    PermanentError,
    ProviderError,
    RateLimitError,
    RefusalError,
)
from tests.providers.wire import CASES, ask, served
from tests.support import NO_WAIT

ERRORS = {
    "rate_limit": RateLimitError,
    "transient": ProviderError,
    "permanent": PermanentError,
    "context_length": ContextLengthError,
    "refusal": RefusalError,
}


def get_tide(port: str) -> str:
    """The next high tide."""


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
async def test_reply_is_read_as_its_server_meant_it(case, transport, skip):
    def skip_backoff(event):
        if event.kind == "retry":
            asyncio.get_running_loop().call_soon(skip, event.payload["delay"])

    expect, seen = case["expect"], {}
    tools = [get_tide] if "tool_calls" in expect else None
    async with served(*case["replies"], api=case["api"], transport=transport) as (provider, server):
        options = {"max_tokens": 256, "temperature": 0.7, "tools": tools, "trace": skip_backoff}
        try:
            reply = await ask(provider, streamed=case["stream"], retry=NO_WAIT, **options)
        except LLMError as error:
            seen["error"] = next(name for name, kind in ERRORS.items() if type(error) is kind)
        else:
            calls = reply.tool_calls
            assert len({call.id for call in calls if call.id}) == len(calls)
            seen["tool_calls"] = [{"name": c.name, "arguments": dict(c.arguments)} for c in calls]
            seen["truncated"] = reply.was_truncated
            for name in ("content", "reasoning", "input_tokens", "output_tokens"):
                seen[name] = getattr(reply, name)
    last = server.requests[-1].json
    seen["requests"] = len(server.requests)
    seen["last_request_has"] = [k for k in expect.get("last_request_has", ()) if k in last]
    seen["last_request_lacks"] = [k for k in expect.get("last_request_lacks", ()) if k not in last]
    if "min_wait_s" in expect:
        seen["min_wait_s"] = min(server.times[1] - server.times[0], expect["min_wait_s"])
    assert {name: seen.get(name) for name in expect} == expect
