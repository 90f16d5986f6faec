import asyncio
import contextlib
import os
import shutil
import sqlite3
import subprocess
import sys

import pytest

from executionkit import (
    Journal,
    JournalError,
    Kit,
    MockProvider,
    Provider,
    ProviderError,
    complete_sync,
    react_loop,
    run_sync,
    scope,
)
from tests.loopback import Vendor
from tests.support import NO_WAIT, asks, posix


@pytest.fixture
def path(tmp_path):
    """A journal of one call. The name has what a URI would misread."""
    path = tmp_path / "run #1 100%.journal"
    with Journal(path) as journal:
        run_sync(Kit(MockProvider(["recorded"]), journal=journal).complete("q"))
    return path


def folder(path):
    return {each.name: each.read_bytes() for each in path.parent.iterdir()}


def ask(journal, prompt="q"):
    with scope(journal=journal):
        return complete_sync(MockProvider(["new"]), prompt).value


def sql(path, statement):
    with contextlib.closing(sqlite3.connect(path)) as db, db:
        return db.execute(statement).fetchone()


def test_a_closed_journal_is_one_file_with_its_format_version(path):
    assert list(folder(path)) == [path.name]
    assert sql(path, "PRAGMA user_version") == (3,)


@posix
@pytest.mark.parametrize("exists_empty", [False, True])
async def test_it_is_private_and_holds_no_key_and_no_prompt(tmp_path, exists_empty):
    path, key = tmp_path / "j", "sk-not-a-real-key-0123456789"
    if exists_empty:
        path.touch(0o644)
    leaky = MockProvider([ProviderError(f"bad {key}")])
    async with Vendor(lambda messages: "the reply") as vendor:
        with Journal(path) as journal, scope(journal=journal):
            async with Kit(Provider(vendor.url, "m", key, extra_body={"token": key})) as kit:
                await kit.complete("the prompt")
            with pytest.raises(ProviderError):
                await Kit(leaky, retry=NO_WAIT).complete("q")
            assert {each.stat().st_mode & 0o777 for each in tmp_path.iterdir()} == {0o600}
    stored = path.read_bytes()
    assert [text.encode() in stored for text in (key, "the prompt", "the reply")] == [0, 0, 1]


def overwrite(path, offset, data):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(data)


@pytest.mark.parametrize("mode", ["resume", "replay"])
@pytest.mark.parametrize(
    ("damage", "words"),
    [
        (lambda path: sql(path, "PRAGMA user_version = 4"), "newer format 4"),
        (lambda path: path.write_text("id,text\n1,hello\n"), "not a journal"),
        (lambda path: (path.unlink(), sql(path, "CREATE TABLE mine (x)")), "not a journal"),
        (lambda path: os.truncate(path, 5000), "corrupt"),
        (lambda path: overwrite(path, 8192, b"\xff" * 200), "corrupt"),
        (
            lambda path: sql(path, "UPDATE spend SET total = replace(total, '[[1', '[[0')"),
            "corrupt",
        ),
        (lambda path: overwrite(path, path.read_bytes().index(b"recorded"), b"R"), "checksum"),
        (lambda path: sql(path, "DELETE FROM spend"), "corrupt"),
    ],
)
def test_a_file_that_cannot_be_used_is_named_and_left_as_it_was(path, damage, words, mode):
    damage(path)
    before = folder(path)
    with pytest.raises(JournalError, match=words):
        Journal(path, mode=mode)
    assert folder(path) == before


def test_bad_paths_and_arguments_are_explained(tmp_path):
    for path in (tmp_path / "no folder" / "j", tmp_path):
        with pytest.raises(JournalError, match="cannot be opened"):
            Journal(path)
    with pytest.raises(JournalError, match="Record one first"):
        Journal(tmp_path / "j", mode="replay")
    with pytest.raises(ValueError, match="mode"):
        Journal(tmp_path / "j", mode="w")
    with pytest.raises(TypeError, match=r"Journal\(path\)"):
        scope(journal="j")
    assert not list(tmp_path.iterdir())


def test_a_strict_replay_writes_nothing(path):
    before = folder(path)
    with Journal(path, mode="replay") as one, Journal(path, mode="replay") as two:
        assert ask(one) == ask(two) == "recorded"
    assert folder(path) == before


def test_one_process_may_reopen_a_path_as_a_rerun_cell_does(path):
    first = Journal(path)
    ask(first, "more")
    with Journal(path) as second:
        assert scope(journal=second).usage.llm_calls == 2
    assert ask(first) == "recorded"
    path.unlink()
    with Journal(path) as fresh:
        assert ask(fresh) == "new"
        with pytest.raises(JournalError, match="closed"):
            ask(first)
    assert repr(first).endswith("mode='resume')")


def test_a_closed_journal_sends_nothing(path):
    provider = MockProvider(["a"])
    with Journal(path) as journal:
        kit = Kit(provider, journal=journal)
    for use in (lambda: run_sync(kit.complete("more")), lambda: scope(journal=journal)):
        with pytest.raises(JournalError, match="closed"):
            use()
    assert provider.call_count == 0


def python(script, path):
    command = [sys.executable, "-W", "ignore::DeprecationWarning", "-c", script, path]
    return subprocess.run(command, capture_output=True, text=True, timeout=60, check=False)


