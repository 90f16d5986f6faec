"""One ledger, and processes that start, fork, stop and die."""

import asyncio
import contextlib
import json
import multiprocessing
import subprocess
import sys
import threading
import time
import warnings
from collections import Counter
from datetime import datetime
from decimal import Decimal
from zoneinfo import ZoneInfo

import pytest

import executionkit as ek
from executionkit import Budget, TokenUsage
from scripts.vendors import OpenAIVendor, Rates
from tests.ledger import worker
from tests.ledger.conftest import call, cents
from tests.support import posix
from tests.vendor_batches.test_resume import KILLS, run_job

pytestmark = [posix, pytest.mark.slow]

# A month ends, and in its next day the clocks go back, so that one hour comes twice.
TIMES = (
    *("2026-10-30T22:30-04:00", "2026-10-30T23:30-04:00", "2026-10-31T23:59:59.7-04:00"),
    *("2026-11-01T01:30-04:00", "2026-11-01T01:30-05:00", "2026-11-01T23:30-05:00"),
    "2026-11-02T00:30-05:00",
)
WINDOWS = {"%d %H %z": worker.HOUR.usd, "%m-%d": worker.DAY.usd, "%m": worker.MONTH.usd}


class Workers(contextlib.ExitStack):
    def __init__(self, path, vendor):
        super().__init__()
        self.command = [sys.executable, "-m", "tests.ledger.worker", path, vendor.url]
        self.running, self.alerts = [self.start() for _ in range(4)], []

    def start(self):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        process = self.enter_context(subprocess.Popen(self.command, text=True, bufsize=1, **pipes))
        self.callback(process.kill)
        return process

    def spend(self, offset, before_waiting=lambda: None):
        for each in self.running:
            each.stdin.write(f"{offset}\n")
        before_waiting()
        for each in self.running:
            self.alerts += iter(
                lambda each=each: each.stdout.readline().strip() or "refused", "refused"
            )


@pytest.mark.timeout(300)
@pytest.mark.parametrize("kills", [False, True])
def test_four_processes_never_take_the_bill_past_any_window(path, kills):
    offset, arrivals, has_calls = 0.0, [], threading.Semaphore(0)

    def answer(body):
        arrivals.append(datetime.fromtimestamp(time.time() + offset, ZoneInfo(worker.ZONE)))
        has_calls.release()
        return "word " * 10

    def kill_one():
        if has_calls.acquire(timeout=2):
            workers.running[0].kill()

    with OpenAIVendor(answer, rates=Rates(30, 150), delay=0.01) as vendor:
        with Workers(path, vendor) as workers:
            for number, when in enumerate(TIMES):
                while has_calls.acquire(blocking=False):
                    pass
                offset = datetime.fromisoformat(when).timestamp() - time.time()
                workers.spend(offset, kill_one if kills and number % 2 else lambda: None)
                if kills and number % 2:
                    workers.running = [*workers.running[1:], workers.start()]
    bills = {window: Counter() for window in WINDOWS}
    for arrival, charge in zip(arrivals, vendor.billed, strict=True):
        for window, bill in bills.items():
            bill[arrival.strftime(window)] += charge.usd
    assert all(max(bills[window].values()) <= limit for window, limit in WINDOWS.items())
    if not kills:
        hours, days, months = bills.values()
        assert hours["30 22 -0400"] >= worker.HOUR.usd * Decimal("0.9")
        assert min(days["10-30"], days["11-01"]) >= worker.DAY.usd * Decimal("0.9")
        assert months["11"] >= worker.MONTH.usd * Decimal("0.9")
        assert Counter(each.split()[1] for each in workers.alerts)["day"] == 2
    assert len(workers.alerts) == len(set(workers.alerts))

    ledger = ek.Ledger(path)
    while ek.run_sync(ledger.budget("team", total=Budget()).read_reserved()) != TokenUsage():
        time.sleep(0.1)  # Redis takes a moment to find that a process has died.
    [total] = ek.run_sync(ledger.report([]))
    assert total["usd"] <= vendor.usd <= total["usd"] + total["unconfirmed_usd"]
    assert kills or (total["usd"], total["llm_calls"]) == (vendor.usd, len(vendor.billed))


HOLDING = """
import asyncio, sys, executionkit as ek
from executionkit.ledger import _redis
from tests.ledger.conftest import begin
_redis.SILENT_SECONDS = 0.5
async def main():
    with ek.scope(tags={"job": "nightly"}):
        task = await begin(ek.Ledger(sys.argv[1]).budget("ada", day=ek.Budget(usd=0.4)))
    print(flush=True)
    await asyncio.to_thread(sys.stdin.readline)
    task.cancel()
asyncio.run(main())
"""


@contextlib.contextmanager
def holding(path):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", HOLDING, path], **pipes) as process:
        try:
            assert process.stdout.readline()
            yield process
        finally:
            process.kill()


