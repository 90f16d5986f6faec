"""The chat example, served by uvicorn on loopback, in front of a loopback vendor."""

import asyncio
import contextlib
import json
import socket
import sqlite3
import sys

import httpx
import pytest

from executionkit import Budget, MockProvider, PermanentError, Price, Provider, ToolCall
from tests.loopback import Server
from tests.services import Service, free_port
from tests.support import reply

pytest.importorskip("fastapi")
uvicorn = pytest.importorskip("uvicorn")

from examples import chat_server  # noqa: E402


@contextlib.asynccontextmanager
async def serving(provider, path, **options):
    provider.price = Price(1, 1)
    app = chat_server.create_app(provider, str(path), **options)
    server = uvicorn.Server(uvicorn.Config(app, log_config=None, ws="none"))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        task = asyncio.create_task(server.serve([listener]))
        try:
            async with httpx.AsyncClient(base_url=url, trust_env=False) as client:
                yield client
        finally:
            server.should_exit = True
            await task


@pytest.fixture
def db(tmp_path):
    return tmp_path / "chat.db"


def refunds(db):
    with contextlib.closing(sqlite3.connect(db)) as connection:
        return connection.execute("SELECT number, dollars FROM refunds").fetchall()


async def sign_up(client):
    return {"Authorization": f"Bearer {(await client.post('/users')).text}"}


async def chat(client, user, text="hi"):
    response = await client.post("/chat", json={"text": text}, headers=user)
    return [json.loads(line) for line in response.text.splitlines()]


def decide(client, user, pause, approve=True):
    return client.post(f"/approvals/{pause}", json={"approve": approve}, headers=user)


class SlowVendor(Server):
    """Sends a first word, and the rest only when told to."""

    def __init__(self):
        super().__init__(self.serve)
        self.finish = asyncio.Event()

    async def serve(self, request):
        async def send(text, finish_reason=None, **more):
            choice = {"index": 0, "delta": {"content": text}, "finish_reason": finish_reason}
            await request.chunk(
                b"data: %s\n\n" % json.dumps({"choices": [choice], **more}).encode()
            )

        request.begin_chunks()
        await send("Hello")
        await self.finish.wait()
        await send(" there", "stop", usage={"prompt_tokens": 10, "completion_tokens": 2})
        await request.chunk(b"data: [DONE]\n\n")
        await request.chunk(b"")


@pytest.mark.slow
async def test_a_refund_waits_through_a_restart_and_runs_once_for_its_own_user(db):
    async with serving(MockProvider(chat_server.mock_reply), db, system="Old rules.") as client:
        ada, bob = await sign_up(client), await sign_up(client)
        await chat(client, ada, "I am Ada.")
        [waiting] = await chat(client, ada, "Please refund order 1.")
    assert [(call["tool"], call["arguments"]) for call in waiting["waiting"]] == [
        ("refund", {"number": 1})
    ]
    pause, model = waiting["approval"], MockProvider(chat_server.mock_reply)
    async with serving(model, db, system="New rules.") as client:
        assert (await client.get("/approvals", headers=bob)).json() == {}
        assert (await decide(client, bob, pause)).status_code == 404
        assert (await decide(client, {}, pause)).status_code == 401
        assert (await client.get("/approvals", headers=ada)).json() == {pause: waiting["waiting"]}
        assert refunds(db) == []

        both = await asyncio.gather(decide(client, ada, pause), decide(client, ada, pause))
        first, second = sorted(both, key=lambda response: response.status_code)
        assert (first.json()["done"], second.status_code) == (
            "I am a mock. I was told: Refunded $40.",
            404,
        )
        assert (refunds(db), model.call_count) == ([(1, 40)], 1)
        await chat(client, ada, "Thanks.")
    sent = model.last_call.messages
    assert sent[:2] == [
        {"role": "system", "content": "New rules."},
        {"role": "user", "content": "I am Ada."},
    ]
    assert [each["role"] for each in sent[3:]] == ["user", "assistant", "tool", "assistant", "user"]


async def test_a_failure_after_the_refund_can_be_resumed_without_another(db):
    model = MockProvider([ToolCall("1", "refund", {"number": 1}), PermanentError("Ours."), "Done."])
    async with serving(model, db) as client:
        ada = await sign_up(client)
        [waiting] = await chat(client, ada)
        failed = (await decide(client, ada, waiting["approval"])).json()
        assert (failed.keys(), failed["error"]) == ({"error", "approval"}, "PermanentError")
        assert (await decide(client, ada, failed["approval"])).json()["done"] == "Done."
    assert (refunds(db), model.last_call.messages[-1]["content"]) == ([(1, 40)], "Refunded $40.")