def test_a_second_process_is_refused_and_the_first_goes_on(path):
    with Journal(path) as journal, Journal(path):
        if sys.platform == "linux":
            path.read_bytes()  # As a backup would. That drops SQLite's own lock.
        refused = python("import sys, executionkit as ek; ek.Journal(sys.argv[1])", path)
        assert "JournalError" in refused.stderr
        assert "in use by another process" in refused.stderr
        assert ask(journal, "more") == "new"


@pytest.mark.slow
def test_other_systems_keep_a_second_writer_out_with_a_lock_file(path):
    script = """
import sys, executionkit as ek
ek.Journal(sys.argv[1] + "2").close()  # Imports what depends on the real system.
sys.platform = "darwin"
journal = ek.Journal(sys.argv[1])
print("open", flush=True)
sys.stdin.read()
"""
    command = sys.executable, "-c", script, path
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as first:
        assert first.stdout.readline().strip() == b"open"
        second = subprocess.run(command, input="", capture_output=True, text=True, check=False)
    assert "in use by another process" in second.stderr
    assert f"{path.name}-lock" in folder(path)


@pytest.mark.slow
@posix
def test_a_forked_child_is_refused_and_an_unclosed_journal_is_closed_at_exit(path):
    script = """
import os, sys, executionkit as ek
kit = ek.Kit(ek.MockProvider(["parent"]), journal=ek.Journal(sys.argv[1]))
if not os.fork():
    for use in (lambda: ek.run_sync(kit.complete("x")), lambda: ek.Journal(sys.argv[1])):
        try:
            use()
        except ek.JournalError as error:
            print("forked" in str(error))
    sys.exit()
os.wait()
ek.run_sync(kit.complete("x"))
"""
    done = python(script, path)
    assert (done.stdout, done.stderr, list(folder(path))) == ("True\nTrue\n", "", [path.name])
    with Journal(path) as journal:
        assert ask(journal, "x") == "parent"


@contextlib.contextmanager
def full_disk(size=0):
    import resource

    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)


@posix
async def test_on_a_full_disk_no_call_or_tool_begins_and_the_run_can_go_on(path):
    ran = []

    def pay():
        ran.append(1)

    def fill_disk(event):
        if event.kind == "tool_call_start":
            disk.enter_context(full_disk())

    provider = MockProvider([asks(("pay", {})), "paid"])
    with Journal(path) as journal:
        with pytest.raises(JournalError, match="disk may be full"), full_disk():
            await Kit(provider, journal=journal).react("q", [pay])
        assert (provider.call_count, scope(journal=journal).usage.llm_calls) == (0, 1)
        with pytest.raises(JournalError, match="disk"), contextlib.ExitStack() as disk:
            await Kit(provider, journal=journal, trace=fill_disk).run(react_loop, "q", [pay])
        assert not ran
        assert (await Kit(provider, journal=journal).react("q", [pay])).value == "paid"
    assert (provider.call_count, ran) == (2, [1])


@posix
@pytest.mark.parametrize("freed", [True, False])
async def test_a_reply_that_cannot_be_stored_is_kept_and_stored_later(path, freed):
    provider = MockProvider(["x" * 2_000_000])
    journal = Journal(path)
    with full_disk(1_000_000):
        with pytest.raises(JournalError, match="disk may be full") as caught:
            await Kit(provider, journal=journal).complete("big")
        if not freed:
            with pytest.raises(JournalError, match="disk may be full"):
                journal.close()
    journal.close()
    assert (len(caught.value.partial.content), caught.value.cost.llm_calls) == (2_000_000, 1)
    with Journal(path) as journal:
        kit = Kit(provider, journal=journal)
        assert (kit.usage.llm_calls, bool(kit.usage.unconfirmed)) == (2, not freed)
        assert (await kit.complete("q")).value == "recorded"
        await kit.complete("big")
    assert provider.call_count == 2 - freed


@posix
async def test_a_call_in_flight_is_already_on_disk_as_unconfirmed(path, tmp_path):
    def copy_as_a_crash_would_leave_it(messages):
        for suffix in ("", "-wal"):
            shutil.copy(f"{path}{suffix}", tmp_path / f"crashed{suffix}")
        return "a"

    with Journal(path) as journal:
        kit = Kit(MockProvider([copy_as_a_crash_would_leave_it]), journal=journal)
        await kit.complete("more", max_tokens=7)
    for mode in ("replay", "resume"):
        with Journal(tmp_path / "crashed", mode=mode) as journal:
            usage = scope(journal=journal).usage
        assert (usage.llm_calls, usage.unconfirmed.output_tokens) == (2, 7)


@pytest.mark.slow
async def test_writes_are_grouped_and_made_off_the_loop(tmp_path, monkeypatch):
    def note(statement):
        if statement == "COMMIT":
            commits.append(asyncio._get_running_loop())

    def connect(*args, real=sqlite3.connect, **options):
        db = real(*args, **options)
        db.set_trace_callback(note)
        return db

    commits = []
    monkeypatch.setattr(sqlite3, "connect", connect)
    with Journal(tmp_path / "j") as journal:
        commits.clear()
        kit = Kit(MockProvider(["a"]), journal=journal)
        await kit.consensus("q", num_samples=500, max_concurrency=500)
    assert set(commits) == {None}
    assert len(commits) < 500  # Ungrouped, each call would need two.
