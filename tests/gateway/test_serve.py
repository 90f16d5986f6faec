"""`executionkit serve` in a process of its own, and `executionkit keys`."""

import asyncio
import random
import shutil
import signal
import socket
import sys
import threading
from decimal import Decimal
from pathlib import Path

import httpx
import pytest

from tests.gateway.conftest import CHAT, REQUESTS, command
from tests.services import Service
from tests.support import posix

CHAT_PATH = REQUESTS["chat"][0]


def process_of(team):
    return Service(
        [sys.executable, "-m", "executionkit", *team.arguments], team.port, team.url, team.is_ready
    )


@posix
@pytest.mark.slow
@pytest.mark.parametrize("has_faults", [False, True])
async def test_200_clients_never_take_the_bill_past_the_cap(team, vendors, has_faults):
    vendors.set(answer=lambda body: "word " * 30, delay=0.02)
    cap, draw = Decimal("0.5"), random.Random(0)

    async def spend(client):
        """Gives the refusal at which it stopped."""
        while True:
            path, body = draw.choice(list(REQUESTS.values()))
            patience = draw.random() / 5 if has_faults and draw.random() < 0.2 else None
            try:
                reply = await client.post(
                    path, json=body | {"stream": draw.random() < 0.5}, timeout=patience
                )
            except httpx.TransportError:
                assert has_faults
                await asyncio.sleep(0.2)
                continue
            if "budget_exhausted" in reply.text:
                return reply
            assert reply.is_success

    async def one_client():
        async with team.client(key) as client:
            return await spend(client)

    key = team.add(usd=cap)
    with process_of(team) as gateway:
        clients = asyncio.gather(*(one_client() for _ in range(200)))
        if has_faults:
            while vendors.usd < cap / 10 and not clients.done():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            gateway.kill()
            await asyncio.to_thread(gateway.start)
        await clients
    [total] = await team.ledger.report([])
    assert total["usd"] <= vendors.usd <= total["usd"] + total["unconfirmed_usd"] <= cap
    assert has_faults or total["usd"] == vendors.usd > cap * Decimal("0.98")


@posix
@pytest.mark.slow
async def test_on_sigterm_the_calls_in_flight_finish_and_are_counted(team, vendors):
    has_come, finish = threading.Semaphore(0), threading.Event()
    vendors.set(
        on_request=lambda _, phase: phase == "after" and (has_come.release(), finish.wait(60))
    )
    key = team.add()
    with process_of(team) as gateway:
        async with team.client(key) as client:
            calls = asyncio.gather(
                *(client.post(CHAT_PATH, json=CHAT | {"stream": e}) for e in (False, True))
            )
            for _ in range(2):
                assert await asyncio.to_thread(has_come.acquire, timeout=60)
            gateway._process.send_signal(signal.SIGTERM)
            while team.is_ready():  # noqa: ASYNC110
                await asyncio.sleep(0.01)
            finish.set()
            assert ["nine" in each.text for each in await calls] == [True, True]
        assert await asyncio.to_thread(gateway._process.wait) == 0
    [total] = await team.ledger.report([])
    assert (total["usd"], total["unconfirmed_usd"]) == (vendors.usd, 0)


@posix
@pytest.mark.slow
async def test_on_sigterm_a_request_that_is_not_yet_sent_is_refused(team, vendors):
    head = f"POST {CHAT_PATH} HTTP/1.1\r\nhost: a\r\nx-api-key: {team.add()}\r\n"
    head += "content-length: 99\r\n"
    with process_of(team) as gateway:
        reader, writer = await asyncio.open_connection("127.0.0.1", team.port)
        writer.write(f"{head}expect: 100-continue\r\n\r\n".encode())
        assert b" 100 " in await reader.readuntil(b"\r\n\r\n")
        gateway._process.send_signal(signal.SIGTERM)
        assert b" 503 " in await reader.read()
        writer.close()
        assert await asyncio.to_thread(gateway._process.wait) == 0


def test_it_does_not_take_itself_for_the_vendor(team, monkeypatch):
    monkeypatch.setenv("OPENAI_BASE_URL", f"{team.url}/openai/v1")
    assert "this gateway's own address" in command(*team.arguments).stderr


def test_a_port_that_is_taken_is_named(team, vendors):
    with socket.create_server(("127.0.0.1", team.port)):
        assert "Give another --port" in command(*team.arguments).stderr


def test_a_name_has_one_key_at_a_time_and_the_list_shows_no_key(team):
    first = team.add()
    assert "is in use" in team.keys("add", "ada", "--usd", 1).stderr
    assert team.keys("revoke", first).stdout == "Revoked ada.\n"
    second = team.keys("add", "ada", "--usd", 5, "--usd-per-month", 2).stdout.strip()
    listed = team.keys("list").stdout
    assert ("revoked" in listed, "$0.00 of $2.00  $0.00 of $5.00   in use" in listed) == (
        True,
        True,
    )
    assert (first != second, first in listed, second in listed) == (True, False, False)


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["add", "bob"], "Give the key a cap"),
        (["add", "", "--usd", "1"], "--name must have"),
        (["add", "bob", "--usd", "1", "--timezone", "Paris"], "must name a zone"),
        (["change", "ada"], "Give what to change"),
        (["change", "ada", "--timezone", "Paris"], "must name a zone"),
        (["change", "bob", "--usd", "1"], "No key named 'bob'"),
        (["revoke", "bob"], "No key is named 'bob'"),
    ],
)
def test_a_wrong_request_changes_no_key(team, arguments, words):
    team.add()
    before, done = team.keys("list").stdout, team.keys(*arguments)
    assert (done.exit_code, words in done.stderr, team.keys("list").stdout) == (2, True, before)


async def test_a_key_of_the_first_stored_format_still_works(team, vendors, serve):
    shutil.copy(Path(__file__).parents[1] / "data" / "ledger-1-keys.db", team.path)
    serve()
    for digit, status in ("1", 200), ("2", 401):
        async with team.client(f"ek-{digit * 48}") as client:
            assert (await client.post(CHAT_PATH, json=CHAT)).status_code == status


async def test_a_long_conversation_uses_most_of_its_keys_cap(vendors, team, serve):
    vendors.set(min_cache_tokens=10**9)
    key, said, status = team.add(), [], 200
    serve()
    async with team.client(key) as client:
        while status == 200:
            said += [{"role": "user", "content": "word " * 1600}]
            body = {"model": "small", "messages": said, "max_tokens": 500}
            status = (await client.post("/openai/v1/chat/completions", json=body)).status_code
            said += [{"role": "assistant", "content": "At nine."}]
    assert 0.85 <= vendors.usd <= 1
