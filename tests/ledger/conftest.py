"""Each test that takes `path` runs on a SQLite file, and on a Redis database of its own."""

import asyncio
import itertools
import time
import uuid
from datetime import datetime

import pytest

import executionkit as ek
from tests.services import redis_server
from tests.support import NO_RETRY, Held, reply

# A prompt counts as 10 tokens, and each token costs a cent.
TEN = {"count_tokens": lambda messages, tools: 10, "price": ek.Price(10_000, 10_000)}
_DATABASES = itertools.count()


@pytest.fixture(scope="session")
def redis_url():
    with redis_server("--databases", "500") as server:
        yield server.url


@pytest.fixture(params=["sqlite", pytest.param("redis", marks=pytest.mark.integration)])
def path(request, tmp_path):
    if request.param == "sqlite":
        return str(tmp_path / "spend.db")
    return f"{request.getfixturevalue('redis_url')}/{next(_DATABASES)}"


@pytest.fixture
def ledger(path):
    return ek.Ledger(path)


@pytest.fixture
def set_clock(monkeypatch):
    def set_clock(when):
        offset = datetime.fromisoformat(when).timestamp() - real()
        monkeypatch.setattr(time, "time", lambda: real() + offset)

    real = time.time
    return set_clock


def model(name="small", output=10):
    """Each call costs 10 cents, and a cent for each token of `output`."""
    provider = ek.MockProvider([reply(input_tokens=10, output_tokens=output)])
    vars(provider).update(TEN, model=name)
    return provider


async def call(budget, provider=None, tags=None, max_tokens=10):
    with ek.scope(tags=tags):
        return await ek.complete(provider or model(), "q", max_cost=budget, max_tokens=max_tokens)


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():  # noqa: ASYNC110
            await asyncio.sleep(0.002)


async def begin(budget, provider=None, max_tokens=10):
    """Start a call, and return once it is in flight or waiting for room."""
    provider, events, prompt = provider or Held(**TEN), [], uuid.uuid4().hex
    options = {"max_tokens": max_tokens, "retry": NO_RETRY, "trace": events.append}
    task = asyncio.create_task(ek.complete(provider, prompt, max_cost=budget, **options))
    kinds = lambda: [each.kind for each in events]  # noqa: E731
    await until(lambda: task.done() or prompt in provider.prompts or "budget_wait" in kinds())
    return task


async def end(*tasks):
    for task in tasks:
        task.cancel()
    await asyncio.gather(*tasks, return_exceptions=True)


async def cents(ledger, by=(), **filters):
    """For each group, its confirmed and its unconfirmed cents."""
    rows = await ledger.report(by, **filters)
    found = {tuple(r[e] for e in by): (r["usd"] * 100, r["unconfirmed_usd"] * 100) for r in rows}
    return found if by else found[()]