async def test_a_denied_refund_is_not_made(db):
    async with serving(MockProvider(chat_server.mock_reply), db) as client:
        ada = await sign_up(client)
        [waiting] = await chat(client, ada, "A refund, please.")
        assert "Denied" in (await decide(client, ada, waiting["approval"], False)).json()["done"]
    assert refunds(db) == []


async def test_text_arrives_before_the_reply_ends(db):
    async with SlowVendor() as vendor, serving(Provider(vendor.url, "m"), db) as client:
        ada = await sign_up(client)
        async with client.stream("POST", "/chat", json={"text": "hi"}, headers=ada) as response:
            lines = response.aiter_lines()
            assert json.loads(await anext(lines)) == {"text": "Hello"}
            vendor.finish.set()
            text, done = [json.loads(line) async for line in lines]
    assert (text, done["done"], done["cost"]["output_tokens"]) == (
        {"text": " there"},
        "Hello there",
        2,
    )


async def test_a_disconnect_is_charged_what_the_call_cost(db):
    async with SlowVendor() as vendor, serving(Provider(vendor.url, "m"), db) as client:
        ada = await sign_up(client)
        async with client.stream("POST", "/chat", json={"text": "stop"}, headers=ada) as response:
            lines = response.aiter_lines()
            await anext(lines)
        await lines.aclose()
        assert (await client.get("/spend", headers=ada)).json() == []  # It is in flight.
        vendor.finish.set()
        assert "done" in (await chat(client, ada))[-1]
        [row] = (await client.get("/spend", headers=ada)).json()
        assert (row["feature"], row["tokens"], row["usd"]) == ("chat", 24, "0.000024")


async def test_one_users_cap_outlasts_a_restart_and_leaves_the_others_served(db):
    model = MockProvider([reply("ok", input_tokens=1000, output_tokens=1000)])
    async with serving(model, db, each_day=Budget(usd=0.0025)) as client:
        ada, bob = await sign_up(client), await sign_up(client)
        assert "done" in (await chat(client, ada))[-1]
    async with serving(model, db, each_day=Budget(usd=0.0025)) as client:
        assert await chat(client, ada) == [{"error": "BudgetExhaustedError"}]
        assert (await chat(client, bob))[0] == {"text": "ok"}
    assert [len(call.messages) for call in model.calls] == [2, 2]


async def test_bad_requests_and_vendor_errors_give_nothing_away(db):
    async with serving(MockProvider(exception=PermanentError("our account")), db) as client:
        ada = await sign_up(client)
        assert await chat(client, ada) == [{"error": "PermanentError"}]
        for user, text, status in (ada, " ", 422), ({"Authorization": "Bearer x"}, "hi", 401):
            response = await client.post("/chat", json={"text": text}, headers=user)
            assert response.status_code == status


async def test_it_runs_with_no_key(monkeypatch, db):
    monkeypatch.delenv("CHAT_MODEL", raising=False)
    async with serving(chat_server.choose_provider(), db) as client:
        lines = await chat(client, await sign_up(client), "Hello")
    assert "".join(line.get("text", "") for line in lines) == "I am a mock. I was told: Hello"


@pytest.mark.slow
async def test_its_two_workers_share_a_users_spend_and_conversation(db):
    url = f"http://127.0.0.1:{(port := free_port())}"

    def is_ready():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/docs", trust_env=False).is_success

    env = {"CHAT_DB": str(db), "CHAT_PORT": str(port), "CHAT_MODEL": ""}
    with Service([sys.executable, chat_server.__file__], port, url, is_ready, env):
        async with httpx.AsyncClient(base_url=url, trust_env=False, timeout=60) as client:
            ada = await sign_up(client)
            await asyncio.gather(*(chat(client, ada, f"Hello {n}") for n in range(20)))
            rows = (await client.get("/spend", headers=ada)).json()
    assert sum(row["llm_calls"] for row in rows) == 20
    with contextlib.closing(sqlite3.connect(db)) as connection:
        assert len(json.loads(connection.execute("SELECT messages FROM users").fetchone()[0])) == 40
