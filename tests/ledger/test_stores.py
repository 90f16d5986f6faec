"""What a ledger does when its file or its server fails, and its stored format."""

import asyncio
import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys
from pathlib import Path

import pytest

import executionkit as ek
from executionkit import Budget, LedgerError, TokenUsage
from executionkit.ledger import _queue, _redis
from tests.ledger.conftest import TEN, begin, call, cents, end, model, until
from tests.services import redis_server
from tests.support import Held, posix, reply

FIXTURE = Path(__file__).parents[1] / "data" / "ledger-1.db"
USED = reply(input_tokens=10, output_tokens=10)


@pytest.fixture
def file(tmp_path):
    return tmp_path / "spend.db"


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(_queue, "MAX_WAIT_SECONDS", 0.05)
    monkeypatch.setattr(_queue, "_REPLY_WAIT_SECONDS", 0.02)


def budget_in(path, usd=1):
    return ek.Ledger(path).budget("ada", total=Budget(usd=usd))


async def assert_refused(path, words):
    provider = model()
    with pytest.raises(LedgerError, match=words):
        await call(budget_in(path), provider)
    assert not provider.calls


@contextlib.contextmanager
def locked(file):
    with contextlib.closing(sqlite3.connect(file, isolation_level=None)) as db:
        db.execute("BEGIN EXCLUSIVE")
        yield


async def test_a_locked_file_sends_no_call_and_loses_no_reply_or_cost(file, impatient, caplog):
    cap, provider = budget_in(file), Held(**TEN)
    task = await begin(cap, provider)
    with locked(file):
        await provider.release(USED)
        assert (await task).value == "ok"
        await assert_refused(file, "is locked by another program")
    assert "cost is not stored yet" in caplog.text
    assert (await cents(ek.Ledger(file)), await cap.read_reserved()) == ((20, 0), TokenUsage())


async def test_a_wait_for_the_file_leaves_the_loop_free(file):
    await call(cap := budget_in(file))
    with locked(file):
        waiting = asyncio.create_task(call(cap))
        assert (await call(None)).value == "ok"
        assert not waiting.done()
    assert (await waiting).value == "ok"


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda data: b"name,usd\n", "is damaged or is another kind of file"),
        (lambda data: data[:68] + bytes(4) + data[72:], "is damaged or is another kind of file"),
        (lambda data: data[:63] + b"\2" + data[64:], "has the newer format 2"),
        (lambda data: data[:4096] + b"\xff" * (len(data) - 4096), "is damaged"),
        (lambda data: data[:5000], "is damaged"),
        (lambda data: data.replace(b"[],[]", b"[].[]"), "is damaged"),
    ],
)
async def test_a_damaged_or_strange_file_is_named_and_left_alone(file, change, words):
    file.write_bytes(data := change(FIXTURE.read_bytes()))
    await assert_refused(file, words)
    assert file.read_bytes() == data


async def test_a_missing_folder_is_named_and_stops_a_batch(tmp_path):
    await assert_refused(tmp_path / "none" / "spend.db", "Check that its folder exists")
    with pytest.raises(LedgerError):
        await ek.batch(model(), ["a", "b"], max_cost=budget_in(tmp_path))


LIMITED = """
import os, resource, signal, sys, executionkit as ek
from tests.ledger.conftest import call, model
cap, provider = ek.Ledger(sys.argv[1]).budget("ada", total=ek.Budget()), model()
cap.remaining, ek.run_sync(call(ek.Budget(usd=1)))  # They import all that is needed.
if sys.argv[2] == "full":
    signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
elif os.getuid() == 0:
    os.setuid(65534)
try:
    ek.run_sync(call(cap, provider))
except ek.LedgerError as error:
    print(provider.call_count, error)
"""


@posix
@pytest.mark.slow
@pytest.mark.parametrize(("fault", "words"), [("full", "may be full"), ("mode", "is read-only")])
def test_a_full_disk_or_a_read_only_file_sends_no_call(file, fault, words):
    shutil.copy(FIXTURE, file).chmod(0o444 if fault == "mode" else 0o600)
    printed = subprocess.check_output([sys.executable, "-c", LIMITED, file, fault], text=True)
    assert (printed[0], words in printed) == ("0", True)


@posix
async def test_the_file_is_private_and_holds_no_prompt(file):
    await ek.complete(model(), "a secret prompt", max_cost=budget_in(file), max_tokens=10)
    for each in file.parent.iterdir():
        assert each.stat().st_mode & 0o077 == 0
        assert b"secret" not in await asyncio.to_thread(subprocess.check_output, ["cat", each])


async def test_an_idle_ledger_is_one_whole_file_and_opens_again(file, monkeypatch):
    monkeypatch.setattr(_queue, "_IDLE_SECONDS", 0.01)
    await call(cap := budget_in(file))
    assert (await cap.read_usage()).llm_calls == 1
    await until(lambda: not Path(f"{file}-wal").exists())
    assert await cents(ek.Ledger(shutil.copy(file, file.with_name("copy.db")))) == (20, 0)
    await call(cap)
    assert (await cap.read_usage()).llm_calls == 2