async def until_nothing_is_held(cap):
    async with asyncio.timeout(60):
        while await cap.read_reserved() != TokenUsage():  # noqa: ASYNC110
            await asyncio.sleep(0.05)


async def test_a_killed_call_is_unconfirmed_with_its_tags_in_the_day_that_it_was_sent(
    path, ledger, set_clock
):
    cap = ledger.budget("ada", day=Budget(usd=0.4))
    with holding(path):
        assert ((await cap.read_reserved()).llm_calls, await cents(ledger)) == (1, (0, 0))
    set_clock(datetime.fromtimestamp(time.time() + 2 * 86_400).isoformat())
    await until_nothing_is_held(cap)
    assert await cents(ledger, ["job"]) == {("nightly",): (0, 20)}
    assert await cap.read_remaining() == Budget(usd=0.4)


async def test_a_process_delivers_its_settlements_as_it_exits(path, ledger):
    with holding(path) as process:
        assert process.communicate(b"\n")[0] == b""
    assert await ledger.budget("ada", total=Budget()).read_reserved() == TokenUsage()
    assert await cents(ledger) == (0, 20)


def spend_in_child(cap):
    with contextlib.suppress(ek.BudgetExhaustedError):
        while True:
            asyncio.run(call(cap))


def test_forked_children_share_the_cap_with_their_parent(ledger):
    cap = ledger.budget("ada", total=Budget(usd=10))
    asyncio.run(call(cap))
    with warnings.catch_warnings(action="ignore", category=DeprecationWarning):
        fork = multiprocessing.get_context("fork")
        children = [fork.Process(target=spend_in_child, args=[cap]) for _ in range(3)]
        for each in children:
            each.start()
    spend_in_child(cap)
    for each in children:
        each.join()
    assert [each.exitcode for each in children] == [0] * 3
    assert asyncio.run(cents(ledger)) == (1000, 0)


RESUMING = """
import json, sys, executionkit as ek
def refund() -> str:
    "Refund."
    print("refunded")
    return "done"
model, gate = ek.MockProvider(["ok"]), ek.ApprovalGate(lambda request: ek.DEFER)
with ek.scope(ek.Ledger(sys.argv[1]).budget("ada", total=ek.Budget())):
    try:
        options = {"resume": json.load(sys.stdin), "decisions": {"1": True}}
        ek.react_loop_sync(model, None, [refund], approval_gate=gate, **options)
    except ValueError as error:
        print(repr(error))
"""


def test_a_paused_state_is_used_once_across_processes(path):
    def refund() -> str:
        """Refund."""

    model, gate = (
        ek.MockProvider([ek.ToolCall("1", "refund", {})]),
        ek.ApprovalGate(lambda _: ek.DEFER),
    )
    with pytest.raises(ek.ApprovalPendingError) as caught:
        ek.react_loop_sync(model, "q", [refund], approval_gate=gate)
    command, state = [sys.executable, "-c", RESUMING, path], json.dumps(caught.value.state)
    first, second = (subprocess.check_output(command, input=state, text=True) for _ in range(2))
    assert first == "refunded\n"
    assert second.startswith("ResumeError")


def test_an_open_vendor_batch_stays_held_through_kills_and_ends_at_its_true_cost(path, tmp_path):
    journal = tmp_path / "run.journal"
    cap = ek.Ledger(path).budget(str(journal), total=Budget())
    with OpenAIVendor(lambda body: "a") as vendor:
        vendor.api = "chat"
        for event in KILLS[1:3]:
            run_job(vendor, journal, "5", path, "ledger", stop_at=event)
            assert ek.run_sync(cap.write_off()) == TokenUsage()
            assert ek.run_sync(cap.read_reserved()).llm_calls == 20
        run_job(vendor, journal, "5", path, "ledger")
    usage = ek.run_sync(cap.read_usage())
    assert (usage.usd, usage.llm_calls, usage.unconfirmed) == (vendor.usd, 20, None)
    assert ek.run_sync(cap.read_reserved()) == TokenUsage()


def test_a_vendor_batch_that_nobody_collects_becomes_unconfirmed_until_it_is(tmp_path, set_clock):
    path, journal = tmp_path / "spend.db", tmp_path / "run.journal"
    cap = ek.Ledger(path).budget(str(journal), total=Budget())
    with OpenAIVendor(lambda body: "a") as vendor:
        vendor.api = "chat"
        run_job(vendor, journal, "5", path, "ledger", stop_at=KILLS[2])
        set_clock(datetime.fromtimestamp(time.time() + 49 * 3600).isoformat())
        assert ek.run_sync(cap.read_usage()).unconfirmed.usd > 0
        set_clock(datetime.fromtimestamp(time.time() - 49 * 3600).isoformat())
        run_job(vendor, journal, "5", path, "ledger")
    usage = ek.run_sync(cap.read_usage())
    assert (usage.usd, usage.llm_calls, usage.unconfirmed) == (vendor.usd, 20, None)
    assert ek.run_sync(cents(ek.Ledger(path))) == (vendor.usd * 100, 0)