def lose_everything(path):
    if path.startswith("redis"):
        with pytest.importorskip("redis").Redis.from_url(path) as raw:
            raw.flushdb()
    else:
        os.remove(path)


async def test_spend_and_holds_that_the_store_has_lost_are_written_back(path, caplog):
    cap, provider = budget_in(path, usd=0.6), Held(**TEN)
    await call(cap)
    task = await begin(cap, provider)
    lose_everything(path)
    assert ((await cap.read_usage()).llm_calls, (await cap.read_reserved()).llm_calls) == (1, 1)
    assert caplog.text.count("has written back") == 1
    await provider.release(USED)
    await task
    await call(cap)
    with pytest.raises(ek.BudgetExhaustedError):
        await call(cap)


async def test_the_first_stored_format_is_read_as_documented(path, set_clock):
    """Its process had settled one call, lost the reply to one, and was killed during a third."""
    if path.startswith("redis"):
        with contextlib.closing(sqlite3.connect(f"file:{FIXTURE}?immutable=1", uri=True)) as db:
            with pytest.importorskip("redis").Redis.from_url(path) as raw:
                for address, text in db.execute("SELECT * FROM records"):
                    group, key = address.split("\t")
                    raw.hset(f"executionkit:v1:{{ledger}}:{group}", key, text)
    else:
        shutil.copy(FIXTURE, path)
    set_clock("2026-12-31T18:00Z")
    ledger = ek.Ledger(path)
    assert await cents(ledger, ["budget", "day", "model", "feature"]) == {
        (name, "2026-12-31", model, "chat"): amounts
        for name in ("ada", "team")
        for model, amounts in (("small", (20, 0)), ("Held", (0, 40)))
    }
    assert await ledger.budget("ada", day=Budget(usd=1)).read_remaining() == Budget(usd=0.4)


@pytest.mark.integration
async def test_what_several_processes_write_back_counts_once_with_later_spend(redis_url):
    first, second, third = (budget_in(f"{redis_url}/499?client_name={n}", 9) for n in "abc")
    for each in first, second, first:
        await call(each)
        await each.read_usage()
    lose_everything(f"{redis_url}/499")
    await call(third)
    await third.read_usage()
    assert [(await each.read_usage()).llm_calls for each in (second, first, third)] == [3, 4, 4]


@pytest.mark.integration
async def test_redis_that_goes_back_to_a_snapshot_loses_no_spend_and_no_room(impatient):
    with redis_server() as server, pytest.importorskip("redis").Redis.from_url(server.url) as raw:
        cap, provider = budget_in(server.url), Held(**TEN)
        settled = await begin(cap, provider)
        raw.save()
        await provider.release(USED)
        await settled
        held = await begin(cap, provider)
        server.kill()
        await assert_refused(server.url, "could not be reached")
        server.start()
        assert ((await cap.read_usage()).llm_calls, (await cap.read_reserved()).llm_calls) == (1, 1)
        await end(held)
        assert await cap.read_reserved() == TokenUsage()


@pytest.mark.integration
async def test_a_commit_whose_answer_is_lost_counts_once(redis_url, monkeypatch):
    commit, lost = _redis.RedisStore.commit, []

    async def lose_every_other(store, changes):
        await commit(store, changes)
        lost.append(changes)
        if len(lost) % 2:
            raise ConnectionResetError

    monkeypatch.setattr(_redis.RedisStore, "commit", lose_every_other)
    alerts, ledger = [], ek.Ledger(f"{redis_url}/498")
    await call(cap := ledger.budget("ada", day=Budget(usd=0.2), on_alert=alerts.append))
    assert len(alerts) == 1
    assert ((await cap.read_usage()).llm_calls, await cap.read_reserved()) == (1, TokenUsage())


@pytest.mark.integration
@pytest.mark.parametrize("is_written_off", [False, True])
async def test_a_process_that_was_taken_for_dead_settles_its_true_cost(redis_url, is_written_off):
    url, provider = f"{redis_url}/{496 + is_written_off}", Held(**TEN)
    task, other = await begin(budget_in(url), provider, 40), budget_in(f"{url}?client_name=b")
    with pytest.importorskip("redis").Redis.from_url(url) as raw:
        raw.delete(*raw.keys("*:alive *"))
    assert (await other.read_usage()).unconfirmed.total_tokens == 50
    if is_written_off:
        await other.write_off()
    await provider.release(USED)
    await task
    await budget_in(url).read_usage()
    assert await other.read_usage() == (await task).cost
    assert await cents(ek.Ledger(url)) == (20, 0)


@pytest.mark.integration
async def test_no_password_is_in_a_repr_or_an_error(redis_url, impatient):
    cap = budget_in(redis_url.replace("//", "//me:hunter2@"))
    with pytest.raises(LedgerError) as caught:
        await call(cap)
    assert "hunter2" not in f"{cap!r} {caught.value}"
